"""The small parts that attention, experts and the decoder share."""

from flax import nnx
from jax import Array

from llmtrain.models.kernels.grouped_experts import swiglu
from llmtrain.models.kernels.matmul import matmul
from llmtrain.models.kernels.pointwise import rms_norm
from llmtrain.models.kernels.remat import keep_product
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.weights import ParamFactory
from llmtrain.presets.layout import LogicalAxes, Spec
from llmtrain.presets.rules import without


def project(x: Array, weight: nnx.Param, compute: Compute, tokens: Spec) -> Array:
    """[batch, length, m] times [m, n], with `tokens` as the spec of the first two dimensions.

    A mesh axis that divides the tokens is FSDP, and the weight is gathered over it. Any other axis of the weight is
    tensor parallelism, and stays split. Doing this by hand keeps the collectives predictable; partitioned
    automatically, some meshes of four axes give wrong results.
    """
    inner, outer = (without(axes, sum(tokens, ())) for axes in compute.layout.spec(weight.logical[-2:]))

    def kernel(x: Array, matrix: Array) -> Array:
        return compute.sum_over(matmul(x, matrix, compute.platform), inner)

    matrix = compute.weight(weight[...], weight.logical, (inner, outer), x.dtype.name)
    return keep_product(compute.on_shards(kernel, (*tokens, outer), (x, (*tokens, inner)), matrix))


class Linear(nnx.Module):
    def __init__(self, weights: ParamFactory, shape: tuple[int, int], logical: LogicalAxes) -> None:
        self.weight = weights.normal(shape, logical)

    def __call__(self, x: Array, compute: Compute, tokens: Spec) -> Array:
        return project(x, self.weight, compute, tokens)


class RMSNorm(nnx.Module):
    def __init__(self, weights: ParamFactory, size: int, eps: float) -> None:
        self.scale = weights.ones(size)
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        return rms_norm(x, self.scale[...], self.eps)


class GatedMlp(nnx.Module):
    def __init__(self, weights: ParamFactory, width: int, hidden: int, embed: str = "embed", mlp: str = "mlp") -> None:
        self.gate = Linear(weights, (width, hidden), (embed, mlp))
        self.up = Linear(weights, (width, hidden), (embed, mlp))
        self.down = Linear(weights, (hidden, width), (mlp, embed))

    def __call__(self, x: Array, compute: Compute, hidden: Spec) -> Array:
        gate, up = (compute.constrain(linear(x, compute, hidden[:2]), hidden) for linear in (self.gate, self.up))
        return self.down(compute.cast(swiglu(gate, up)), compute, hidden[:2])
