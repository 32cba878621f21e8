"""Runs a stack of layers as a pipeline, with activations passed round a ring of stages."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.remat import rematerialize
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.schedule import EMPTY, Schedule
from llmtrain.models.parallel.sharding import HEADS, RESIDUAL, into_microbatches
from llmtrain.presets.layout import Layout
from llmtrain.presets.rules import BATCHES, LOGICAL_AXES, MeshAxes

# (one layer's weights, x, positions, real, compute) to (x, statistics)
RunLayer = Callable[[Any, Array, Any, Array, Compute], tuple[Array, Any]]


def run_pipeline(
    run_layer: RunLayer, weights: Any, x: Array, positions: Any, real: Array, schedule: Schedule, compute: Compute
) -> tuple[Array, Any]:
    """`weights` and the returned statistics have a leading dimension of the schedule's slots."""
    layout, count, depth = compute.layout, schedule.microbatches, schedule.depth
    stages, replicas = layout.stage_axes, _replica_axes(layout)
    ring = [(stage, (stage + 1) % schedule.stages) for stage in range(schedule.stages)]
    filled = jnp.array(schedule.layer_in_slot()) != EMPTY
    held = len(filled) // schedule.stages

    # Slices and sums only in here: XLA's partitioner can abort on a gather or scatter while some axes are manual.
    def run_stage(weights: Any, index: Array, whole: tuple[Array, Any, Array]) -> tuple[Array, Any]:
        inner = replace(compute, mesh=jax.sharding.get_abstract_mesh(), layout=layout.without_axes(stages + replicas))
        stage, inputs = index[0], jax.tree.map(lambda rows: into_microbatches(rows, count), whole)

        def run_slot(x: Array, slot: Array, microbatch: Array, busy: Array) -> tuple[Array, Any]:
            # Indexed here, under rematerialisation, or the backward pass would keep a copy of them each tick.
            layer = jax.tree.map(lambda stacked: stacked[slot], weights)
            positions, real = jax.tree.map(lambda parts: parts[microbatch], inputs[1:])
            # An idle tick holds only padding, so it adds nothing to the statistics.
            return run_layer(layer, x, positions, real & busy & filled[stage * held + slot], inner)

        run_slot = rematerialize(run_slot, compute.remat, scanned=True)

        def tick(carry: tuple[Array, Array], now: Array) -> tuple[tuple[Array, Array], Any]:
            arrived, results = carry
            microbatch, repeat = schedule.work_at(now - stage)
            busy = (now >= stage) & (microbatch < count)
            microbatch = jnp.clip(microbatch, 0, count - 1)
            x = inner.shard(jnp.where((stage == 0) & (repeat == 0), inputs[0][microbatch], arrived), RESIDUAL)
            slots = repeat * depth + jnp.arange(depth)
            x, stats = lax.scan(
                lambda x, slot: run_slot(x, slot, microbatch, busy), x, slots, unroll=not compute.scan_layers
            )
            leaving = busy & (stage == schedule.stages - 1) & (repeat == schedule.repeats - 1)
            finished = results[microbatch] + jnp.where(leaving, x, 0)
            results = lax.dynamic_update_index_in_dim(results, finished, microbatch, 0)
            return (lax.ppermute(x, stages, ring), results), (slots, stats)

        nothing = inner.constrain(jnp.zeros_like(inputs[0]), ((), *inner.layout.spec(RESIDUAL)))
        (_, results), (slots, stats) = lax.scan(tick, (nothing[0], nothing), jnp.arange(schedule.ticks))
        visits = stage * held + slots.reshape(-1, 1) == jnp.arange(len(filled))

        def by_slot(each: Array) -> Array:
            mine = jnp.einsum("vs,v...->s...", visits.astype(each.dtype), lax.collapse(each, 0, 2), precision="highest")
            return lax.psum(mine, stages + replicas)

        out = inner.shard(results.swapaxes(0, 1).reshape(whole[0].shape), RESIDUAL)
        return compute.sum_over(out, stages), jax.tree.map(by_slot, stats)

    staged = (weights, (stages,)), (jnp.arange(schedule.stages), (stages,))
    whole = compute.shard(x, RESIDUAL), positions, compute.shard(real, HEADS[:2])
    out, stats = compute.on_shards(run_stage, [(replicas,), ()], *staged, (whole, (replicas,)), axes=stages + replicas)
    return compute.shard(out, RESIDUAL), stats


def _replica_axes(layout: Layout) -> MeshAxes:
    """The leading batch axes that do nothing else. Splitting them by hand sums gradients once a step, not each tick."""

    def only_splits_batches(axis: str) -> bool:
        used = [rule for rule in layout.rules if rule.name in LOGICAL_AXES]
        return all((axis in rule.axes) == (rule.name in BATCHES) for rule in used)

    return tuple(takewhile(only_splits_batches, layout.inside_a_stage().spec(RESIDUAL)[0]))
