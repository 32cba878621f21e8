"""Attention over packed documents as three Pallas kernels for NVIDIA GPUs: the output, d_q, and d_k with d_v.

No two programs write the same place, so the results are the same on every run.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from llmtrain.models.kernels.gpu.launch import Launch, dot
from llmtrain.models.kernels.matmul import pad_to
from llmtrain.models.kernels.portable.attention import MASKED
from llmtrain.models.kernels.remat import keep_product

Parts = list[Array]  # a block's columns, in pieces whose widths are powers of two


class Blocks(NamedTuple):
    queries: int
    keys: int
    launch: Launch


class Tuning(NamedTuple):
    output: Blocks
    d_queries: Blocks
    d_keys: Blocks


def tuning_for(key_size: int) -> Tuning:
    """Measured on an H100."""
    if key_size > 128:
        return Tuning(Blocks(128, 64, Launch(8, 3)), Blocks(128, 64, Launch(8, 3)), Blocks(64, 128, Launch(8, 3)))
    return Tuning(Blocks(64, 64, Launch(4, 3)), Blocks(64, 64, Launch(4, 2)), Blocks(64, 64, Launch(4, 2)))


def attention(q: Array, k: Array, v: Array, first_key: Array, last_key: Array, scale: float, tuning: Tuning) -> Array:
    """Like the portable attention. `first_key` and `last_key` must never fall along a row."""
    block = max(max(blocks.queries, blocks.keys) for blocks in tuning)
    padded = [pad_to(x, (1, block, 1, 16)) for x in (q, k, v)]
    # The kernels see the batch's rows end to end.
    row_starts = padded[1].shape[1] * jnp.arange(len(q))[:, None]
    spans = tuple((pad_to(x, (1, block), "edge") + row_starts).ravel() for x in (first_key, last_key))
    out = _attention(*(lax.collapse(x, 0, 2) for x in padded), spans, _Setup(len(q), scale, tuning))
    return out.reshape(len(q), -1, *out.shape[1:])[:, : q.shape[1], :, : v.shape[3]]


class _Setup(NamedTuple):
    batch: int
    scale: float
    tuning: Tuning


def _columns(ref: Any) -> list[Any]:
    """Triton's blocks have sides that are powers of two, so a head of 192 is handled as 128 and 64."""
    size = ref.shape[-1]
    widths = [1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1]
    return [pl.ds(sum(widths[:part]), width) for part, width in enumerate(widths)]


def _load(ref: Any, rows: Any, head: Array) -> Parts:
    return [ref[rows, head, columns] for columns in _columns(ref)]


def _store(ref: Any, rows: Any, head: Array, parts: Parts, factor: Array | float) -> None:
    for columns, part in zip(_columns(ref), parts, strict=True):
        ref[rows, head, columns] = (part * factor).astype(ref.dtype)


def _zeros(ref: Any, rows: int) -> Parts:
    return [jnp.zeros((rows, columns.size), jnp.float32) for columns in _columns(ref)]


def _inner(left: Parts, right: Parts) -> Array:
    first, *others = (dot(a, b.T) for a, b in zip(left, right, strict=True))
    return sum(others, first)


def _add_products(totals: Parts, weights: Array, parts: Parts) -> Parts:
    return [total + dot(weights.astype(part.dtype), part) for total, part in zip(totals, parts, strict=True)]


def _visits(spans: tuple[Array, Array], batch: int, keys: int, blocks: Blocks, of_keys: bool) -> list[Array]:
    """For each block, the start and count of the other side's blocks that it meets, then of those it sees whole."""
    first, last = (x.reshape(batch, -1, blocks.queries, 1) for x in spans)
    start = jnp.arange(0, keys, blocks.keys).reshape(batch, 1, -1)
    end = start + blocks.keys - 1
    met = (first.min(2) <= end) & (start <= last.max(2))
    whole = (first.max(2) <= start) & (end <= last.min(2))
    axis = 1 if of_keys else 2
    earlier_rows = met.shape[axis] * jnp.arange(batch)[:, None]
    return [x.ravel() for pairs in (met, whole) for x in (earlier_rows + pairs.argmax(axis), pairs.sum(axis))]


def _fold(step: Callable[[bool, Array, Any], Any], carry: Any, visits: Any, block: Array) -> Any:
    """Calls step(masked, other block, carry), with the blocks that need no mask in a loop of their own."""
    start, count, whole_start, wholes = (ref[block] for ref in visits)
    carry = lax.fori_loop(whole_start, whole_start + wholes, partial(step, False), carry)

    def at_an_edge(other: Array, carry: Any) -> Any:
        return step(True, jnp.where(other < whole_start, other, other + wholes), carry)

    return lax.fori_loop(start, start + count - wholes, at_an_edge, carry)


def _hide(scores: Array, spans: Any, queries: Any, keys: Any, query_axis: int) -> Array:
    first, last = (jnp.expand_dims(ref[queries], 1 - query_axis) for ref in spans)
    key = jnp.expand_dims(keys.start + jnp.arange(keys.size), query_axis)
    return jnp.where((first <= key) & (key <= last), scores, MASKED)


def _query_block(q: Any, k: Any, blocks: Blocks) -> tuple[Array, Any, Array, Array]:
    block, head = pl.num_programs(0) - 1 - pl.program_id(0), pl.program_id(1)  # the longest first
    return block, pl.ds(block * blocks.queries, blocks.queries), head, lax.div(head, q.shape[1] // k.shape[1])


def _output_kernel(scale: float, blocks: Blocks, visits: Any, inputs: Any, out: Any, log_totals: Any) -> None:
    q, k, v, spans = inputs
    block, rows, head, key_head = _query_block(q, k, blocks)
    queries = _load(q, rows, head)

    def step(masked: bool, other: Array, running: Any) -> Any:
        peak, total, sums = running
        keys = pl.ds(other * blocks.keys, blocks.keys)
        scores = _inner(queries, _load(k, keys, key_head)) * (scale * math.log2(math.e))
        scores = _hide(scores, spans, rows, keys, 0) if masked else scores
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, shrink = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        sums = _add_products([part * shrink[:, None] for part in sums], weights, _load(v, keys, key_head))
        return new_peak, total * shrink + weights.sum(1), sums

    zeros = jnp.zeros(blocks.queries, jnp.float32)
    peak, total, sums = _fold(step, (zeros + MASKED, zeros, _zeros(v, blocks.queries)), visits, block)
    _store(out, rows, head, sums, 1 / total[:, None])
    log_totals[head, rows] = peak + jnp.log2(total)


def _d_queries_kernel(scale: float, blocks: Blocks, visits: Any, inputs: Any, d_q: Any, means: Any) -> None:
    q, k, v, spans, out, log_totals, d_out = inputs
    block, rows, head, key_head = _query_block(q, k, blocks)
    queries, d_rows, log_total = _load(q, rows, head), _load(d_out, rows, head), log_totals[head, rows]
    mean = sum((a.astype(jnp.float32) * b).sum(1) for a, b in zip(_load(out, rows, head), d_rows, strict=True))
    means[head, rows] = mean

    def step(masked: bool, other: Array, sums: Parts) -> Parts:
        keys = pl.ds(other * blocks.keys, blocks.keys)
        key_parts = _load(k, keys, key_head)
        scores = _inner(queries, key_parts) * (scale * math.log2(math.e))
        scores = _hide(scores, spans, rows, keys, 0) if masked else scores
        d_weights = _inner(d_rows, _load(v, keys, key_head)) - jnp.expand_dims(mean, 1)
        return _add_products(sums, jnp.exp2(scores - log_total[:, None]) * d_weights, key_parts)

    _store(d_q, rows, head, _fold(step, _zeros(q, blocks.queries), visits, block), scale)


def _d_keys_kernel(scale: float, blocks: Blocks, visits: Any, inputs: Any, d_k: Any, d_v: Any) -> None:
    q, k, v, spans, means, log_totals, d_out = inputs
    block, key_head, group = pl.program_id(0), pl.program_id(1), q.shape[1] // k.shape[1]
    keys = pl.ds(block * blocks.keys, blocks.keys)
    key_parts, values = _load(k, keys, key_head), _load(v, keys, key_head)

    def step(head: Array, masked: bool, other: Array, sums: tuple[Parts, Parts]) -> tuple[Parts, Parts]:
        rows = pl.ds(other * blocks.queries, blocks.queries)
        queries, d_rows = _load(q, rows, head), _load(d_out, rows, head)
        scores = _inner(key_parts, queries) * (scale * math.log2(math.e))
        scores = _hide(scores, spans, rows, keys, 1) if masked else scores
        weights = jnp.exp2(scores - log_totals[head, rows][None])
        value_sums = _add_products(sums[1], weights, d_rows)
        d_weights = _inner(values, d_rows) - means[head, rows][None]
        return _add_products(sums[0], weights * d_weights, queries), value_sums

    def add_head(member: Array, sums: Any) -> Any:
        return _fold(partial(step, key_head * group + member), sums, visits, block)

    key_sums, value_sums = lax.fori_loop(0, group, add_head, (_zeros(k, blocks.keys), _zeros(v, blocks.keys)))
    _store(d_k, keys, key_head, key_sums, scale)
    _store(d_v, keys, key_head, value_sums, 1.0)


def _run(kernel: Any, setup: _Setup, blocks: Blocks, inputs: Any, *outputs: Any) -> Any:
    """One program for each block and head of the first output."""
    visits = _visits(inputs[3], setup.batch, len(inputs[1]), blocks, of_keys=kernel is _d_keys_kernel)
    name, grid = "attention" + kernel.__name__.removesuffix("_kernel"), (len(visits[0]), outputs[0].shape[1])
    return blocks.launch(name, partial(kernel, setup.scale, blocks), grid, outputs)(visits, inputs)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attention(q: Array, k: Array, v: Array, spans: Any, setup: _Setup) -> Array:
    return _forward(q, k, v, spans, setup)[0]


def _forward(q: Array, k: Array, v: Array, spans: Any, setup: _Setup) -> tuple[Array, Any]:
    tokens, heads, _ = q.shape
    like = jax.ShapeDtypeStruct((tokens, heads, v.shape[2]), q.dtype), jax.ShapeDtypeStruct((heads, tokens), "float32")
    kept = [keep_product(x) for x in _run(_output_kernel, setup, setup.tuning.output, (q, k, v, spans), *like)]
    return kept[0], (q, k, v, spans, *kept)


def _backward(setup: _Setup, saved: Any, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, spans, _, log_totals = saved
    d_q, means = _run(_d_queries_kernel, setup, setup.tuning.d_queries, (*saved, d_out), q, log_totals)
    d_k, d_v = _run(_d_keys_kernel, setup, setup.tuning.d_keys, (q, k, v, spans, means, log_totals, d_out), k, v)
    return d_q, d_k, d_v, None


_attention.defvjp(_forward, _backward)
