"""The small parts that attention, experts and the decoder share."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from llmtrain.models.compute import Compute
from llmtrain.models.kernels.matmul import matmul
from llmtrain.models.kernels.remat import keep_product
from llmtrain.models.weights import Weights
from llmtrain.presets.layout import LogicalAxes

RESIDUAL = ("activation_batch", "activation_norm_length", "activation_embed")


class Linear(nnx.Module):
    def __init__(self, weights: Weights, shape: tuple[int, int], logical: LogicalAxes) -> None:
        self.weight = weights.normal(shape, logical)

    def __call__(self, x: Array, compute: Compute) -> Array:
        return keep_product(matmul(x, self.weight[...], compute.platform), compute.platform)


class RMSNorm(nnx.Module):
    def __init__(self, weights: Weights, size: int, eps: float) -> None:
        self.scale = weights.ones(size)
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return (normed * self.scale[...]).astype(x.dtype)


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate.astype(jnp.float32)) * up


class GatedMlp(nnx.Module):
    def __init__(self, weights: Weights, width: int, hidden: int, embed: str = "embed", mlp: str = "mlp") -> None:
        self.gate = Linear(weights, (width, hidden), (embed, mlp))
        self.up = Linear(weights, (width, hidden), (embed, mlp))
        self.down = Linear(weights, (hidden, width), (mlp, embed))

    def __call__(self, x: Array, compute: Compute) -> Array:
        return self.down(compute.cast(swiglu(self.gate(x, compute), self.up(x, compute))), compute)
