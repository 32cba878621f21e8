"""Muon on a mesh: optax orthogonalises each layer's and each expert's matrix, whole, on one of its devices."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from llmtrain.models.parallel.compute import Compute
from llmtrain.presets.layout import Spec

ADAM_RMS = 0.2  # updates are scaled to the usual size of AdamW's, so that its learning rate and decay carry over


def is_hidden_matrix(name: str, param: Any) -> bool:
    """Norms, routers, the embedding and the output layer stay with AdamW."""
    return len(param.shape) > 2 and ".router." not in name


def scale_by_muon(momentum: float, params: dict[str, Any], compute: Compute) -> optax.GradientTransformation:
    def direction(path: Any, update: Array) -> Array:
        spec = compute.layout.spec(params[path[-1].key].logical)
        return compute.on_shards(partial(_orthogonalize_shard, spec), spec, (update, spec))

    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda updates, _: jax.tree.map_with_path(direction, updates)),
    )


def _orthogonalize_shard(spec: Spec, shard: Array) -> Array:
    """Devices that each hold a part of every matrix trade them for whole matrices, and back."""
    if shard.ndim == 5:  # the experts' gate and up matrices, as [layers, experts, inputs, 2, outputs]
        return jnp.stack([_orthogonalize_shard((spec[2], spec[4]), shard[..., half, :]) for half in (0, 1)], axis=3)
    matrices = lax.collapse(shard, 0, shard.ndim - 2)
    count, splits = len(matrices), [(axes, dimension) for dimension, axes in enumerate(spec[-2:], 1) if axes]
    holders = math.prod(lax.axis_size(axes) for axes, _ in splits)
    matrices = jnp.pad(matrices, [(0, -count % holders), (0, 0), (0, 0)])
    for axes, dimension in splits:
        matrices = lax.all_to_all(matrices, axes, 0, dimension, tiled=True)
    matrices = _orthogonalize(matrices)
    for axes, dimension in reversed(splits):
        matrices = lax.all_to_all(matrices, axes, dimension, 0, tiled=True)
    return matrices[:count].reshape(shard.shape)


def _orthogonalize(matrices: Array) -> Array:
    # Without momentum, which stays sharded like the weights, optax's Muon is its Newton-Schulz iteration alone.
    by_matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=by_matrix)
    return muon.update(matrices, muon.init(matrices))[0] * ADAM_RMS * math.sqrt(max(matrices.shape[1:]))
