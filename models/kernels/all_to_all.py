"""Sends a block of rows to each device, and receives one from each. Only a block's first rows need to arrive."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.presets.rules import MeshAxes


def all_to_all(rows: Array, sent: Array | None, received: Array | None, axes: MeshAxes) -> Array:
    return lax.all_to_all(rows, axes, 0, 0, tiled=True)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def ragged_all_to_all(rows: Array, sent: Array, received: Array, axes: MeshAxes) -> Array:
    """`sent` and `received` count each block's rows. The others do not travel, and arrive as zeros."""
    block = len(rows) // len(sent)
    starts, landings = block * jnp.arange(len(sent)), jnp.full(len(sent), block * lax.axis_index(axes))
    return lax.ragged_all_to_all(rows, jnp.zeros_like(rows), starts, sent, landings, received, axis_name=axes)


ragged_all_to_all.defvjp(
    lambda rows, sent, received, axes: (ragged_all_to_all(rows, sent, received, axes), (received, sent)),
    lambda axes, counts, d_out: (ragged_all_to_all(d_out, *counts, axes), None, None),
)
