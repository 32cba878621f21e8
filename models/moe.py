"""The mixture-of-experts layer. Tokens are sorted by expert, so none is dropped and no expert has a capacity."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from llmtrain.models.compute import Compute
from llmtrain.models.kernels.grouped_matmul import grouped_matmul
from llmtrain.models.kernels.remat import keep_product, keep_routing
from llmtrain.models.layers import GatedMlp, swiglu
from llmtrain.models.router import TOKENS, Router, RouterStats
from llmtrain.models.weights import Weights
from llmtrain.presets.schema import MoeConfig


class MixtureOfExperts(nnx.Module):
    def __init__(self, weights: Weights, width: int, config: MoeConfig) -> None:
        self.router = Router(weights, width, config)
        self.gate_up = weights.normal(
            (config.experts, width, 2, config.width), ("exp", "embed_no_exp_moe", None, "mlp_moe")
        )
        self.down = weights.normal((config.experts, config.width, width), ("exp", "mlp_moe", "embed_no_exp_moe"))
        shared_width = config.shared_experts * config.width
        self.shared = GatedMlp(weights, width, shared_width, "embed_moe", "mlp_moe") if shared_width else None

    def __call__(self, x: Array, real: Array, compute: Compute) -> tuple[Array, RouterStats]:
        experts, gates, stats = self.router(x, real, compute)
        matrices = [(compute.to_send(weight[...]), (None,) * weight.ndim) for weight in (self.gate_up, self.down)]
        kernel = partial(routed_experts, tile=compute.tiles.experts, platform=compute.platform)
        out = compute.on_shards(kernel, TOKENS, (x, TOKENS), (experts, TOKENS), (gates, TOKENS), *matrices)
        return (out + self.shared(x, compute) if self.shared else out), stats


def routed_experts(
    x: Array, experts: Array, gates: Array, gate_up: Array, down: Array, tile: int, platform: str
) -> Array:
    """For each token of x, the gated sum of its experts' outputs. `experts` and `gates` are [..., top_k]."""
    order = jnp.argsort(experts.ravel())
    slots = jnp.zeros_like(order).at[order].set(jnp.arange(order.size), unique_indices=True)
    sizes = jnp.zeros(len(down), jnp.int32).at[experts.ravel()].add(1, mode="drop")
    order, slots, sizes = keep_routing((order, slots.reshape(-1, experts.shape[-1]), sizes))
    multiply = partial(grouped_matmul, group_sizes=sizes, tile=tile, platform=platform)

    rows = _spread(x.reshape(-1, x.shape[-1]), order, slots)
    gate_and_up = keep_product(multiply(rows, gate_up.reshape(*gate_up.shape[:2], -1)), platform)
    hidden = swiglu(*jnp.split(gate_and_up, 2, axis=-1))
    # Gating before the last product, not after, means that the backward pass does not need its output.
    hidden *= _spread(gates.reshape(-1, 1), order, slots.reshape(-1, 1))
    return _collect(multiply(hidden.astype(x.dtype), down), order, slots).reshape(x.shape)


@jax.custom_vjp
def _spread(tokens: Array, order: Array, slots: Array) -> Array:
    """Copies each token to its slots among the sorted rows."""
    return tokens[order // slots.shape[1]]


@jax.custom_vjp
def _collect(rows: Array, order: Array, slots: Array) -> Array:
    """Sums each token's slots."""
    return sum(rows[slot].astype(jnp.float32) for slot in slots.T).astype(rows.dtype)  # type: ignore[union-attr]


# Each is the other's transpose. Saying so keeps both passes to gathers, where autodiff would scatter.
_spread.defvjp(lambda x, *route: (_spread(x, *route), route), lambda route, d: (_collect(d, *route), None, None))
_collect.defvjp(lambda x, *route: (_collect(x, *route), route), lambda route, d: (_spread(d, *route), None, None))
