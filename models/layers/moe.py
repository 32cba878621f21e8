"""The mixture-of-experts layer. It uses only logical names of its own, so it can be sharded apart from the rest."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from llmtrain.models.layers.linear import GatedMlp
from llmtrain.models.layers.router import Router, RouterStats
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.exchange import exchanged_experts
from llmtrain.models.parallel.sharding import MOE_TOKENS, expert_axes
from llmtrain.models.weights import ParamFactory
from llmtrain.presets.schema import MoeConfig


class MixtureOfExperts(nnx.Module):
    def __init__(self, weights: ParamFactory, width: int, config: MoeConfig) -> None:
        self.router = Router(weights, width, config)
        self.gate_up = weights.normal(
            (config.experts, width, 2, config.width), ("exp", "embed_no_exp_moe", None, "mlp_moe")
        )
        self.down = weights.normal((config.experts, config.width, width), ("exp", "mlp_moe", "embed_no_exp_moe"))
        shared_width = config.shared_experts * config.width
        self.shared = GatedMlp(weights, width, shared_width, "embed_moe", "mlp_moe") if shared_width else None

    def __call__(self, x: Array, real: Array, compute: Compute) -> tuple[Array, RouterStats]:
        x = compute.shard(x, MOE_TOKENS)
        experts, gates, stats = self.router(x, real, compute)
        axes = expert_axes(compute.layout)
        local = compute.kernels.experts
        exchanged = partial(exchanged_experts, local, compute.kernels.swap, axes.experts)

        def kernel(*operands: Array) -> Array:
            out = exchanged(*operands) if axes.experts else local(*operands)
            return compute.sum_over(out, axes.hidden)

        def without_exchange(x: Array, experts: Array, gates: Array, gate_up: Array, down: Array) -> Array:
            mine = jnp.where(experts // len(down) == lax.axis_index(axes.experts), experts % len(down), len(down))
            return compute.sum_over(local(x, mine, gates, gate_up, down), axes.experts + axes.hidden)

        # Generation has too few tokens to divide, so every device takes them all, for the experts that it holds.
        if too_few := x.shape[1] % compute.layout.get_mesh_axes_size(axes.length):
            axes = axes._replace(length=())
        tokens = (axes.batch, axes.length, ())
        out = compute.on_shards(
            without_exchange if too_few else kernel,
            tokens,
            *((values, tokens) for values in (x, experts, gates)),
            compute.weight(self.gate_up[...], self.gate_up.logical, (axes.experts, (), (), axes.hidden)),
            compute.weight(self.down[...], self.down.logical, (axes.experts, axes.hidden, ())),
        )
        if self.shared:
            out += self.shared(x, compute, (axes.batch, axes.length, axes.hidden))
        return compute.shard(out, MOE_TOKENS), stats
