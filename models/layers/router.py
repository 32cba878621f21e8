"""The router: sigmoid or softmax scores, group-limited top-k, and DeepSeek-V3's two ways to balance the load."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from llmtrain.models.kernels.remat import keep_routing
from llmtrain.models.layers.linear import apply_weight
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.sharding import MOE_TOKENS
from llmtrain.models.weights import ParamFactory, Role, Weight
from llmtrain.presets.schema import MoeConfig


class RouterStats(NamedTuple):
    """Sums over real tokens, so that those of microbatches add up to those of the whole batch."""

    load: Array  # [experts] tokens sent to each
    balance_loss: Array  # each sequence's balance loss, times its real tokens


class Router(nnx.Module):
    def __init__(self, params: ParamFactory, width: int, config: MoeConfig) -> None:
        self.config = config
        self.weight = params.normal(Weight((width, config.experts), ("embed_moe", None), Role.ROUTER, MOE_TOKENS))
        bias = Weight((config.experts,), (None,), Role.ROUTER_BIAS, MOE_TOKENS, trains=False)
        self.bias = params.constant(bias) if config.scoring == "sigmoid" else None

    def __call__(self, x: Array, real: Array, compute: Compute) -> tuple[Array, Array, RouterStats]:
        """From [batch, length, width] to each token's experts and their gates, both [batch, length, top_k].

        Padding, where `real` is false, gets an id past the last expert.
        """
        config = self.config
        logits = apply_weight(x.astype(jnp.float32), self.weight, compute)
        scores = jax.nn.sigmoid(logits) if config.scoring == "sigmoid" else jax.nn.softmax(logits)

        # The bias steers only the choice. The gates come from the plain scores.
        biased = lax.stop_gradient(scores) + (0 if self.bias is None else self.bias[...])
        batch_axes, length_axes, _ = compute.layout.spec(MOE_TOKENS)
        experts = compute.on_shards(self._choose, (batch_axes, length_axes), (biased, (batch_axes, length_axes)))
        experts = keep_routing(jnp.where(real[..., None], experts, config.experts))
        one_hot = experts[..., None] == jnp.arange(config.experts)  # [batch, length, top_k, experts]
        gates = (scores[..., None, :] * one_hot).sum(-1)
        gates = config.routed_scale * (_normalize(gates) if config.normalize_gates else gates)

        # The sequence-wise balance loss, from equations 17 to 20 of the DeepSeek-V3 report. These are [batch, experts].
        load = one_hot.sum((1, 2))
        lengths = jnp.maximum(real.sum(1, keepdims=True), 1)
        load_over_mean = load * (config.experts / config.top_k) / lengths
        affinity = (_normalize(scores) * real[..., None]).sum(1)
        return experts, gates, RouterStats(load.sum(0), config.balance_weight * (load_over_mean * affinity).sum())

    def _choose(self, scores: Array) -> Array:
        """From [..., experts] to the ids of the best, [..., top_k], among the experts of the best groups."""
        config = self.config
        if config.top_groups < config.groups:
            grouped = scores.reshape(*scores.shape[:-1], config.groups, -1)
            best_two, _ = lax.top_k(grouped, min(2, grouped.shape[-1]))
            _, best_groups = lax.top_k(best_two.sum(-1), config.top_groups)
            is_allowed = (best_groups[..., None] == jnp.arange(config.groups)).any(-2)
            scores = jnp.where(is_allowed[..., None], grouped, -jnp.inf).reshape(scores.shape)
        _, experts = lax.top_k(scores, config.top_k)
        return experts


def _normalize(scores: Array) -> Array:
    # The gradient divides by the square of this sum, so the guard has to survive squaring in float32.
    return scores / (scores.sum(-1, keepdims=True) + 1e-18)


def rebalance(bias: Array, load: Array, rate: float) -> Array:
    """Raises the bias of experts below the step's mean load, and lowers it for those above.

    Both arrays are [..., experts].
    """
    return bias + rate * jnp.sign(load.mean(-1, keepdims=True) - load)
