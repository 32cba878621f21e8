"""Runs a stack of blocks as a pipeline, with activations passed round a ring of stages.

All stages run one program. At each *tick*, a stage takes one microbatch through some of its *slots*, each of which
holds a block, and hands it to the next stage. schedule.py says which microbatch and which slots.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.remat import rematerialize
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.schedule import EMPTY, Schedule
from llmtrain.models.parallel.sharding import BATCH_AND_LENGTH, RESIDUAL
from llmtrain.presets.layout import Layout
from llmtrain.presets.rules import BATCHES, LOGICAL_AXES, MeshAxes

Tree = Any  # of arrays, whose meaning only the block knows


class BlockInput(NamedTuple):
    """Each array has a leading [batch, length]."""

    x: Array
    positions: Tree
    real: Array  # false for padding


# From one block's weights and its input to the new x, and statistics that can be summed over microbatches.
RunBlock = Callable[[Tree, BlockInput, Compute], tuple[Array, Tree]]


def into_microbatches(rows: Array, count: int) -> Array:
    """From [batch, ...] to [count, batch / count, ...].

    Each microbatch takes every count-th row, so that it is spread over the devices like the whole batch.
    """
    return rows.reshape(-1, count, *rows.shape[1:]).swapaxes(0, 1)


def run_pipeline(
    run_block: RunBlock, weights: Tree, inputs: BlockInput, schedule: Schedule, compute: Compute
) -> tuple[Array, Tree]:
    """`weights` and the returned statistics have a leading dimension of the schedule's slots."""
    layout = compute.layout
    stage_axes, replica_axes = layout.stage_axes, _replica_axes(layout)
    manual_axes = stage_axes + replica_axes
    ring = [(stage, (stage + 1) % schedule.stages) for stage in range(schedule.stages)]
    is_filled = jnp.array(schedule.block_in_slot()) != EMPTY
    slots_a_stage = len(is_filled) // schedule.stages

    # Use only slices and sums in here. XLA's partitioner can abort on a gather or scatter while some axes are manual.
    def run_stage(weights: Tree, stage_number: Array, batch: BlockInput) -> tuple[Array, Tree]:
        inner = replace(compute, mesh=jax.sharding.get_abstract_mesh(), layout=layout.without_axes(manual_axes))
        stage = stage_number[0]
        microbatches = jax.tree.map(lambda rows: into_microbatches(rows, schedule.microbatches), batch)

        def run_slot(x: Array, slot: Array, microbatch: Array, is_busy: Array) -> tuple[Array, Tree]:
            # These are indexed under rematerialisation. Otherwise the backward pass would keep a copy for each tick.
            block = jax.tree.map(lambda stacked: stacked[slot], weights)
            positions = jax.tree.map(lambda parts: parts[microbatch], microbatches.positions)
            # An idle tick and an empty slot see only padding, so they add nothing to the statistics.
            real = microbatches.real[microbatch] & is_busy & is_filled[stage * slots_a_stage + slot]
            return run_block(block, BlockInput(x, positions, real), inner)

        run_slot = rematerialize(run_slot, compute.remat, scanned=True)

        def tick(carry: tuple[Array, Array], now: Array) -> tuple[tuple[Array, Array], tuple[Array, Tree]]:
            arrived, results = carry
            microbatch, repeat = schedule.work_at(now - stage)
            is_busy = (now >= stage) & (microbatch < schedule.microbatches)
            microbatch = jnp.clip(microbatch, 0, schedule.microbatches - 1)
            is_entering = (stage == 0) & (repeat == 0)
            x = inner.shard(jnp.where(is_entering, microbatches.x[microbatch], arrived), RESIDUAL)

            slots = repeat * schedule.depth + jnp.arange(schedule.depth)
            x, stats = lax.scan(
                lambda x, slot: run_slot(x, slot, microbatch, is_busy), x, slots, unroll=not compute.scan_layers
            )

            is_leaving = is_busy & (stage == schedule.stages - 1) & (repeat == schedule.repeats - 1)
            finished = results[microbatch] + jnp.where(is_leaving, x, 0)
            results = lax.dynamic_update_index_in_dim(results, finished, microbatch, 0)
            return (lax.ppermute(x, stage_axes, ring), results), (slots, stats)

        zeros = inner.constrain(jnp.zeros_like(microbatches.x), ((), *inner.layout.spec(RESIDUAL)))
        (_, results), (slots, stats) = lax.scan(tick, (zeros[0], zeros), jnp.arange(schedule.ticks))
        # One-hot, as [ticks * depth, all stages' slots]. A product with it takes the place of a scatter.
        slot_of_visit = stage * slots_a_stage + slots.reshape(-1, 1) == jnp.arange(len(is_filled))

        def sum_by_slot(by_tick: Array) -> Array:
            one_hot, by_visit = slot_of_visit.astype(by_tick.dtype), lax.collapse(by_tick, 0, 2)
            return lax.psum(jnp.einsum("vs,v...->s...", one_hot, by_visit, precision="highest"), manual_axes)

        # Only the last stage has results. The sum gives them to all.
        out = inner.shard(results.swapaxes(0, 1).reshape(batch.x.shape), RESIDUAL)
        return compute.sum_over(out, stage_axes), jax.tree.map(sum_by_slot, stats)

    stage_numbers = jnp.arange(schedule.stages)
    inputs = inputs._replace(x=compute.shard(inputs.x, RESIDUAL), real=compute.shard(inputs.real, BATCH_AND_LENGTH))
    out, stats = compute.on_shards(
        run_stage,
        [(replica_axes,), ()],
        (weights, (stage_axes,)),
        (stage_numbers, (stage_axes,)),
        (inputs, (replica_axes,)),
        axes=manual_axes,
    )
    return compute.shard(out, RESIDUAL), stats


def _replica_axes(layout: Layout) -> MeshAxes:
    """The leading mesh axes of the batch that split nothing else.

    Splitting them by hand sums the gradients over them once a step, and not at each tick.
    """
    rules = [rule for rule in layout.rules if rule.name in LOGICAL_AXES]

    def only_splits_batches(axis: str) -> bool:
        return all((axis in rule.axes) == (rule.name in BATCHES) for rule in rules)

    batch_axes, _, _ = layout.inside_a_stage().spec(RESIDUAL)
    return tuple(takewhile(only_splits_batches, batch_axes))
