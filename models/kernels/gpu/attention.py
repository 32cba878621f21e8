"""Flash attention over packed documents, as three Pallas kernels for NVIDIA GPUs: the output, d_q, and d_k with d_v.

The kernels see the batch's rows end to end, as [tokens, heads, size]. No two programs write the same place, so the
results are the same on every run. Scores are in units of log2, because exp2 is one instruction.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from llmtrain.models.kernels.gpu.launch import Launch, Ref, Shaped, Span, dot
from llmtrain.models.kernels.matmul import pad_to
from llmtrain.models.kernels.portable.attention import MASKED
from llmtrain.models.kernels.remat import keep_product

Carry = TypeVar("Carry")
Parts = list[Array]  # a block's columns, in pieces whose widths are powers of two

LOG2_E = math.log2(math.e)


class Blocks(NamedTuple):
    queries: int
    keys: int
    launch: Launch


class Tuning(NamedTuple):
    """The blocks of each of the three kernels."""

    output: Blocks
    d_queries: Blocks
    d_keys: Blocks


def tuning_for(key_size: int) -> Tuning:
    """Measured on an H100."""
    if key_size > 128:
        return Tuning(Blocks(128, 64, Launch(8, 3)), Blocks(128, 64, Launch(8, 3)), Blocks(64, 128, Launch(8, 3)))
    return Tuning(Blocks(64, 64, Launch(4, 3)), Blocks(64, 64, Launch(4, 2)), Blocks(64, 64, Launch(4, 2)))


class _Options(NamedTuple):
    batch: int
    scale: float
    tuning: Tuning


class _Inputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    first_key: Ref  # [tokens]
    last_key: Ref  # [tokens]


class _Visits(NamedTuple):
    """For each program's block, the run of the other side's blocks that it meets, and the part that needs no mask."""

    start: Ref
    length: Ref
    unmasked_start: Ref
    unmasked_length: Ref


def attention(q: Array, k: Array, v: Array, first_key: Array, last_key: Array, scale: float, tuning: Tuning) -> Array:
    """The shapes are those of `AttentionKernel` and `AttentionMask`."""
    batch, length, value_size = len(q), q.shape[1], v.shape[3]
    block = max(max(blocks.queries, blocks.keys) for blocks in tuning)
    q, k, v = (pad_to(x, (1, block, 1, 16)) for x in (q, k, v))
    row_starts = k.shape[1] * jnp.arange(batch)[:, None]
    first_key, last_key = ((pad_to(x, (1, block), "edge") + row_starts).ravel() for x in (first_key, last_key))
    q, k, v = (lax.collapse(x, 0, 2) for x in (q, k, v))
    out = _attention(_Options(batch, scale, tuning), q, k, v, first_key, last_key)
    return out.reshape(batch, -1, *out.shape[1:])[:, :length, :, :value_size]


def _columns(ref: Ref) -> list[Span]:
    """Triton's blocks have sides that are powers of two, so a head of 192 is handled as 128 and 64."""
    size = ref.shape[-1]
    widths = [1 << bit for bit in reversed(range(size.bit_length())) if size & (1 << bit)]
    return [pl.ds(sum(widths[:part]), width) for part, width in enumerate(widths)]


def _load(ref: Ref, rows: Span, head: Array) -> Parts:
    return [ref[rows, head, columns] for columns in _columns(ref)]


def _store(ref: Ref, rows: Span, head: Array, parts: Parts, factor: Array | float) -> None:
    for columns, part in zip(_columns(ref), parts, strict=True):
        ref[rows, head, columns] = (part * factor).astype(ref.dtype)


def _zeros(ref: Ref, rows: int) -> Parts:
    return [jnp.zeros((rows, columns.size), jnp.float32) for columns in _columns(ref)]


def _inner_products(left: Parts, right: Parts) -> Array:
    """left @ right.T"""
    first, *others = (dot(a, b.T) for a, b in zip(left, right, strict=True))
    return sum(others, first)


def _add_product(totals: Parts, left: Array, right: Parts) -> Parts:
    """totals + left @ right"""
    return [total + dot(left.astype(part.dtype), part) for total, part in zip(totals, right, strict=True)]


def _list_visits(inputs: _Inputs, batch: int, blocks: Blocks, by_key_block: bool) -> _Visits:
    # [batch, query blocks, queries, 1]
    first, last = (x.reshape(batch, -1, blocks.queries, 1) for x in (inputs.first_key, inputs.last_key))
    block_start = jnp.arange(0, len(inputs.k), blocks.keys).reshape(batch, 1, -1)
    block_end = block_start + blocks.keys - 1
    # [batch, query blocks, key blocks]
    meets = (first.min(2) <= block_end) & (block_start <= last.max(2))
    sees_all = (first.max(2) <= block_start) & (block_end <= last.min(2))
    other_side = 1 if by_key_block else 2
    blocks_of_earlier_rows = meets.shape[other_side] * jnp.arange(batch)[:, None]

    def start_and_length(pairs: Array) -> tuple[Array, Array]:
        start, length = blocks_of_earlier_rows + pairs.argmax(other_side), pairs.sum(other_side)
        return start.ravel(), length.ravel()

    return _Visits(*start_and_length(meets), *start_and_length(sees_all))


def _visit_blocks(step: Callable[[bool, Array, Carry], Carry], carry: Carry, visits: _Visits, block: Array) -> Carry:
    """Calls step(needs_mask, other_block, carry). The blocks that need no mask get a faster loop of their own."""
    start, length, unmasked_start, unmasked = (ref[block] for ref in visits)
    carry = lax.fori_loop(unmasked_start, unmasked_start + unmasked, partial(step, False), carry)

    def masked_step(other: Array, carry: Carry) -> Carry:
        """Counts through the masked blocks, and jumps over the unmasked run between them."""
        return step(True, jnp.where(other < unmasked_start, other, other + unmasked), carry)

    return lax.fori_loop(start, start + length - unmasked, masked_step, carry)


def _mask(scores: Array, inputs: _Inputs, queries: Span, keys: Span, query_axis: int) -> Array:
    key_axis = 1 - query_axis
    first, last = (jnp.expand_dims(ref[queries], key_axis) for ref in (inputs.first_key, inputs.last_key))
    key = jnp.expand_dims(keys.start + jnp.arange(keys.size), query_axis)
    return jnp.where((first <= key) & (key <= last), scores, MASKED)


def _own_queries(inputs: _Inputs, blocks: Blocks) -> tuple[Array, Span, Array, Array]:
    """This program's block, rows, head and key head. The last block has the most work, so it starts first."""
    block, head = pl.num_programs(0) - 1 - pl.program_id(0), pl.program_id(1)
    heads_for_a_key = inputs.q.shape[1] // inputs.k.shape[1]
    return block, pl.ds(block * blocks.queries, blocks.queries), head, lax.div(head, heads_for_a_key)


def _output_kernel(scale: float, blocks: Blocks, visits: _Visits, inputs: _Inputs, out: Ref, log_sum_exp: Ref) -> None:
    block, rows, head, key_head = _own_queries(inputs, blocks)
    queries = _load(inputs.q, rows, head)

    def step(needs_mask: bool, key_block: Array, so_far: tuple[Array, Array, Parts]) -> tuple[Array, Array, Parts]:
        old_max, row_sum, totals = so_far
        keys = pl.ds(key_block * blocks.keys, blocks.keys)
        scores = _inner_products(queries, _load(inputs.k, keys, key_head)) * (scale * LOG2_E)
        if needs_mask:
            scores = _mask(scores, inputs, rows, keys, query_axis=0)
        row_max = jnp.maximum(old_max, scores.max(1))
        exps, rescale = jnp.exp2(scores - row_max[:, None]), jnp.exp2(old_max - row_max)
        totals = _add_product([part * rescale[:, None] for part in totals], exps, _load(inputs.v, keys, key_head))
        return row_max, row_sum * rescale + exps.sum(1), totals

    zeros = jnp.zeros(blocks.queries, jnp.float32)
    start = zeros + MASKED, zeros, _zeros(inputs.v, blocks.queries)
    row_max, row_sum, totals = _visit_blocks(step, start, visits, block)
    _store(out, rows, head, totals, 1 / row_sum[:, None])
    log_sum_exp[head, rows] = row_max + jnp.log2(row_sum)


def _d_queries_kernel(
    scale: float,
    blocks: Blocks,
    visits: _Visits,
    inputs: _Inputs,
    out: Ref,
    log_sum_exp: Ref,
    d_out: Ref,
    d_q: Ref,
    deltas: Ref,
) -> None:
    """It also writes `deltas`, each query's sum of out * d_out, which the softmax's gradient subtracts."""
    block, rows, head, key_head = _own_queries(inputs, blocks)
    queries, d_rows, row_log_sum = _load(inputs.q, rows, head), _load(d_out, rows, head), log_sum_exp[head, rows]
    delta = sum((a.astype(jnp.float32) * b).sum(1) for a, b in zip(_load(out, rows, head), d_rows, strict=True))
    deltas[head, rows] = delta

    def step(needs_mask: bool, key_block: Array, totals: Parts) -> Parts:
        keys = pl.ds(key_block * blocks.keys, blocks.keys)
        key_parts = _load(inputs.k, keys, key_head)
        scores = _inner_products(queries, key_parts) * (scale * LOG2_E)
        if needs_mask:
            scores = _mask(scores, inputs, rows, keys, query_axis=0)
        d_probabilities = _inner_products(d_rows, _load(inputs.v, keys, key_head)) - jnp.expand_dims(delta, 1)
        return _add_product(totals, jnp.exp2(scores - row_log_sum[:, None]) * d_probabilities, key_parts)

    _store(d_q, rows, head, _visit_blocks(step, _zeros(inputs.q, blocks.queries), visits, block), scale)


def _d_keys_kernel(
    scale: float,
    blocks: Blocks,
    visits: _Visits,
    inputs: _Inputs,
    deltas: Ref,
    log_sum_exp: Ref,
    d_out: Ref,
    d_k: Ref,
    d_v: Ref,
) -> None:
    block, key_head = pl.program_id(0), pl.program_id(1)
    heads_for_a_key = inputs.q.shape[1] // inputs.k.shape[1]
    keys = pl.ds(block * blocks.keys, blocks.keys)
    key_parts, values = _load(inputs.k, keys, key_head), _load(inputs.v, keys, key_head)

    def step(head: Array, needs_mask: bool, query_block: Array, totals: tuple[Parts, Parts]) -> tuple[Parts, Parts]:
        d_keys, d_values = totals
        rows = pl.ds(query_block * blocks.queries, blocks.queries)
        queries, d_rows = _load(inputs.q, rows, head), _load(d_out, rows, head)
        scores = _inner_products(key_parts, queries) * (scale * LOG2_E)
        if needs_mask:
            scores = _mask(scores, inputs, rows, keys, query_axis=1)
        probabilities = jnp.exp2(scores - log_sum_exp[head, rows][None])
        d_values = _add_product(d_values, probabilities, d_rows)
        d_probabilities = _inner_products(values, d_rows) - deltas[head, rows][None]
        return _add_product(d_keys, probabilities * d_probabilities, queries), d_values

    def add_head(index: Array, totals: tuple[Parts, Parts]) -> tuple[Parts, Parts]:
        return _visit_blocks(partial(step, key_head * heads_for_a_key + index), totals, visits, block)

    zeros = _zeros(inputs.k, blocks.keys), _zeros(inputs.v, blocks.keys)
    d_keys, d_values = lax.fori_loop(0, heads_for_a_key, add_head, zeros)
    _store(d_k, keys, key_head, d_keys, scale)
    _store(d_v, keys, key_head, d_values, 1.0)


def _launch(
    kernel: Callable[..., None], options: _Options, blocks: Blocks, inputs: _Inputs, *more: Array, like: list[Shaped]
) -> list[Array]:
    """Runs one program for each block and head of the first result. The results are shaped `like` these."""
    visits = _list_visits(inputs, options.batch, blocks, by_key_block=kernel is _d_keys_kernel)
    name, grid = "attention" + kernel.__name__.removesuffix("_kernel"), (len(visits.start), like[0].shape[1])
    return blocks.launch(name, partial(kernel, options.scale, blocks), grid, like)(visits, inputs, *more)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(options: _Options, q: Array, k: Array, v: Array, first_key: Array, last_key: Array) -> Array:
    out, _ = _forward(options, q, k, v, first_key, last_key)
    return out


def _forward(options: _Options, *arrays: Array) -> tuple[Array, tuple[_Inputs, Array, Array]]:
    inputs = _Inputs(*arrays)
    tokens, heads, _ = inputs.q.shape
    out_like = jax.ShapeDtypeStruct((tokens, heads, inputs.v.shape[2]), inputs.q.dtype)
    sums_like = jax.ShapeDtypeStruct((heads, tokens), "float32")
    out, log_sum_exp = _launch(_output_kernel, options, options.tuning.output, inputs, like=[out_like, sums_like])
    out, log_sum_exp = keep_product(out), keep_product(log_sum_exp)
    return out, (inputs, out, log_sum_exp)


def _backward(options: _Options, residuals: tuple[_Inputs, Array, Array], d_out: Array) -> tuple[Array | None, ...]:
    (inputs, out, log_sum_exp), tuning = residuals, options.tuning
    d_q, deltas = _launch(
        _d_queries_kernel, options, tuning.d_queries, inputs, out, log_sum_exp, d_out, like=[inputs.q, log_sum_exp]
    )
    d_k, d_v = _launch(
        _d_keys_kernel, options, tuning.d_keys, inputs, deltas, log_sum_exp, d_out, like=[inputs.k, inputs.v]
    )
    return d_q, d_k, d_v, None, None


_attention.defvjp(_forward, _backward)
