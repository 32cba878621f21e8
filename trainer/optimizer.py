"""AdamW or Muon, with clipping, and their learning-rate schedules."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from llmtrain.models.compute import Compute
from llmtrain.presets.schema import OptimizerConfig
from llmtrain.trainer.muon import is_hidden_matrix, scale_by_muon


def learning_rate(config: OptimizerConfig, steps: int, step: Array) -> Array:
    """The rate of `step`, counted from 1: the peak at the last warm-up step, the floor at the last step."""
    assert config.learning_rate is not None and config.warmup_steps is not None, "the plan derives both"
    peak, warmup = config.learning_rate, config.warmup_steps
    decay = max(steps - warmup, 1)
    if config.schedule == "cosine":
        after_warmup = optax.cosine_decay_schedule(peak, decay, config.final_ratio)
    else:
        falling = min(round(steps * config.decay_share), decay)
        after_warmup = optax.linear_schedule(peak, peak * config.final_ratio, falling, decay - falling)
    return optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), after_warmup], [warmup])(step)


def _clip(most: float) -> optax.GradientTransformation:
    """By one factor. optax divides each gradient, which costs a CPU another pass over them all."""
    return optax.stateless(lambda grads, _: optax.tree.scale(most / jnp.maximum(optax.tree.norm(grads), most), grads))


def make_optimizer(
    config: OptimizerConfig, params: dict[str, Any], compute: Compute, rate: Array | float
) -> optax.GradientTransformation:
    """`params` are the model's described weights."""
    decayed = {name: "norm" not in param.logical for name, param in params.items()}
    direction = "adam", optax.scale_by_adam(config.b1, config.b2, config.eps)
    if config.name == "muon":
        labels = {name: "matrices" if is_hidden_matrix(name, param) else "adam" for name, param in params.items()}
        parts = {"matrices": scale_by_muon(config.momentum, params, compute), "adam": direction[1]}
        direction = "muon", optax.partition(parts, labels)
    # The parts are named because checkpoints store their state under these names.
    return optax.named_chain(
        ("clip", _clip(config.clip_norm) if config.clip_norm else optax.identity()),
        direction,
        ("decay", optax.add_decayed_weights(config.weight_decay, decayed)),
        ("rate", optax.scale(-rate)),
    )
