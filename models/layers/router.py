"""The router: sigmoid or softmax scores, group-limited top-k, and DeepSeek-V3's two ways to balance the load."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from llmtrain.models.kernels.remat import keep_routing
from llmtrain.models.layers.linear import project
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.sharding import MOE_TOKENS
from llmtrain.models.weights import ParamFactory
from llmtrain.presets.schema import MoeConfig


class RouterStats(NamedTuple):
    """Sums over real tokens, so that those of microbatches add up to those of the whole batch."""

    load: Array  # [experts] tokens sent to each
    balance_loss: Array  # each sequence's balance loss, times its real tokens


class Router(nnx.Module):
    def __init__(self, weights: ParamFactory, width: int, config: MoeConfig) -> None:
        self.config = config
        self.weight = weights.normal((width, config.experts), ("embed_moe", None))
        self.bias = weights.router_bias(config.experts) if config.scoring == "sigmoid" else None

    def __call__(self, x: Array, real: Array, compute: Compute) -> tuple[Array, Array, RouterStats]:
        """Each token's experts and their gates, as [batch, length, top_k]. Padding gets an id past the last expert."""
        config = self.config
        tokens = compute.layout.spec(MOE_TOKENS)[:2]
        logits = project(x.astype(jnp.float32), self.weight, compute, tokens)
        scores = jax.nn.sigmoid(logits) if config.scoring == "sigmoid" else jax.nn.softmax(logits)
        # The bias steers the choice only; the gates come from the plain scores.
        steered = lax.stop_gradient(scores) + (0 if self.bias is None else self.bias[...])
        choice = compute.on_shards(self._choose, tokens, (steered, tokens))
        experts = keep_routing(jnp.where(real[..., None], choice, config.experts))
        chosen = experts[..., None] == jnp.arange(config.experts)
        gates = (scores[..., None, :] * chosen).sum(-1)
        gates = config.routed_scale * (_normalize(gates) if config.normalize_gates else gates)

        load = chosen.sum((1, 2))
        lengths = jnp.maximum(real.sum(1, keepdims=True), 1)
        load_over_fair = load * (config.experts / config.top_k) / lengths
        affinity = (_normalize(scores) * real[..., None]).sum(1)
        return experts, gates, RouterStats(load.sum(0), config.balance_weight * (load_over_fair * affinity).sum())

    def _choose(self, scores: Array) -> Array:
        config = self.config
        if config.top_groups < config.groups:
            grouped = scores.reshape(*scores.shape[:-1], config.groups, -1)
            group_scores = lax.top_k(grouped, min(2, grouped.shape[-1]))[0].sum(-1)
            kept = (lax.top_k(group_scores, config.top_groups)[1][..., None] == jnp.arange(config.groups)).any(-2)
            scores = jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
        return lax.top_k(scores, config.top_k)[1]


def _normalize(scores: Array) -> Array:
    # The gradient divides by the square of this sum, so the guard has to survive squaring in float32.
    return scores / (scores.sum(-1, keepdims=True) + 1e-18)


def rebalance(bias: Array, load: Array, rate: float) -> Array:
    """Raises the bias of experts below the step's mean load, and lowers it for those above."""
    return bias + rate * jnp.sign(load.mean(-1, keepdims=True) - load)
