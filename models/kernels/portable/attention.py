"""Causal attention over packed documents, one block of scores at a time, with an online softmax.

The backward pass rebuilds each block from the queries, the keys and the log-sum-exp, so memory is linear in length.
A block of keys that no query of the block sees is never computed.

In the equations, b is the batch, h the key heads, q the queries, k the keys and d a head's size.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.cpu import cast, exp_as, fusion_barrier, max_along, sum_along
from llmtrain.models.kernels.matmul import contract, pad_to
from llmtrain.models.kernels.remat import keep_product
from llmtrain.presets.arithmetic import ceil_div

MASKED = -1e30  # finite, so that a block with no visible key gives no NaN


class _Options(NamedTuple):
    scale: float
    block: int
    platform: str


class _Visible(NamedTuple):
    """The first and the last key that each query sees, as [batch, queries]."""

    first: Array
    last: Array

    def key_blocks(self, block: int) -> tuple[Array, Array]:
        """The start and the stop of the blocks of keys that any of the queries sees."""
        return self.first.min() // block, self.last.max() // block + 1

    def scores(self, queries: Array, keys: Array, key_block: Array) -> Array:
        """[batch, heads, keys, queries]. With the keys first, no product of either pass has to transpose a block."""
        block = keys.shape[3]
        key = key_block * block + jnp.arange(block)[:, None]
        visible = (self.first[:, None, None] <= key) & (key <= self.last[:, None, None])
        return jnp.where(visible, contract("bhkd,bhqd->bhkq", keys[key_block], queries), MASKED)


class _Softmax(NamedTuple):
    """What the online softmax has gathered for a block of queries."""

    row_max: Array  # [batch, heads, 1, queries]
    row_sum: Array  # [batch, heads, 1, queries]
    out: Array  # [batch, heads, value size, queries], not yet divided by row_sum


class _Residuals(NamedTuple):
    q: Array
    k: Array
    v: Array
    visible: _Visible
    out: Array
    log_sum_exp: Array


def attention(
    q: Array, k: Array, v: Array, first_key: Array, last_key: Array, scale: float, block: int, platform: str
) -> Array:
    """The shapes are those of `AttentionKernel` and `AttentionMask`. A block has at most `block` tokens."""

    def padded(x: Array) -> Array:
        return pad_to(x, (1, _count_blocks(x, block), 1, 1))

    def padded_indices(x: Array) -> Array:
        return pad_to(x, (1, _count_blocks(x, block)), "edge")

    visible = _Visible(padded_indices(first_key), padded_indices(last_key))
    out = _blockwise(_Options(scale, block, platform), padded(q), padded(k), padded(v), visible)
    return out[:, : q.shape[1]]


def _count_blocks(x: Array, block: int) -> int:
    return ceil_div(x.shape[1], block)


def _to_blocks(x: Array, block: int, kv_heads: int) -> Array:
    """From [batch, length, heads, size] to [blocks, batch, kv_heads, rows, size].

    The query heads that share a key head become more rows.
    """
    (batch, length, _, size), blocks = x.shape, _count_blocks(x, block)
    grouped = fusion_barrier(x).reshape(batch, blocks, length // blocks, kv_heads, -1, size)
    return grouped.transpose(1, 0, 3, 4, 2, 5).reshape(blocks, batch, kv_heads, -1, size)


def _from_blocks(x: Array, like: Array) -> Array:
    batch, length, heads, _ = like.shape
    by_head = x.reshape(len(x), batch, heads, -1, x.shape[-1])
    return fusion_barrier(by_head.transpose(1, 0, 3, 2, 4).reshape(batch, length, heads, -1))


def _in_blocks(q: Array, k: Array, v: Array, visible: _Visible, block: int) -> tuple[Array, Array, Array, _Visible]:
    heads, kv_heads = q.shape[2], k.shape[2]

    def for_each_row(indices: Array) -> Array:
        by_block = indices.reshape(len(indices), _count_blocks(q, block), -1).swapaxes(0, 1)
        return jnp.tile(by_block, heads // kv_heads)

    visible = _Visible(for_each_row(visible.first), for_each_row(visible.last))
    return _to_blocks(q, block, kv_heads), _to_blocks(k, block, kv_heads), _to_blocks(v, block, kv_heads), visible


def _cast_like(x: Array, like: Array, platform: str) -> Array:
    return fusion_barrier(cast(x, like.dtype, platform))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _blockwise(options: _Options, q: Array, k: Array, v: Array, visible: _Visible) -> Array:
    out, _ = _forward(options, q, k, v, visible)
    return out


def _forward(options: _Options, q: Array, k: Array, v: Array, visible: _Visible) -> tuple[Array, _Residuals]:
    scale, block, platform = options
    all_queries, keys, values, all_visible = _in_blocks(q, k, v, visible, block)
    values_transposed = values.swapaxes(-1, -2)

    def query_block(inputs: tuple[Array, _Visible]) -> tuple[Array, Array]:
        queries, visible = inputs

        def add_key_block(key_block: Array, so_far: _Softmax) -> _Softmax:
            scores = visible.scores(queries, keys, key_block)
            row_max = jnp.maximum(so_far.row_max, max_along(scores, 2, platform))
            exps = exp_as((scores - row_max) * scale, q.dtype, platform)
            rescale = jnp.exp((so_far.row_max - row_max) * scale)
            out = so_far.out * rescale + contract("bhdk,bhkq->bhdq", values_transposed[key_block], exps)
            return _Softmax(row_max, so_far.row_sum * rescale + exps.sum(2, jnp.float32, keepdims=True), out)

        batch, heads, rows, _ = queries.shape
        zeros = jnp.zeros((batch, heads, 1, rows))
        start = _Softmax(row_max=zeros + MASKED, row_sum=zeros, out=jnp.zeros((batch, heads, v.shape[-1], rows)))
        row_max, row_sum, out = lax.fori_loop(*visible.key_blocks(keys.shape[3]), add_key_block, start)
        out = fusion_barrier(_cast_like(out / row_sum, q, platform).swapaxes(-1, -2))
        return out, row_max * scale + jnp.log(row_sum)

    out, log_sum_exp = lax.map(query_block, (all_queries, all_visible))
    out, log_sum_exp = keep_product(_from_blocks(out, q)), keep_product(log_sum_exp)
    return out, _Residuals(q, k, v, visible, out, log_sum_exp)


def _backward(options: _Options, residuals: _Residuals, d_out: Array) -> tuple[Array, Array, Array, None]:
    scale, block, platform = options
    q, k, v, visible, out, all_log_sum_exp = residuals
    all_queries, keys, values, all_visible = _in_blocks(q, k, v, visible, block)
    keys_transposed = keys.swapaxes(-1, -2)
    to_blocks = partial(_to_blocks, block=block, kv_heads=k.shape[2])
    # The softmax's gradient subtracts each query's mean of d_probabilities, which equals its sum of out * d_out.
    all_deltas = to_blocks(sum_along(out.astype(jnp.float32) * d_out, -1)).swapaxes(-1, -2)

    def query_block(
        d_kv: tuple[Array, Array], inputs: tuple[_Visible, Array, Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        visible, queries, d_rows, log_sum_exp, delta = inputs

        def add_key_block(key_block: Array, grads: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_q, d_k, d_v = grads
            probabilities = exp_as(visible.scores(queries, keys, key_block) * scale - log_sum_exp, q.dtype, platform)
            d_probabilities = contract("bhkd,bhqd->bhkq", values[key_block], d_rows)
            d_scores = cast(probabilities * (d_probabilities - delta) * scale, q.dtype, platform)
            return (
                d_q + contract("bhdk,bhkq->bhdq", keys_transposed[key_block], d_scores),
                d_k.at[key_block].add(contract("bhkq,bhqd->bhkd", d_scores, queries)),
                d_v.at[key_block].add(contract("bhkq,bhqd->bhkd", probabilities, d_rows)),
            )

        start = (jnp.zeros(queries.swapaxes(-1, -2).shape), *d_kv)
        d_q, d_k, d_v = lax.fori_loop(*visible.key_blocks(keys.shape[3]), add_key_block, start)
        return (d_k, d_v), fusion_barrier(_cast_like(d_q, q, platform).swapaxes(-1, -2))

    by_query_block = all_visible, all_queries, to_blocks(d_out), all_log_sum_exp, all_deltas
    (d_k, d_v), d_q = lax.scan(query_block, (jnp.zeros(keys.shape), jnp.zeros(values.shape)), by_query_block)
    return (
        _from_blocks(d_q, q),
        _from_blocks(_cast_like(d_k, q, platform), k),
        _from_blocks(_cast_like(d_v, q, platform), v),
        None,
    )


_blockwise.defvjp(_forward, _backward)
