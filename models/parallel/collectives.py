"""Collectives for use inside `Compute.on_shards`, with the gradients that training wants."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.presets.layout import Spec
from llmtrain.presets.rules import MeshAxes


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def gather_weight(shard: Array, spec: Spec, dtype: str) -> Array:
    """FSDP's pair: the weight travels in `dtype`, and its gradient is summed and scattered back in float32."""
    # Both work on a new leading dimension. For any other, XLA transposes a float32 copy of the whole stack of layers.
    weight = shard.astype(dtype)
    for dimension, axes in enumerate(spec):
        if axes:
            weight = lax.collapse(jnp.moveaxis(lax.all_gather(weight, axes), 0, dimension), dimension, dimension + 2)
    return weight


def _scatter_gradient(spec: Spec, dtype: str, _: None, gradient: Array) -> tuple[Array]:
    for dimension, axes in enumerate(spec):
        if axes:
            shards = gradient.reshape(
                *gradient.shape[:dimension], lax.axis_size(axes), -1, *gradient.shape[dimension + 1 :]
            )
            gradient = lax.psum_scatter(jnp.moveaxis(shards, dimension, 0).astype(jnp.float32), axes)
    return (gradient.astype(jnp.float32),)


gather_weight.defvjp(lambda shard, spec, dtype: (gather_weight(shard, spec, dtype), None), _scatter_gradient)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def sum_result(partial_result: Array, axes: MeshAxes) -> Array:
    """Sums a kernel's result. Each device is handed an equal part of its gradient, so none need be sent back."""
    return lax.psum(partial_result, axes)


sum_result.defvjp(lambda x, axes: (sum_result(x, axes), None), lambda axes, _, part: (part * lax.psum(1, axes),))
