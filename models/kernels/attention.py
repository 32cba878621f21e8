"""Causal attention over packed documents, one block of scores at a time.

The backward pass rebuilds each block from the queries, keys and log-sum-exp, so memory is linear in length.
Blocks above the diagonal, and blocks that only hold earlier documents, are never computed.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from llmtrain.models.kernels.matmul import contract

MASKED = -1e30  # finite, so that a block with no visible key gives no NaN


def attention(q: Array, k: Array, v: Array, positions: Array, scale: float, block: int) -> Array:
    """q is [batch, length, heads, dim]; k and v may have fewer heads, and v another dim.

    `positions` is each token's index in its document: a token sees itself and that many tokens before it.
    """
    batch, length, heads, _ = q.shape
    kv_heads = k.shape[2]
    blocks = -(-length // block)
    block = -(-length // blocks)

    def in_blocks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, blocks * block - length)] + [(0, 0)] * (x.ndim - 2))
        return padded.reshape(batch, blocks, block, *x.shape[2:])

    def by_head(x: Array) -> Array:
        """To [blocks, batch, kv_heads, rows, dim]. The query heads that share a key head become more rows."""
        grouped = in_blocks(x).reshape(batch, blocks, block, kv_heads, -1, x.shape[-1])
        return grouped.transpose(1, 0, 3, 4, 2, 5).reshape(blocks, batch, kv_heads, -1, x.shape[-1])

    def by_row(index: Array) -> Array:
        return jnp.tile(index.swapaxes(0, 1), heads // kv_heads)

    last_key = jnp.broadcast_to(jnp.arange(blocks * block).reshape(blocks, block), (batch, blocks, block))
    first_key = last_key - in_blocks(positions)
    out = _blockwise(by_head(q), by_head(k), by_head(v), by_row(first_key), by_row(last_key), scale)
    out = out.reshape(blocks, batch, heads, block, -1).transpose(1, 0, 3, 2, 4)
    return out.reshape(batch, blocks * block, heads, -1)[:, :length]


def _key_blocks(first_key: Array, last_key: Array, block: int) -> tuple[Array, Array]:
    return first_key.min() // block, last_key.max() // block + 1


def _scores(q: Array, k: Array, first_key: Array, last_key: Array, key_block: Array, scale: float) -> Array:
    """[batch, heads, keys, queries]. With keys first, no product of the backward pass transposes a block."""
    key = (key_block * k.shape[2] + jnp.arange(k.shape[2]))[:, None]
    visible = (first_key[:, None, None] <= key) & (key <= last_key[:, None, None])
    return jnp.where(visible, contract("bhkd,bhqd->bhkq", k, q) * scale, MASKED)


@partial(jax.custom_vjp, nondiff_argnums=(5,))
def _blockwise(q: Array, k: Array, v: Array, first_key: Array, last_key: Array, scale: float) -> Array:
    return _forward(q, k, v, first_key, last_key, scale)[0]


def _forward(
    q: Array, k: Array, v: Array, first_key: Array, last_key: Array, scale: float
) -> tuple[Array, tuple[Array, ...]]:
    v_transposed = v.swapaxes(-1, -2)

    def query_block(inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        queries, first, last = inputs

        def add_key_block(index: Array, running: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, total, out = running
            scores = _scores(queries, k[index], first, last, index, scale)
            new_peak = jnp.maximum(peak, scores.max(2, keepdims=True))
            weights = jnp.exp(scores - new_peak)
            shrink = jnp.exp(peak - new_peak)
            out = out * shrink + contract("bhdk,bhkq->bhdq", v_transposed[index], weights.astype(v.dtype))
            return new_peak, total * shrink + weights.sum(2, keepdims=True), out

        batch, heads, rows, _ = queries.shape
        zeros = jnp.zeros((batch, heads, 1, rows))
        start = (zeros + MASKED, zeros, jnp.zeros((batch, heads, v.shape[-1], rows)))
        peak, total, out = lax.fori_loop(*_key_blocks(first, last, k.shape[3]), add_key_block, start)
        return (out / total).astype(q.dtype).swapaxes(-1, -2), peak + jnp.log(total)

    out, log_total = checkpoint_name(lax.map(query_block, (q, first_key, last_key)), "saved")
    return out, (q, k, v, first_key, last_key, out, log_total)


def _backward(scale: float, saved: tuple[Array, ...], d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, first_key, last_key, out, log_total = saved
    k_transposed = k.swapaxes(-1, -2)
    mean_d_weight = (out.astype(jnp.float32) * d_out).sum(-1)[..., None, :]

    def query_block(d_kv: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        queries, first, last, d_rows, log_sum, mean = inputs

        def add_key_block(index: Array, grads: tuple[Array, ...]) -> tuple[Array, ...]:
            d_q, d_k, d_v = grads
            weights = jnp.exp(_scores(queries, k[index], first, last, index, scale) - log_sum)
            d_weights = contract("bhkd,bhqd->bhkq", v[index], d_rows)
            d_scores = (weights * (d_weights - mean) * scale).astype(q.dtype)
            return (
                d_q + contract("bhdk,bhkq->bhdq", k_transposed[index], d_scores),
                _add_at(d_k, index, contract("bhkq,bhqd->bhkd", d_scores, queries)),
                _add_at(d_v, index, contract("bhkq,bhqd->bhkd", weights.astype(q.dtype), d_rows)),
            )

        start = (jnp.zeros(queries.swapaxes(-1, -2).shape), *d_kv)
        d_q, d_k, d_v = lax.fori_loop(*_key_blocks(first, last, k.shape[3]), add_key_block, start)
        return (d_k, d_v), d_q.astype(q.dtype).swapaxes(-1, -2)

    by_query = (q, first_key, last_key, d_out, log_total, mean_d_weight)
    (d_k, d_v), d_q = lax.scan(query_block, (jnp.zeros(k.shape), jnp.zeros(v.shape)), by_query)
    return d_q, d_k.astype(k.dtype), d_v.astype(v.dtype), None, None


def _add_at(total: Array, index: Array, part: Array) -> Array:
    return lax.dynamic_update_index_in_dim(total, total[index] + part, index, 0)


_blockwise.defvjp(_forward, _backward)
