"""Causal attention over packed documents, one block of scores at a time.

The backward pass rebuilds each block from the queries, keys and log-sum-exp, so memory is linear in length.
Blocks above the diagonal, and blocks that only hold earlier documents, are never computed.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.bfloat16 import as_bits, narrow, narrow_exp, settle
from llmtrain.models.kernels.matmul import contract
from llmtrain.models.kernels.remat import keep_residual

MASKED = -1e30  # finite, so that a block with no visible key gives no NaN


def attention(
    q: Array, k: Array, v: Array, first_key: Array, last_key: Array, scale: float, block: int, platform: str
) -> Array:
    """q is [batch, length, heads, dim]; k and v may have fewer heads and another length, and v another dim.

    Each query sees the keys from its `first_key` to its `last_key`, which are [batch, length].
    """

    def pad(x: Array) -> Array:
        padding = -x.shape[1] % _count_blocks(x, block)
        return jnp.pad(x, [(0, 0), (0, padding)] + [(0, 0)] * (x.ndim - 2), "edge" if x.ndim == 2 else "constant")

    return _blockwise(*map(pad, (q, k, v)), _Visible(pad(first_key), pad(last_key)), scale, block, platform)[
        :, : q.shape[1]
    ]


def _count_blocks(x: Array, block: int) -> int:
    return -(-x.shape[1] // block)


class _Visible(NamedTuple):
    """The first and last key that each query sees."""

    first: Array
    last: Array

    def key_blocks(self, block: int) -> tuple[Array, Array]:
        return self.first.min() // block, self.last.max() // block + 1

    def scores(self, q: Array, k: Array, key_block: Array, scale: float) -> Array:
        """[batch, heads, keys, queries]. With keys first, no product of either pass transposes a block."""
        key = (key_block * k.shape[2] + jnp.arange(k.shape[2]))[:, None]
        visible = (self.first[:, None, None] <= key) & (key <= self.last[:, None, None])
        return contract("bhkd,bhqd->bhkq", k, q) * scale + settle(jnp.where(visible, 0, MASKED))


def _to_blocks(x: Array, block: int, kv_heads: int, platform: str) -> Array:
    """To [blocks, batch, kv_heads, rows, dim]. The query heads that share a key head become more rows."""
    (batch, length, _, dim), blocks = x.shape, _count_blocks(x, block)
    grouped = settle(as_bits(x, platform)).reshape(batch, blocks, length // blocks, kv_heads, -1, dim)
    return grouped.transpose(1, 0, 3, 4, 2, 5).reshape(blocks, batch, kv_heads, -1, dim)


def _from_blocks(x: Array, like: Array, platform: str) -> Array:
    batch, length, heads, _ = like.shape
    by_head = x.reshape(len(x), batch, heads, -1, x.shape[-1])
    return settle(by_head.transpose(1, 0, 3, 2, 4).reshape(batch, length, heads, -1)).view(like.dtype)


def _in_blocks(
    q: Array, k: Array, v: Array, visible: _Visible, block: int, platform: str
) -> tuple[Array, Array, Array, _Visible]:
    kv_heads = k.shape[2]
    by_block = (x.reshape(len(x), _count_blocks(q, block), -1).swapaxes(0, 1) for x in visible)
    visible = _Visible(*(jnp.tile(x, q.shape[2] // kv_heads) for x in by_block))
    q, k, v = (_to_blocks(x, block, kv_heads, platform) for x in (q, k, v))
    return q, k, v, visible


def _multiply(dtype: Any, equation: str, left: Array, right: Array) -> Array:
    return contract(equation, left.view(dtype), right.view(dtype))


def _narrow(dtype: Any, platform: str, x: Array) -> Array:
    return settle(as_bits(narrow(x, dtype, platform), platform))


@partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def _blockwise(q: Array, k: Array, v: Array, spans: _Visible, scale: float, block: int, platform: str) -> Array:
    return _forward(q, k, v, spans, scale, block, platform)[0]


def _forward(
    q: Array, k: Array, v: Array, spans: _Visible, scale: float, block: int, platform: str
) -> tuple[Array, Any]:
    all_queries, keys, values, all_visible = _in_blocks(q, k, v, spans, block, platform)
    values_transposed = values.swapaxes(-1, -2)
    multiply, narrowed = partial(_multiply, q.dtype), partial(_narrow, q.dtype, platform)

    def query_block(inputs: tuple[Array, _Visible]) -> tuple[Array, Array]:
        queries, visible = inputs

        def add_key_block(index: Array, running: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, total, out = running
            scores = visible.scores(queries.view(q.dtype), keys[index].view(q.dtype), index, scale)
            new_peak = jnp.maximum(peak, scores.max(2, keepdims=True))
            weights, shrink = narrow_exp(scores - new_peak, q.dtype, platform), jnp.exp(peak - new_peak)
            out = out * shrink + multiply("bhdk,bhkq->bhdq", values_transposed[index], weights)
            return new_peak, total * shrink + weights.sum(2, jnp.float32, keepdims=True), out

        batch, heads, rows, _ = queries.shape
        zeros = jnp.zeros((batch, heads, 1, rows))
        start = (zeros + MASKED, zeros, jnp.zeros((batch, heads, v.shape[-1], rows)))
        peak, total, out = lax.fori_loop(*visible.key_blocks(keys.shape[3]), add_key_block, start)
        return settle(narrowed(out / total).swapaxes(-1, -2)), peak + jnp.log(total)

    out, log_total = lax.map(query_block, (all_queries, all_visible))
    out, log_total = keep_residual(_from_blocks(out, q, platform), platform), keep_residual(log_total, platform)
    return out, (q, k, v, spans, out, log_total)


def _backward(scale: float, block: int, platform: str, saved: Any, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, spans, out, log_total = saved
    all_queries, keys, values, all_visible = _in_blocks(q, k, v, spans, block, platform)
    keys_transposed = keys.swapaxes(-1, -2)
    multiply, narrowed = partial(_multiply, q.dtype), partial(_narrow, q.dtype, platform)
    in_blocks = partial(_to_blocks, block=block, kv_heads=k.shape[2], platform=platform)
    mean_d_weight = in_blocks((out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)).swapaxes(-1, -2)

    def query_block(
        d_kv: tuple[Array, Array], inputs: tuple[_Visible, Array, Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        visible, queries, d_rows, log_sum, mean = inputs

        def add_key_block(index: Array, grads: tuple[Array, ...]) -> tuple[Array, ...]:
            d_q, d_k, d_v = grads
            scores = visible.scores(queries.view(q.dtype), keys[index].view(q.dtype), index, scale)
            weights = narrow_exp(scores - log_sum, q.dtype, platform)
            d_weights = multiply("bhkd,bhqd->bhkq", values[index], d_rows)
            d_scores = narrow(weights * (d_weights - mean) * scale, q.dtype, platform)
            return (
                d_q + multiply("bhdk,bhkq->bhdq", keys_transposed[index], d_scores),
                d_k.at[index].add(multiply("bhkq,bhqd->bhkd", d_scores, queries)),
                d_v.at[index].add(multiply("bhkq,bhqd->bhkd", weights, d_rows)),
            )

        start = (jnp.zeros(queries.swapaxes(-1, -2).shape), *d_kv)
        d_q, d_k, d_v = lax.fori_loop(*visible.key_blocks(keys.shape[3]), add_key_block, start)
        return (d_k, d_v), settle(narrowed(d_q).swapaxes(-1, -2))

    by_query = all_visible, all_queries, in_blocks(d_out), log_total, mean_d_weight
    (d_k, d_v), d_q = lax.scan(query_block, (jnp.zeros(keys.shape), jnp.zeros(values.shape)), by_query)
    grads = zip((d_q, narrowed(d_k), narrowed(d_v)), (q, k, v), strict=True)
    return *(_from_blocks(grad, like, platform) for grad, like in grads), None


_blockwise.defvjp(_forward, _backward)
