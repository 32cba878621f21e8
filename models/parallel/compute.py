"""Where and how a model runs. None of this changes its weights' names or values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from llmtrain.models.kernels import cpu
from llmtrain.models.kernels.interface import Kernels
from llmtrain.models.parallel.collectives import gather_weight, sum_result
from llmtrain.models.parallel.schedule import Schedule
from llmtrain.presets.layout import Layout, LogicalAxes, Spec
from llmtrain.presets.rules import MeshAxes, without

Tree = Any  # an array, or a tree of arrays


class Operand(NamedTuple):
    """An input of `Compute.on_shards`."""

    value: Tree
    spec: Spec
    prepare: Callable[[Tree], Tree] = lambda shard: shard  # runs on each device, before the function sees the shard


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


@dataclass(frozen=True)
class Compute:
    mesh: Mesh | AbstractMesh
    layout: Layout
    schedule: Schedule | None  # of the pipeline, if there is one
    platform: str
    kernels: Kernels
    dtype: str  # the compute precision
    remat: str
    scan_layers: bool

    def outside_the_pipeline(self) -> "Compute":
        return replace(self, layout=self.layout.outside_the_pipeline(), schedule=None)

    def sharding(self, spec: Spec) -> NamedSharding:
        return NamedSharding(self.mesh, partition_spec(spec))

    def constrain(self, x: Array, spec: Spec) -> Array:
        return jax.lax.with_sharding_constraint(x, self.sharding(spec))

    def shard(self, x: Array, logical: LogicalAxes) -> Array:
        return self.constrain(x, self.layout.spec(logical))

    def weight(self, value: Array, logical: LogicalAxes, wanted: Spec, dtype: str | None = None) -> Operand:
        """A weight for `on_shards`. Each device receives it sharded as `wanted`, however the rules store it."""
        wanted_anywhere = [axis for axes in wanted for axis in axes]
        spec_on_entry, gathered = [], []
        for stored_axes, wanted_axes in zip(self.layout.spec(logical), wanted, strict=True):
            # If a dimension is stored over the wanted axes and then spare ones, the spare ones are gathered by hand.
            # That is FSDP: stored ("tensor", "fsdp") and wanted ("tensor",) gathers "fsdp".
            # Any other change of layout is left to XLA's partitioner.
            spare_axes = without(stored_axes, wanted_anywhere)
            by_hand = stored_axes == wanted_axes + spare_axes
            spec_on_entry.append(stored_axes if by_hand else wanted_axes)
            gathered.append(spare_axes if by_hand else ())
        dtype = cpu.held_weight_dtype(dtype or self.dtype, self.platform)
        return Operand(value, tuple(spec_on_entry), lambda shard: gather_weight(shard, tuple(gathered), dtype))

    def on_shards(
        self,
        function: Callable[..., Tree],
        output: Spec | list[Spec],
        *inputs: tuple[Tree, Spec] | Operand,
        axes: MeshAxes = (),
    ) -> Tree:
        """Runs `function` on each device's shards of the `inputs`, as `jax.shard_map` does.

        A dimension without mesh axes arrives whole. A list of `output` specs is for as many results. With `axes`, only
        those mesh axes are split by hand, and XLA's partitioner still handles the others inside the function.
        """
        operands = [Operand(*each) for each in inputs]
        values = tuple(operand.value for operand in operands)

        def run(*shards: Tree) -> Tree:
            # This undoes `_float32_on_cpu`.
            shards = jax.tree.map(lambda shard, whole: shard.astype(whole.dtype), shards, values)
            return function(*(operand.prepare(shard) for operand, shard in zip(operands, shards, strict=True)))

        # By default, every axis that an enclosing `on_shards` has not split already.
        axes = axes or without(self.mesh.axis_names, self.mesh.manual_axes)
        if self.layout.get_mesh_axes_size(axes) == 1:
            return run(*values)
        in_specs = tuple(partition_spec(operand.spec) for operand in operands)
        out_specs = tuple(map(partition_spec, output)) if isinstance(output, list) else partition_spec(output)
        mapped = jax.shard_map(
            run, mesh=self.mesh, axis_names=set(axes), in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        # The backward pass all-reduces the inputs' gradients, which a CPU must do in float32.
        return mapped(*jax.tree.map(self._float32_on_cpu, values))

    def sum_over(self, result: Array, axes: MeshAxes) -> Array:
        """Inside `on_shards`, sums the devices' partial results."""
        return sum_result(self._float32_on_cpu(result), axes).astype(result.dtype) if axes else result

    def cast(self, x: Array) -> Array:
        return cpu.cast(x, jnp.dtype(self.dtype), self.platform)

    def _float32_on_cpu(self, x: Array) -> Array:
        return cpu.widen_for_all_reduce(x, self.platform)
