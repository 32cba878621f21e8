"""JAX's splash attention and megablox grouped product, behind our kernels' interfaces."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from llmtrain.models.kernels.matmul import pad_to

LANES = 128


def attention(q: Array, k: Array, v: Array, document_ids: Array, scale: float) -> Array:
    """Causal within each document. The shapes are an `AttentionKernel`'s, and `document_ids` is [batch, length]."""
    length, heads = q.shape[1:3]
    documents = pad_to(document_ids, (1, LANES), "edge")
    padded = documents.shape[1]
    side = math.gcd(padded, 512)
    blocks = splash.BlockSizes(side, side, side, side, side, side, side, side)
    mask = splash.MultiHeadMask([splash.CausalMask((padded, padded))] * heads)
    # "product" is the name under which remat keeps a result.
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=blocks, residual_checkpoint_name="product")
    scaled = (q.astype(jnp.float32) * scale).astype(q.dtype)
    by_head = (pad_to(x, (1, LANES, 1, 1)).swapaxes(1, 2) for x in (scaled, k, v))
    return jax.vmap(kernel)(*by_head, splash.SegmentIds(documents, documents)).swapaxes(1, 2)[:, :length]


def grouped_matmul(rows: Array, weights: Array, group_sizes: Array) -> Array:
    """A `GroupedMatmul`."""

    def in_groups(x: Array) -> Array:
        """megablox leaves the rows after the last group unwritten, in both passes."""
        return jnp.where(jnp.arange(len(x))[:, None] < group_sizes.sum(), x, 0)

    padded, weights_padded = pad_to(rows, (LANES, LANES)), pad_to(weights.astype(rows.dtype), (1, LANES, LANES))
    side = min(1024, *weights_padded.shape[1:])
    tiling = math.gcd(len(padded), 512), side, side
    out = megablox.gmm(in_groups(padded), weights_padded, group_sizes, rows.dtype, tiling)
    return in_groups(out)[: len(rows), : weights.shape[2]]
