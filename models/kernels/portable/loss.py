"""Cross-entropy fused with the output layer, so that only one chunk of tokens has logits at a time.

The loss is a scalar. So the forward pass forms its gradient while a chunk's logits are at hand, and the backward pass
only scales that.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.cpu import exp_as
from llmtrain.models.kernels.matmul import contract, pad_to, sum_outer_products
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.rules import MeshAxes

SMALLEST_FACTOR = 1e-7  # stands in for a factor of 0, which cannot be divided by


class LossSums(NamedTuple):
    """Over the scored tokens. The gradient of both terms comes through `total`."""

    total: Array  # the cross-entropy plus the z-loss
    z_loss: Array  # for the metrics


class _Options(NamedTuple):
    z_loss: float
    vocab_axes: MeshAxes
    platform: str


class _Chunk(NamedTuple):
    hidden: Array  # [tokens, width]
    targets: Array  # [tokens, 1]
    scored: Array  # [tokens, 1]


class _ChunkLoss(NamedTuple):
    """The gradient of the logits is `d_logits * row_factor`. Keeping the two apart saves a pass over the logits."""

    sums: LossSums
    d_logits: Array  # [tokens, vocabulary]
    row_factor: Array  # [tokens, 1]


def cross_entropy_sum(
    hidden: Array,
    output: Array,
    targets: Array,
    scored: Array,
    vocab_axes: MeshAxes = (),
    *,
    chunk: int,
    platform: str,
    z_loss: float = 0.0,
) -> LossSums:
    """The loss summed over the `scored` tokens. `hidden` is [..., width], and `output` is [width, vocabulary].

    `z_loss` is the weight of log(Z) ** 2, where Z is the softmax's denominator.

    With `vocab_axes`, `output` is this device's part of the vocabulary, and `targets` count from that part's start. The
    result is then this device's term of a sum over those axes, and its gradient is right only as part of that sum.
    """
    tokens = targets.size
    count = ceil_div(tokens, chunk)

    def in_chunks(x: Array) -> Array:
        padded = pad_to(x.reshape(tokens, -1), (count, 1))  # the tokens, to a multiple of `count`
        return padded.reshape(count, ceil_div(tokens, count), -1)

    chunks = _Chunk(in_chunks(hidden), in_chunks(targets), in_chunks(scored))
    return _sum_over_chunks(_Options(z_loss, vocab_axes, platform), output, chunks)


def _chunk_loss(options: _Options, output: Array, chunk: _Chunk) -> _ChunkLoss:
    hidden, targets, scored = chunk
    exp = partial(exp_as, dtype=hidden.dtype, platform=options.platform)
    logits = contract("td,dv->tv", hidden, output)
    vocabulary = logits.shape[-1]
    row_max = lax.pmax(logits.max(-1, keepdims=True), options.vocab_axes)
    exps = exp(logits - row_max)
    row_sum = lax.psum(exps.sum(-1, jnp.float32, keepdims=True), options.vocab_axes)

    # Of the devices that divide the vocabulary, the one that holds a token's target counts its loss.
    counted = scored & (targets >= 0) & (targets < vocabulary)
    target_logit = jnp.take_along_axis(logits, targets, -1, mode="clip") - row_max
    cross_entropy = jnp.where(counted, jnp.log(row_sum) - target_logit, 0).sum()
    sums = LossSums(cross_entropy, jnp.zeros(()))

    # The gradient is softmax - one_hot, which is (exps - divisor * one_hot) / divisor if the divisor is row_sum.
    divisor = row_sum
    if options.z_loss:
        log_z = row_max + jnp.log(row_sum)
        z_loss = options.z_loss * jnp.where(counted, jnp.square(log_z), 0).sum()
        sums = LossSums(cross_entropy + z_loss, z_loss)
        # Its gradient is 2 * z_loss * log_z * softmax, so it only scales the softmax.
        softmax_factor = 1 + 2 * options.z_loss * log_z
        divisor = row_sum / jnp.where(softmax_factor == 0, SMALLEST_FACTOR, softmax_factor)
    at_target = (exp(target_logit) - divisor).astype(hidden.dtype)
    # A row that this device does not count gets a column past the end, which mode="drop" skips.
    rows, columns = jnp.arange(len(targets))[:, None], jnp.where(counted, targets, vocabulary)
    d_logits = exps.at[rows, columns].set(at_target, mode="drop", unique_indices=True)
    return _ChunkLoss(sums, d_logits, row_factor=scored / divisor)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_over_chunks(options: _Options, output: Array, chunks: _Chunk) -> LossSums:
    """The arrays of `chunks` have a leading dimension of chunks."""
    return jax.tree.map(jnp.sum, lax.map(lambda chunk: _chunk_loss(options, output, chunk).sums, chunks))


def _forward(options: _Options, output: Array, chunks: _Chunk) -> tuple[LossSums, tuple[Array, Array]]:
    def add_chunk(d_output: Array, chunk: _Chunk) -> tuple[Array, tuple[LossSums, Array]]:
        sums, d_logits, row_factor = _chunk_loss(options, output, chunk)
        d_hidden = (contract("tv,dv->td", d_logits, output) * row_factor).astype(output.dtype)
        scaled_hidden = (chunk.hidden * row_factor).astype(output.dtype)
        return d_output + sum_outer_products(scaled_hidden, d_logits, options.platform), (sums, d_hidden)

    d_output, by_chunk = lax.scan(add_chunk, jnp.zeros(output.shape), chunks)
    sums, d_hidden = by_chunk
    return jax.tree.map(jnp.sum, sums), (d_output, d_hidden)


def _backward(options: _Options, gradients: tuple[Array, Array], d_sums: LossSums) -> tuple[Array, _Chunk]:
    (d_output, d_hidden), d_loss = gradients, d_sums.total
    dtype = d_hidden.dtype
    return (d_output * d_loss).astype(dtype), _Chunk((d_hidden * d_loss).astype(dtype), None, None)  # type: ignore[arg-type]


_sum_over_chunks.defvjp(_forward, _backward)
