"""Context parallelism: each device holds two chunks of a sequence, one early and one late.

Under a causal mask a late token costs more than an early one, so this order gives every device the same work.
The whole model runs in this zigzag order, and only attention puts the keys back in their true one.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.sharding import HEADS, context_axes
from llmtrain.presets.rules import MeshAxes


def zigzag_order(length: int, shards: int) -> np.ndarray:
    """The order of tokens in which an even split gives shard i the chunks i and 2 * shards - 1 - i."""
    if shards == 1:
        return np.arange(length)
    early, late = np.arange(length).reshape(2, shards, -1)
    return np.stack([early, late[::-1]], axis=1).ravel()


def in_zigzag_order(x: Array, compute: Compute) -> Array:
    """Reorders the tokens of [batch, length]. Without context parallelism, they stay as they are."""
    axes = context_axes(compute.layout)
    if not axes:
        return x
    order = jnp.asarray(zigzag_order(x.shape[1], compute.layout.get_mesh_axes_size(axes)))
    batch_axes, *_ = compute.layout.outside_the_pipeline().spec(HEADS)
    return compute.on_shards(lambda rows, own: rows[:, own], (batch_axes, axes), (x, (batch_axes,)), (order, (axes,)))


def gather_in_order(x: Array, axes: MeshAxes) -> Array:
    """From a device's chunks of [batch, length, ...] to the whole sequence in its true order."""
    if not axes:
        return x
    chunks = lax.all_gather(x, axes, axis=1)  # [batch, shards, an early and a late chunk, ...]
    early, late = jnp.split(chunks, 2, axis=2)
    # The first shard holds the last of the late chunks.
    return jnp.concatenate([early, jnp.flip(late, 1)], axis=1).reshape(len(x), -1, *x.shape[2:])
