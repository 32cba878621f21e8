"""The mixture-of-experts layer. It uses only logical names of its own, so it can be sharded apart from the rest."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from llmtrain.models.layers.mlp import GatedMlp
from llmtrain.models.layers.router import Router, RouterStats
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.exchange import Exchange
from llmtrain.models.parallel.sharding import EXPERT_HIDDEN, MOE_TOKENS, activation_spec, expert_axes
from llmtrain.models.weights import ParamFactory, Role, Weight
from llmtrain.presets.schema import MoeConfig

GATE_UP_AXES = ("exp", "embed_no_exp_moe", None, "mlp_moe")
DOWN_AXES = ("exp", "mlp_moe", "embed_no_exp_moe")


class MixtureOfExperts(nnx.Module):
    def __init__(self, params: ParamFactory, width: int, config: MoeConfig) -> None:
        experts, hidden = config.experts, config.width
        self.router = Router(params, width, config)
        gate_up = Weight((experts, width, 2, hidden), GATE_UP_AXES, Role.EXPERTS, EXPERT_HIDDEN, fused=2)
        self.gate_up = params.normal(gate_up)
        self.down = params.normal(Weight((experts, hidden, width), DOWN_AXES, Role.EXPERTS, EXPERT_HIDDEN))
        shared = config.shared_experts * hidden
        self.shared = GatedMlp(params, width, shared, ("embed_moe", "mlp_moe"), EXPERT_HIDDEN) if shared else None

    def __call__(self, x: Array, real: Array, compute: Compute) -> tuple[Array, RouterStats]:
        """`x` is [batch, length, width]. Padding, where `real` is false, visits no routed expert."""
        x = compute.shard(x, MOE_TOKENS)
        experts, gates, stats = self.router(x, real, compute)
        kernels, axes = compute.kernels, expert_axes(compute.layout)

        def with_exchange(x: Array, experts: Array, gates: Array, gate_up: Array, down: Array) -> Array:
            run = Exchange(kernels.experts, kernels.all_to_all, axes.experts) if axes.experts else kernels.experts
            return compute.sum_over(run(x, experts, gates, gate_up, down), axes.hidden)

        def without_exchange(x: Array, experts: Array, gates: Array, gate_up: Array, down: Array) -> Array:
            """Every device takes all the tokens through the experts that it holds, and the results are summed."""
            held = len(down)
            is_held = experts // held == lax.axis_index(axes.experts)
            local_experts = jnp.where(is_held, experts % held, held)  # one past the last expert is padding
            out = kernels.experts(x, local_experts, gates, gate_up, down)
            return compute.sum_over(out, axes.experts + axes.hidden)

        batch_axes, length_axes, _ = activation_spec(EXPERT_HIDDEN, compute.layout, x.shape[1])
        can_divide_tokens = length_axes == axes.length  # generation has too few
        tokens = batch_axes, length_axes, ()
        out = compute.on_shards(
            with_exchange if can_divide_tokens else without_exchange,
            tokens,
            (x, tokens),
            (experts, tokens),
            (gates, tokens),
            compute.weight(self.gate_up[...], GATE_UP_AXES, (axes.experts, (), (), axes.hidden)),
            compute.weight(self.down[...], DOWN_AXES, (axes.experts, axes.hidden, ())),
        )
        if self.shared:
            out += self.shared(x, compute)
        return compute.shard(out, MOE_TOKENS), stats
