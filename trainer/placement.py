"""Where each array of the training state lies on the mesh, and how a pipeline rearranges its layers.

Checkpoints hold a stack's layers in order. A pipeline holds them by slot, stage after stage. An empty slot has
zeros for weights, which make a layer that passes its input on, gets no gradient, and so stays zero.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from llmtrain.models.kernels.grouped_experts import take_or_zero
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.schedule import EMPTY
from llmtrain.presets.layout import Spec
from llmtrain.presets.rules import MeshAxes


class Placement:
    """Its methods take any tree whose leaves are keyed by weight name, so optimizer moments follow their weights."""

    def __init__(self, variables: dict[str, Any], compute: Compute) -> None:
        self.variables, self.compute = variables, compute
        self.layer_in_slot = np.array(compute.schedule.layer_in_slot() if compute.schedule else [], np.int32)
        self.slot_of_layer = np.argsort(self.layer_in_slot)[(self.layer_in_slot == EMPTY).sum() :]
        self.rearranges = (self.layer_in_slot != np.arange(len(self.layer_in_slot))).any()

    def describe(self, tree: Any, stored: bool) -> Any:
        def place(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
            variable = self._variable(path)
            spec = () if variable is None else self.compute.layout.spec(variable.logical)
            if stored and self._is_rearranged(variable):
                _, spec, _ = self._specs(variable)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.compute.sharding(spec))

        return jax.tree.map_with_path(place, tree)

    def to_slots(self, tree: Any) -> Any:
        def arrange(layers: Array, stage: MeshAxes, split: int | None) -> Array:
            if split:
                return lax.all_to_all(take_or_zero(layers, self.layer_in_slot), stage, 0, split, tiled=True)
            by_stage = jnp.asarray(self.layer_in_slot).reshape(lax.axis_size(stage), -1)
            return take_or_zero(layers, by_stage[lax.axis_index(stage)])

        return self._rearrange(arrange, tree, from_stored=True)

    def to_layers(self, tree: Any) -> Any:
        def arrange(slots: Array, stage: MeshAxes, split: int | None) -> Array:
            if split:
                return lax.all_to_all(slots, stage, split, 0, tiled=True)[self.slot_of_layer]
            return lax.all_gather(slots, stage, tiled=True)[self.slot_of_layer]

        return self._rearrange(arrange, tree, from_stored=False)

    def _rearrange(self, arrange: Callable[..., Array], tree: Any, from_stored: bool) -> Any:
        """By hand, because the partitioner would pass through a whole copy of the stack on every device."""

        def convert(path: Any, leaf: Array) -> Array:
            if not self._is_rearranged(variable := self._variable(path)):
                return leaf
            by_slot, stored, split = self._specs(variable)
            source, target = (stored, by_slot) if from_stored else (by_slot, stored)
            return self.compute.on_shards(partial(arrange, stage=by_slot[0], split=split), target, (leaf, source))

        return jax.tree.map_with_path(convert, tree)

    def _variable(self, path: Any) -> Any:
        return self.variables.get(getattr(path[-1], "key", ""))

    def _is_rearranged(self, variable: Any) -> bool:
        return self.rearranges and variable is not None and "layers" in variable.logical

    def _specs(self, variable: Any) -> tuple[Spec, Spec, int | None]:
        """Layers in order need not divide among the stages, so the stages then split the first dimension that does.

        Returns the spec by slot, the stored spec, and that dimension.
        """
        layout = self.compute.layout
        spec = layout.inside_a_stage().spec(variable.logical)
        by_slot = (layout.stage_axes, *spec[1:])
        for split in range(1, len(spec)):
            if variable.shape[split] % layout.get_mesh_axes_size(wider := spec[split] + layout.stage_axes) == 0:
                return by_slot, (*spec[:split], wider, *spec[split + 1 :]), split
        return by_slot, spec, None
