"""Where each array of the training state lies on the mesh, and how a pipeline rearranges its blocks.

A checkpoint holds a stack's blocks in order. A pipeline holds them by slot, stage after stage. An empty slot has
zeros for weights. Such a block passes its input on and gets no gradient, so it stays zero. A new kind of weight that
would get a gradient there, such as a bias on a layer's output, must be masked in the pipeline.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import KeyPath

from llmtrain.models.kernels.grouped_experts import take_or_zero
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.schedule import EMPTY
from llmtrain.models.pattern import LayerKind
from llmtrain.models.weights import Weight, Weights
from llmtrain.presets.layout import Spec

Tree = TypeVar("Tree")


class _Specs(NamedTuple):
    """A pipelined weight's two layouts.

    The blocks need not divide among the stages. So in the stored layout, the stages split another dimension instead.
    """

    by_slot: Spec
    stored: Spec
    split_dimension: int | None  # None if no dimension divides, and every stage then has all blocks


class Placement:
    """Its methods take any tree whose leaves are keyed by a weight's name, so the moments follow their weights."""

    def __init__(self, weights: Weights, compute: Compute) -> None:
        self.weights, self.compute = weights, compute
        self.block_in_slot = np.array(compute.schedule.block_in_slot() if compute.schedule else [], np.int32)
        empty_slots = (self.block_in_slot == EMPTY).sum()
        self.slot_of_block = np.argsort(self.block_in_slot)[empty_slots:]  # the empty ones sort first
        self.rearranges = bool((self.block_in_slot != np.arange(len(self.block_in_slot))).any())

    def with_shardings(self, shapes: Tree, stored: bool) -> Tree:
        def place(path: KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            weight = self._weight_at(path)
            if weight is None:  # a counter
                spec: Spec = ()
            elif stored and self._is_rearranged(weight):
                spec = self._specs(weight).stored
            else:
                spec = self.compute.layout.spec(weight.logical)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.compute.sharding(spec))

        return jax.tree.map_with_path(place, shapes)

    # Both directions use collectives by hand. XLA's partitioner would put a whole copy of the stack on every device.

    def to_slots(self, tree: Tree) -> Tree:
        stage_axes = self.compute.layout.stage_axes

        def on_device(specs: _Specs, blocks: Array) -> Array:
            if specs.split_dimension:
                slots = take_or_zero(blocks, self.block_in_slot)
                return lax.all_to_all(slots, stage_axes, split_axis=0, concat_axis=specs.split_dimension, tiled=True)
            by_stage = jnp.asarray(self.block_in_slot).reshape(lax.axis_size(stage_axes), -1)
            return take_or_zero(blocks, by_stage[lax.axis_index(stage_axes)])

        def convert(specs: _Specs, leaf: Array) -> Array:
            return self.compute.on_shards(partial(on_device, specs), specs.by_slot, (leaf, specs.stored))

        return self._map_pipelined(convert, tree)

    def to_stored(self, tree: Tree) -> Tree:
        stage_axes = self.compute.layout.stage_axes

        def on_device(specs: _Specs, slots: Array) -> Array:
            if specs.split_dimension:
                slots = lax.all_to_all(slots, stage_axes, split_axis=specs.split_dimension, concat_axis=0, tiled=True)
            else:
                slots = lax.all_gather(slots, stage_axes, tiled=True)
            return slots[self.slot_of_block]

        def convert(specs: _Specs, leaf: Array) -> Array:
            return self.compute.on_shards(partial(on_device, specs), specs.stored, (leaf, specs.by_slot))

        return self._map_pipelined(convert, tree)

    def without_empty_slots(self, statistics: Array, kind: LayerKind) -> Array:
        """From statistics with a leading dimension of slots, if `kind` is pipelined, to its layers in order."""
        is_pipelined = any(weight.layer == kind and self._is_rearranged(weight) for weight in self.weights.values())
        return statistics[self.slot_of_block] if is_pipelined else statistics

    def _map_pipelined(self, convert: Callable[[_Specs, Array], Array], tree: Tree) -> Tree:
        def visit(path: KeyPath, leaf: Array) -> Array:
            weight = self._weight_at(path)
            return convert(self._specs(weight), leaf) if weight and self._is_rearranged(weight) else leaf

        return jax.tree.map_with_path(visit, tree)

    def _weight_at(self, path: KeyPath) -> Weight | None:
        return self.weights.get(getattr(path[-1], "key", ""))

    def _is_rearranged(self, weight: Weight) -> bool:
        return self.rearranges and "layers" in weight.logical

    def _specs(self, weight: Weight) -> _Specs:
        layout = self.compute.layout
        spec = layout.inside_a_stage().spec(weight.logical)
        by_slot = (layout.stage_axes, *spec[1:])
        for dimension in range(1, len(spec)):
            axes = spec[dimension] + layout.stage_axes
            if weight.shape[dimension] % layout.get_mesh_axes_size(axes) == 0:
                return _Specs(by_slot, (*spec[:dimension], axes, *spec[dimension + 1 :]), dimension)
        return _Specs(by_slot, spec, None)
