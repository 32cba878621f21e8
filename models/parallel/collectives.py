"""Collectives for use inside `Compute.on_shards`, with the gradients that training wants."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.presets.layout import Spec
from llmtrain.presets.rules import MeshAxes


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def gather_weight(shard: Array, spec: Spec, dtype: str) -> Array:
    """FSDP's all-gather, over the axes in `spec`. The weight travels in `dtype`, and its gradient in float32."""
    # Both collectives work on a new leading dimension. On any other, XLA transposes a float32 copy of the whole stack.
    weight = shard.astype(dtype)
    for dimension, axes in enumerate(spec):
        if axes:
            shards = jnp.moveaxis(lax.all_gather(weight, axes), 0, dimension)
            weight = lax.collapse(shards, dimension, dimension + 2)
    return weight


def _scatter_gradient(spec: Spec, dtype: str, _: None, gradient: Array) -> tuple[Array]:
    for dimension, axes in enumerate(spec):
        if axes:
            before, after = gradient.shape[:dimension], gradient.shape[dimension + 1 :]
            shards = gradient.reshape(*before, lax.axis_size(axes), -1, *after)
            gradient = lax.psum_scatter(jnp.moveaxis(shards, dimension, 0).astype(jnp.float32), axes)
    return (gradient.astype(jnp.float32),)


gather_weight.defvjp(lambda shard, spec, dtype: (gather_weight(shard, spec, dtype), None), _scatter_gradient)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def sum_result(partial_result: Array, axes: MeshAxes) -> Array:
    """An all-reduce whose backward pass needs no collective. Its result must leave `on_shards` as it is."""
    return lax.psum(partial_result, axes)


def _whole_gradient(axes: MeshAxes, _: None, gradient: Array) -> tuple[Array]:
    """shard_map divides a replicated result's gradient by the number of replicas, so multiplying restores it."""
    return (gradient * lax.axis_size(axes),)


sum_result.defvjp(lambda x, axes: (sum_result(x, axes), None), _whole_gradient)
