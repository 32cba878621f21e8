"""Muon on a mesh. Each layer's and each expert's matrix is orthogonalised whole, on one of the devices that hold it."""

import math
from functools import partial

import jax.numpy as jnp
import optax
from jax import Array, lax

from llmtrain.models.parallel.compute import Compute
from llmtrain.models.weights import Arrays, Weight, Weights
from llmtrain.presets.rules import MeshAxes

ADAM_RMS = 0.2  # updates are scaled to the usual size of AdamW's, so that its learning rate and decay carry over


def scale_by_muon(momentum: float, weights: Weights, compute: Compute) -> optax.GradientTransformation:
    def direction(weight: Weight, update: Array) -> Array:
        spec = compute.layout.spec(weight.logical)
        input_axes, output_axes = spec[weight.stacked_dimensions], spec[-1]
        on_device = partial(_orthogonalize_shard, input_axes=input_axes, output_axes=output_axes)

        def each_fused_matrix(shard: Array) -> Array:
            return jnp.stack([on_device(shard[..., index, :]) for index in range(weight.fused)], axis=-2)

        return compute.on_shards(each_fused_matrix if weight.fused > 1 else on_device, spec, (update, spec))

    def directions(updates: Arrays, _: optax.Params | None) -> Arrays:
        """Weights that belong to another optimizer arrive as placeholders, which pass through."""
        return updates | {
            name: direction(weights[name], update) for name, update in updates.items() if weights[name].is_hidden_matrix
        }

    return optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(directions))


def _orthogonalize_shard(shard: Array, input_axes: MeshAxes, output_axes: MeshAxes) -> Array:
    """`shard` is [..., inputs, outputs]. Devices that each hold a part of every matrix trade those for whole ones."""
    matrices = lax.collapse(shard, 0, shard.ndim - 2)
    count = len(matrices)
    splits = [(axes, dimension) for axes, dimension in ((input_axes, 1), (output_axes, 2)) if axes]
    holders = math.prod(lax.axis_size(axes) for axes, _ in splits)
    matrices = jnp.pad(matrices, [(0, -count % holders), (0, 0), (0, 0)])
    for axes, dimension in splits:
        matrices = lax.all_to_all(matrices, axes, split_axis=0, concat_axis=dimension, tiled=True)
    matrices = _orthogonalize(matrices)
    for axes, dimension in reversed(splits):
        matrices = lax.all_to_all(matrices, axes, split_axis=dimension, concat_axis=0, tiled=True)
    return matrices[:count].reshape(shard.shape)


def _orthogonalize(matrices: Array) -> Array:
    """`matrices` is [count, inputs, outputs]. Without momentum, optax's Muon is just its Newton-Schulz iteration."""
    by_matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, weight_dimension_numbers=by_matrix)
    orthogonal, _ = muon.update(matrices, muon.init(matrices))
    return orthogonal * ADAM_RMS * math.sqrt(max(matrices.shape[1:]))
