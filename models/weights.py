"""Weights are first described, with their logical axes, and only later given values."""

import zlib
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from llmtrain.presets.layout import LogicalAxes


class RouterBias(nnx.Variable):
    """State that follows the experts' load, not the gradient."""


@dataclass(frozen=True)
class ParamFactory:
    """Describes the weights of a module, or of a stack of `layers` such modules."""

    std: float
    layers: int | None = None
    layers_axis: str | None = None

    def normal(self, shape: tuple[int, ...], logical: LogicalAxes) -> nnx.Param:
        return self._describe(nnx.Param, shape, logical, mean=0.0, std=self.std)

    def ones(self, size: int) -> nnx.Param:
        return self._describe(nnx.Param, (size,), ("norm",), mean=1.0, std=0.0)

    def router_bias(self, experts: int) -> RouterBias:
        return self._describe(RouterBias, (experts,), (None,), mean=0.0, std=0.0)

    def _describe(self, kind: type, shape: tuple[int, ...], logical: LogicalAxes, mean: float, std: float) -> Any:
        if self.layers is not None:
            shape, logical = (self.layers, *shape), (self.layers_axis, *logical)
        return kind(jax.ShapeDtypeStruct(shape, jnp.float32), logical=tuple(logical), init_mean=mean, init_std=std)


def named_variables(model: nnx.Module, kind: type = nnx.Variable) -> dict[str, Any]:
    """The model's variables by dotted name, such as "dense_layers.mlp.up.weight"."""
    return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(nnx.state(model, kind))}


def initial_value(name: str, variable: Any, key: Array) -> Array:
    """Depends on the name and the key alone, so neither the mesh nor the other weights change it."""
    shape = variable.get_value().shape
    if not variable.init_std:
        return jnp.full(shape, variable.init_mean, jnp.float32)
    return variable.init_std * jax.random.normal(jax.random.fold_in(key, zlib.crc32(name.encode())), shape)


def with_values(model: nnx.Module, values: dict[str, Array]) -> Any:
    """A copy of a described model that holds `values`."""
    graph, state = nnx.split(model)
    flat = [(path, old.replace(values[".".join(map(str, path))])) for path, old in nnx.to_flat_state(state)]
    return nnx.merge(graph, nnx.from_flat_state(flat))
