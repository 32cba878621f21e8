"""Runs a stack of layers as a pipeline, with activations passed round a ring of stages."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.compute import Compute
from llmtrain.models.kernels.remat import rematerialize
from llmtrain.models.schedule import EMPTY, Schedule
from llmtrain.models.sharding import RESIDUAL

# (one layer's weights, x, positions, real, compute) to (x, statistics)
RunLayer = Callable[[Any, Array, Any, Array, Compute], tuple[Array, Any]]


def run_pipeline(
    run_layer: RunLayer, weights: Any, x: Array, positions: Any, real: Array, schedule: Schedule, compute: Compute
) -> tuple[Array, Any]:
    """`weights` and the returned statistics have a leading dimension of the schedule's slots."""
    axes, count, depth = compute.layout.stage_axes, schedule.microbatches, schedule.depth
    ring = [(stage, (stage + 1) % schedule.stages) for stage in range(schedule.stages)]

    def run_stage(weights: Any, stage: Array, filled: Array, inputs: tuple[Array, Any, Array]) -> tuple[Array, Any]:
        inner = replace(compute, mesh=jax.sharding.get_abstract_mesh(), layout=compute.layout.inside_a_stage())

        def run_slot(x: Array, slot: Array, positions: Any, real: Array) -> tuple[Array, Any]:
            # Indexed here, under rematerialisation, or the backward pass would keep a copy of the weights each tick.
            return run_layer(
                jax.tree.map(lambda stacked: stacked[slot], weights), x, positions, real & filled[slot], inner
            )

        run_slot = rematerialize(run_slot, compute.remat, scanned=True)

        def tick(arrived: Array, now: Array) -> tuple[Array, Any]:
            age = now - stage[0]
            microbatch, repeat = schedule.work_at(age)
            entering, positions, real = jax.tree.map(lambda parts: parts[jnp.clip(microbatch, 0, count - 1)], inputs)
            real &= (age >= 0) & (microbatch < count)  # an idle tick holds only padding
            x = inner.shard(jnp.where((stage[0] == 0) & (repeat == 0), entering, arrived), RESIDUAL)
            slots = repeat * depth + jnp.arange(depth)
            x, stats = lax.scan(
                lambda x, slot: run_slot(x, slot, positions, real), x, slots, unroll=not compute.scan_layers
            )
            return lax.ppermute(x, axes, ring), (x, slots, stats)

        _, (outputs, slots, stats) = lax.scan(tick, jnp.zeros_like(inputs[0][0]), jnp.arange(schedule.ticks))
        # Slices and sums only: XLA's partitioner can abort on a gather or scatter while some axes are manual.
        visits = slots.reshape(-1, 1) == jnp.arange(len(filled))
        by_slot = jax.tree.map(
            lambda each: jnp.einsum(
                "vs,v...->s...", visits.astype(each.dtype), lax.collapse(each, 0, 2), precision="highest"
            ),
            stats,
        )
        return jnp.stack([outputs[schedule.exit_tick(microbatch)] for microbatch in range(count)])[None], by_slot

    def cut(whole: Array) -> Array:
        # Every count-th row, so that each microbatch is spread over the devices like the batch.
        return whole.reshape(-1, count, *whole.shape[1:]).swapaxes(0, 1)

    inputs = jax.tree.map(cut, (compute.shard(x, RESIDUAL), positions, real))
    staged = weights, jnp.arange(schedule.stages), jnp.array(schedule.layer_in_slot()) != EMPTY
    outputs, stats = compute.on_shards(
        run_stage, (axes,), *((each, (axes,)) for each in staged), (inputs, ()), axes=axes
    )
    return outputs[-1].swapaxes(0, 1).reshape(x.shape), stats
