"""Causal attention over packed documents, one block of scores at a time.

The backward pass rebuilds each block from the queries, keys and log-sum-exp, so memory is linear in length.
Blocks above the diagonal, and blocks that only hold earlier documents, are never computed.
"""

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.cpu import cast, exp_as, fusion_barrier, sum_along
from llmtrain.models.kernels.matmul import contract, pad_to
from llmtrain.models.kernels.remat import keep_product

MASKED = -1e30  # finite, so that a block with no visible key gives no NaN


def attention(
    q: Array, k: Array, v: Array, first_key: Array, last_key: Array, scale: float, block: int, platform: str
) -> Array:
    """q is [batch, length, heads, dim]; k and v may have fewer heads and another length, and v another dim.

    Each query sees the keys from its `first_key` to its `last_key`, which are [batch, length].
    """

    def pad(x: Array) -> Array:
        return pad_to(x, (1, _count_blocks(x, block), 1, 1)[: x.ndim], "edge" if x.ndim == 2 else "constant")

    visible = _Visible(pad(first_key), pad(last_key))
    return _blockwise(*map(pad, (q, k, v)), visible, scale, block, platform)[:, : q.shape[1]]


def _count_blocks(x: Array, block: int) -> int:
    return -(-x.shape[1] // block)


class _Visible(NamedTuple):
    """The first and last key that each query sees."""

    first: Array
    last: Array

    def key_blocks(self, block: int) -> tuple[Array, Array]:
        return self.first.min() // block, self.last.max() // block + 1

    def scores(self, queries: Array, keys: Array, index: Array) -> Array:
        """[batch, heads, keys, queries]. With keys first, no product of either pass transposes a block."""
        key = index * keys.shape[3] + jnp.arange(keys.shape[3])[:, None]
        visible = (self.first[:, None, None] <= key) & (key <= self.last[:, None, None])
        return jnp.where(visible, contract("bhkd,bhqd->bhkq", keys[index], queries), MASKED)


def _peak(scores: Array, platform: str) -> Array:
    """XLA:CPU writes out what it reduces, so the masked scores are first folded to a fraction of their size."""
    if platform == "cpu":
        scores = fusion_barrier(reduce(jnp.maximum, jnp.split(scores, math.gcd(scores.shape[2], 4), axis=2)))
    return scores.max(2, keepdims=True)


def _to_blocks(x: Array, block: int, kv_heads: int) -> Array:
    """To [blocks, batch, kv_heads, rows, dim]. The query heads that share a key head become more rows."""
    (batch, length, _, dim), blocks = x.shape, _count_blocks(x, block)
    grouped = fusion_barrier(x).reshape(batch, blocks, length // blocks, kv_heads, -1, dim)
    return grouped.transpose(1, 0, 3, 4, 2, 5).reshape(blocks, batch, kv_heads, -1, dim)


def _from_blocks(x: Array, like: Array) -> Array:
    batch, length, heads, _ = like.shape
    by_head = x.reshape(len(x), batch, heads, -1, x.shape[-1])
    return fusion_barrier(by_head.transpose(1, 0, 3, 2, 4).reshape(batch, length, heads, -1))


def _in_blocks(q: Array, k: Array, v: Array, visible: _Visible, block: int) -> tuple[Array, Array, Array, _Visible]:
    kv_heads = k.shape[2]
    by_block = (x.reshape(len(x), _count_blocks(q, block), -1).swapaxes(0, 1) for x in visible)
    visible = _Visible(*(jnp.tile(x, q.shape[2] // kv_heads) for x in by_block))
    q, k, v = (_to_blocks(x, block, kv_heads) for x in (q, k, v))
    return q, k, v, visible


def _cast(dtype: Any, platform: str, x: Array) -> Array:
    return fusion_barrier(cast(x, dtype, platform))


@partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def _blockwise(q: Array, k: Array, v: Array, spans: _Visible, scale: float, block: int, platform: str) -> Array:
    return _forward(q, k, v, spans, scale, block, platform)[0]


def _forward(
    q: Array, k: Array, v: Array, spans: _Visible, scale: float, block: int, platform: str
) -> tuple[Array, Any]:
    all_queries, keys, values, all_visible = _in_blocks(q, k, v, spans, block)
    to_compute_dtype = partial(_cast, q.dtype, platform)
    values_transposed = values.swapaxes(-1, -2)

    def query_block(inputs: tuple[Array, _Visible]) -> tuple[Array, Array]:
        queries, visible = inputs

        def add_key_block(index: Array, running: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, total, out = running
            scores = visible.scores(queries, keys, index)
            new_peak = jnp.maximum(peak, _peak(scores, platform))
            weights = exp_as((scores - new_peak) * scale, q.dtype, platform)
            shrink = jnp.exp((peak - new_peak) * scale)
            out = out * shrink + contract("bhdk,bhkq->bhdq", values_transposed[index], weights)
            return new_peak, total * shrink + weights.sum(2, jnp.float32, keepdims=True), out

        batch, heads, rows, _ = queries.shape
        zeros = jnp.zeros((batch, heads, 1, rows))
        start = (zeros + MASKED, zeros, jnp.zeros((batch, heads, v.shape[-1], rows)))
        peak, total, out = lax.fori_loop(*visible.key_blocks(keys.shape[3]), add_key_block, start)
        return fusion_barrier(to_compute_dtype(out / total).swapaxes(-1, -2)), peak * scale + jnp.log(total)

    out, log_total = lax.map(query_block, (all_queries, all_visible))
    out, log_total = keep_product(_from_blocks(out, q)), keep_product(log_total)
    return out, (q, k, v, spans, out, log_total)


def _backward(scale: float, block: int, platform: str, saved: Any, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, spans, out, log_total = saved
    all_queries, keys, values, all_visible = _in_blocks(q, k, v, spans, block)
    keys_transposed = keys.swapaxes(-1, -2)
    to_compute_dtype = partial(_cast, q.dtype, platform)
    in_blocks = partial(_to_blocks, block=block, kv_heads=k.shape[2])
    mean_d_weight = in_blocks(sum_along(out.astype(jnp.float32) * d_out, -1)).swapaxes(-1, -2)

    def query_block(
        d_kv: tuple[Array, Array], inputs: tuple[_Visible, Array, Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        visible, queries, d_rows, log_sum, mean = inputs

        def add_key_block(index: Array, grads: tuple[Array, ...]) -> tuple[Array, ...]:
            d_q, d_k, d_v = grads
            weights = exp_as(visible.scores(queries, keys, index) * scale - log_sum, q.dtype, platform)
            d_weights = contract("bhkd,bhqd->bhkq", values[index], d_rows)
            d_scores = cast(weights * (d_weights - mean) * scale, q.dtype, platform)
            return (
                d_q + contract("bhdk,bhkq->bhdq", keys_transposed[index], d_scores),
                d_k.at[index].add(contract("bhkq,bhqd->bhkd", d_scores, queries)),
                d_v.at[index].add(contract("bhkq,bhqd->bhkd", weights, d_rows)),
            )

        start = (jnp.zeros(queries.swapaxes(-1, -2).shape), *d_kv)
        d_q, d_k, d_v = lax.fori_loop(*visible.key_blocks(keys.shape[3]), add_key_block, start)
        return (d_k, d_v), fusion_barrier(to_compute_dtype(d_q).swapaxes(-1, -2))

    by_query = all_visible, all_queries, in_blocks(d_out), log_total, mean_d_weight
    (d_k, d_v), d_q = lax.scan(query_block, (jnp.zeros(keys.shape), jnp.zeros(values.shape)), by_query)
    return _from_blocks(d_q, q), _from_blocks(to_compute_dtype(d_k), k), _from_blocks(to_compute_dtype(d_v), v), None


_blockwise.defvjp(_forward, _backward)
