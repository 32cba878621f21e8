"""Cross-entropy fused with the output projection, so that only one chunk of tokens has logits at a time.

The loss is a scalar, so its gradient is formed while each chunk's logits are at hand and only scaled later.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.matmul import contract, sum_outer_products


def cross_entropy_sum(hidden: Array, output: Array, targets: Array, real: Array, chunk: int, platform: str) -> Array:
    """The loss summed over the `real` tokens. `hidden` is [..., width] and `output` is [width, vocabulary]."""
    tokens = targets.size
    chunks = -(-tokens // chunk)
    chunk = -(-tokens // chunks)

    def in_chunks(x: Array) -> Array:
        flat = x.reshape(tokens, -1)
        return jnp.pad(flat, [(0, chunks * chunk - tokens), (0, 0)]).reshape(chunks, chunk, -1)

    return _chunked(in_chunks(hidden), output, in_chunks(targets), in_chunks(real), platform)


def _chunk_loss(hidden: Array, output: Array, targets: Array, real: Array) -> tuple[Array, Array]:
    """One chunk's loss, and its gradient with respect to the logits."""
    logits = contract("td,dv->tv", hidden, output)
    peak = logits.max(-1, keepdims=True)
    log_total = peak + jnp.log(jnp.exp(logits - peak).sum(-1, keepdims=True))
    losses = log_total - jnp.take_along_axis(logits, targets, -1)
    d_logits = (jnp.exp(logits - log_total) - (jnp.arange(logits.shape[-1]) == targets)) * real
    return (losses * real).sum(), d_logits.astype(hidden.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _chunked(hidden: Array, output: Array, targets: Array, real: Array, platform: str) -> Array:
    return lax.map(lambda chunk: _chunk_loss(chunk[0], output, *chunk[1:])[0], (hidden, targets, real)).sum()


def _forward(
    hidden: Array, output: Array, targets: Array, real: Array, platform: str
) -> tuple[Array, tuple[Array, Array]]:
    def add_chunk(d_output: Array, chunk: tuple[Array, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        loss, d_logits = _chunk_loss(chunk[0], output, *chunk[1:])
        d_hidden = contract("tv,dv->td", d_logits, output).astype(hidden.dtype)
        return d_output + sum_outer_products(chunk[0], d_logits, platform), (loss, d_hidden)

    d_output, (losses, d_hidden) = lax.scan(add_chunk, jnp.zeros(output.shape), (hidden, targets, real))
    return losses.sum(), (d_hidden, d_output)


def _backward(platform: str, saved: tuple[Array, Array], d_loss: Array) -> tuple[Array, Array, None, None]:
    d_hidden, d_output = saved
    return (d_hidden * d_loss).astype(d_hidden.dtype), (d_output * d_loss).astype(d_hidden.dtype), None, None


_chunked.defvjp(_forward, _backward)
