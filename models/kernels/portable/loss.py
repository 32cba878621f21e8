"""Cross-entropy fused with the output projection, so that only one chunk of tokens has logits at a time.

The loss is a scalar, so its gradient is formed while each chunk's logits are at hand and only scaled later.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.cpu import exp_as
from llmtrain.models.kernels.matmul import contract, pad_to, sum_outer_products
from llmtrain.presets.rules import MeshAxes

Chunks = tuple[Array, Array, Array]


def cross_entropy_sum(
    hidden: Array, output: Array, targets: Array, scored: Array, chunk: int, platform: str, vocab_axes: MeshAxes = ()
) -> Array:
    """The loss summed over the `scored` tokens. `hidden` is [..., width] and `output` is [width, vocabulary].

    With `vocab_axes`, `output` is this device's part of the vocabulary and `targets` count from its start. The
    result is then this device's term of a sum over those axes, and its gradient is right only as part of that sum.
    """
    tokens = targets.size
    chunks = -(-tokens // chunk)
    chunk = -(-tokens // chunks)

    def in_chunks(x: Array) -> Array:
        return pad_to(x.reshape(tokens, -1), (chunks, 1)).reshape(chunks, chunk, -1)

    return _chunked(platform, vocab_axes, output, (in_chunks(hidden), in_chunks(targets), in_chunks(scored)))


def _chunk_loss(platform: str, vocab_axes: MeshAxes, output: Array, chunk: Chunks) -> tuple[Array, Array, Array]:
    """One chunk's loss, and its gradient with respect to the logits as a matrix and a factor for each row.

    Leaving the softmax's division to that factor saves a pass over the logits.
    """
    hidden, targets, scored = chunk
    logits = contract("td,dv->tv", hidden, output)
    peak = lax.pmax(logits.max(-1, keepdims=True), vocab_axes)
    weights = exp_as(logits - peak, hidden.dtype, platform)
    total = lax.psum(weights.sum(-1, jnp.float32, keepdims=True), vocab_axes)
    held_here = scored & (targets >= 0) & (targets < logits.shape[-1])
    target = jnp.take_along_axis(logits, targets, -1, mode="clip") - peak
    at_target = (exp_as(target, hidden.dtype, platform) - total).astype(hidden.dtype)
    place = jnp.arange(len(targets))[:, None], jnp.where(held_here, targets, logits.shape[-1])
    d_logits = weights.at[place].set(at_target, mode="drop", unique_indices=True)
    return jnp.where(held_here, jnp.log(total) - target, 0).sum(), d_logits, scored / total


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked(platform: str, vocab_axes: MeshAxes, output: Array, chunks: Chunks) -> Array:
    return lax.map(lambda chunk: _chunk_loss(platform, vocab_axes, output, chunk)[0], chunks).sum()


def _forward(platform: str, vocab_axes: MeshAxes, output: Array, chunks: Chunks) -> tuple[Array, tuple[Array, Array]]:
    def add_chunk(d_output: Array, chunk: Chunks) -> tuple[Array, Any]:
        loss, d_logits, factor = _chunk_loss(platform, vocab_axes, output, chunk)
        d_hidden, hidden = (
            (x * factor).astype(output.dtype) for x in (contract("tv,dv->td", d_logits, output), chunk[0])
        )
        return d_output + sum_outer_products(hidden, d_logits, platform), (loss, d_hidden)

    d_output, (losses, d_hidden) = lax.scan(add_chunk, jnp.zeros(output.shape), chunks)
    return losses.sum(), (d_output, d_hidden)


def _backward(
    platform: str, vocab_axes: MeshAxes, saved: tuple[Array, Array], d_loss: Array
) -> tuple[Array, tuple[Array, None, None]]:
    d_output, d_hidden = ((gradient * d_loss).astype(saved[1].dtype) for gradient in saved)
    return d_output, (d_hidden, None, None)


_chunked.defvjp(_forward, _backward)
