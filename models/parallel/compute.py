"""Where and how a model runs. None of this changes its weights' names or values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from llmtrain.models.kernels.choice import Kernels
from llmtrain.models.kernels.cpu import cast
from llmtrain.models.parallel.collectives import gather_weight, sum_result
from llmtrain.models.parallel.schedule import Schedule
from llmtrain.presets.layout import Layout, LogicalAxes, Spec
from llmtrain.presets.rules import MeshAxes, without


class Operand(NamedTuple):
    value: Any
    spec: Spec
    prepare: Callable[[Any], Any] = lambda shard: shard


def partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


@dataclass(frozen=True)
class Compute:
    mesh: Mesh | AbstractMesh
    layout: Layout
    schedule: Schedule | None
    platform: str
    kernels: Kernels
    dtype: str
    remat: str
    scan_layers: bool

    def sharding(self, spec: Spec) -> NamedSharding:
        return NamedSharding(self.mesh, partition_spec(spec))

    def constrain(self, x: Array, spec: Spec) -> Array:
        return jax.lax.with_sharding_constraint(x, self.sharding(spec))

    def shard(self, x: Array, logical: LogicalAxes) -> Array:
        return self.constrain(x, self.layout.spec(logical))

    def weight(self, value: Array, logical: LogicalAxes, wanted: Spec, dtype: str | None = None) -> Operand:
        """A weight for `on_shards`, which the kernel receives as `wanted` however the rules store it."""
        stored = self.layout.spec(logical[-value.ndim :])  # a scan has taken any dimension of layers
        # The kernel can gather a dimension's last axes, if no other wants them. Other moves are the partitioner's.
        spec = tuple(
            have if have == want + without(have, sum(wanted, ())) else want
            for have, want in zip(stored, wanted, strict=True)
        )
        gathered = tuple(without(have, want) for have, want in zip(spec, wanted, strict=True))
        # A CPU has no link to spare, and its kernels narrow each part as they use it.
        dtype = "float32" if self.platform == "cpu" else dtype or self.dtype
        return Operand(value, spec, lambda shard: gather_weight(shard, gathered, dtype))

    def on_shards(
        self, kernel: Callable[..., Any], output: Spec | list[Spec], *inputs: tuple[Any, ...], axes: MeshAxes = ()
    ) -> Any:
        """Runs a kernel on each device's shards of some (array, spec) pairs. A dimension without axes arrives whole.

        A list of `output` specs is for as many results. With `axes`, only those are split by hand, and the partitioner
        still sees to the others inside the kernel.
        """
        arrays, specs, preparations = zip(*(Operand(*each) for each in inputs), strict=True)

        def run(*shards: Any) -> Any:
            shards = jax.tree.map(lambda shard, whole: shard.astype(whole.dtype), shards, arrays)
            return kernel(*(prepare(shard) for prepare, shard in zip(preparations, shards, strict=True)))

        axes = axes or without(self.mesh.axis_names, self.mesh.manual_axes)
        if self.layout.get_mesh_axes_size(axes) == 1:
            return run(*arrays)
        in_specs = tuple(map(partition_spec, specs))
        out_specs = tuple(map(partition_spec, output)) if isinstance(output, list) else partition_spec(output)
        mapped = jax.shard_map(
            run, mesh=self.mesh, axis_names=set(axes), in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        return mapped(*jax.tree.map(self._summable, arrays))  # the backward pass sums the inputs' gradients

    def sum_over(self, result: Array, axes: MeshAxes) -> Array:
        return sum_result(self._summable(result), axes).astype(result.dtype) if axes else result

    def _summable(self, x: Array) -> Array:
        """XLA:CPU aborts on a bfloat16 all-reduce inside a pipeline stage, and would widen it anyway."""
        return x.astype(jnp.float32) if self.platform == "cpu" and x.dtype == jnp.bfloat16 else x

    def cast(self, x: Array) -> Array:
        return cast(x, jnp.dtype(self.dtype), self.platform)
