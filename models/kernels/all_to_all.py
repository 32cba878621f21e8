"""The two versions of the `AllToAll` kernel, which carries tokens to their experts' devices and back."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.presets.rules import MeshAxes


def all_to_all(rows: Array, axes: MeshAxes) -> Array:
    return lax.all_to_all(rows, axes, split_axis=0, concat_axis=0, tiled=True)


def padded_all_to_all(rows: Array, sent: Array, received: Array, axes: MeshAxes) -> Array:
    """Sends whole blocks, padding included."""
    return all_to_all(rows, axes)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def ragged_all_to_all(rows: Array, sent: Array, received: Array, axes: MeshAxes) -> Array:
    """Sends only the filled rows of each block. The others arrive as zeros."""
    devices = len(sent)
    block = len(rows) // devices
    input_offsets, output_offsets = block * jnp.arange(devices), jnp.full(devices, block * lax.axis_index(axes))
    out = jnp.zeros_like(rows)
    return lax.ragged_all_to_all(rows, out, input_offsets, sent, output_offsets, received, axis_name=axes)


def _forward(rows: Array, sent: Array, received: Array, axes: MeshAxes) -> tuple[Array, tuple[Array, Array]]:
    return ragged_all_to_all(rows, sent, received, axes), (sent, received)


def _backward(axes: MeshAxes, counts: tuple[Array, Array], d_out: Array) -> tuple[Array, None, None]:
    sent, received = counts
    return ragged_all_to_all(d_out, received, sent, axes), None, None  # the gradients travel the other way


ragged_all_to_all.defvjp(_forward, _backward)
