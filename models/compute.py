"""Where and how a model runs. None of this changes its weights' names, shapes or values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from llmtrain.presets.layout import Layout, LogicalAxes


class Tiles(NamedTuple):
    """How many tokens each kernel handles at a time."""

    attention: int
    loss: int
    experts: int


CPU_TILES = Tiles(attention=256, loss=1024, experts=192)  # near the cache's size
ACCELERATOR_TILES = Tiles(attention=1024, loss=4096, experts=1024)  # large enough to hide a kernel launch


@dataclass(frozen=True)
class Compute:
    mesh: Mesh
    layout: Layout
    platform: str
    dtype: str
    remat: str
    scan_layers: bool

    @property
    def tiles(self) -> Tiles:
        return CPU_TILES if self.platform == "cpu" else ACCELERATOR_TILES

    def spec(self, logical: LogicalAxes) -> PartitionSpec:
        return PartitionSpec(*(axes or None for axes in self.layout.spec(logical)))

    def sharding(self, logical: LogicalAxes) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(logical))

    def constrain(self, x: Array, logical: LogicalAxes) -> Array:
        return jax.lax.with_sharding_constraint(x, self.sharding(logical))

    def on_shards(self, kernel: Callable[..., Array], output: LogicalAxes, *inputs: tuple[Array, LogicalAxes]) -> Array:
        """Runs a kernel on each device's shards. A dimension named None arrives whole."""
        if self.mesh.size == 1:
            return kernel(*(x for x, _ in inputs))
        for x, logical in inputs:
            self.layout.shard_shape("An activation", x.shape, logical)
        in_specs: Any = tuple(self.spec(logical) for _, logical in inputs)
        mapped = jax.shard_map(kernel, mesh=self.mesh, in_specs=in_specs, out_specs=self.spec(output), check_vma=False)
        return mapped(*(x for x, _ in inputs))

    def to_send(self, weight: Array) -> Array:
        """A weight that a kernel gathers: narrowed first where it crosses a link, left for the kernel on a CPU."""
        return weight if self.platform == "cpu" else self.cast(weight)

    def cast(self, x: Array) -> Array:
        return x.astype(jnp.dtype(self.dtype))
