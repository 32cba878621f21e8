"""AdamW or Muon, with clipping, and their learning-rate schedules."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import jax.numpy as jnp
import optax
from jax import Array

from llmtrain.models.parallel.compute import Compute
from llmtrain.models.weights import Weights
from llmtrain.presets.schema import OptimizerConfig
from llmtrain.trainer.muon import scale_by_muon
from llmtrain.trainer.store.rates import RateSchedule

LONGEST_CLIMB = 2000  # steps

Rates = Callable[[Array | int], Array]  # from a step, counted from 1, to its rate


def learning_rate(schedules: Sequence[RateSchedule], step: Array) -> Array:
    """Each schedule takes over from the rate that the one before it had reached."""
    rates = _plain_rates(schedules[0])
    rate = rates(step)
    for before, schedule in pairwise(schedules):
        reached = rates(schedule.after_step)
        if schedule.peak < before.peak:  # a user lowers the peak to end a spike, so the lower rate applies at once
            in_proportion = reached * (schedule.peak / before.peak)
            # The new schedule's own rate, but kept between the scaled-down rate and the old one.
            reached = jnp.clip(_plain_rates(schedule)(schedule.after_step), in_proportion, reached)
        rates = _rates_from(reached, schedule)
        rate = jnp.where(step > schedule.after_step, rates(step), rate)
    return rate


def _plain_rates(schedule: RateSchedule) -> Rates:
    """The rate reaches its peak at the last warm-up step, and its floor at the last step."""
    peak, warmup = schedule.peak, schedule.warmup_steps
    decay = max(schedule.steps - warmup, 1)
    if schedule.shape == "cosine":
        after_warmup = optax.cosine_decay_schedule(peak, decay, schedule.final_ratio)
    else:
        falling = min(round(schedule.steps * schedule.decay_share), decay)
        after_warmup = optax.linear_schedule(peak, peak * schedule.final_ratio, falling, decay - falling)
    return optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), after_warmup], [warmup])


def _rates_from(reached: Array, schedule: RateSchedule) -> Rates:
    """Joins `schedule` from the rate `reached`. A lower rate climbs to it, and a higher one nears it until the end."""
    plain, steps_left = _plain_rates(schedule), max(schedule.steps - schedule.after_step, 1)
    excess = reached - plain(schedule.after_step)

    def rates(step: Array | int) -> Array:
        steps_taken = step - schedule.after_step
        climbed = jnp.minimum(steps_taken / min(steps_left / 2, LONGEST_CLIMB), 1)
        faded = jnp.minimum(steps_taken / steps_left, 1)
        from_below = (1 - climbed) * reached + climbed * plain(step)
        from_above = jnp.minimum(plain(step) + (1 - faded) * excess, schedule.peak)
        # The margin is for rounding, so that a rate which is on the schedule follows it.
        return jnp.where(excess < -1e-5 * reached, from_below, from_above)

    return rates


def _clip(most: float) -> optax.GradientTransformation:
    """Clips the global norm with one multiplication. optax's clip divides too, which costs a CPU another pass."""
    return optax.stateless(lambda grads, _: optax.tree.scale(most / jnp.maximum(optax.tree.norm(grads), most), grads))


def make_optimizer(
    config: OptimizerConfig, weights: Weights, compute: Compute, rate: Array | float
) -> optax.GradientTransformation:
    """`weights` describes only the weights that train."""
    decayed = {name: weight.is_matrix for name, weight in weights.items()}
    adam = optax.scale_by_adam(config.b1, config.b2, config.eps)
    direction = "adam", adam
    if config.name == "muon":
        labels = {name: "matrices" if weight.is_hidden_matrix else "adam" for name, weight in weights.items()}
        parts = {"matrices": scale_by_muon(config.momentum, weights, compute), "adam": adam}
        direction = "muon", optax.partition(parts, labels)
    # The parts are named because checkpoints store their state under these names.
    return optax.named_chain(
        ("clip", _clip(config.clip_norm) if config.clip_norm else optax.identity()),
        direction,
        ("decay", optax.add_decayed_weights(config.weight_decay, decayed)),
        ("rate", optax.scale(-rate)),
    )
