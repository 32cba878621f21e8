"""A model's weights are first described, and only later given values.

Whatever treats weights differently, such as the optimizer, the planner or an export, asks their description.
"""

import math
import zlib
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from llmtrain.models.pattern import LayerKind
from llmtrain.presets.layout import LogicalAxes

Module = TypeVar("Module", bound=nnx.Module)
Arrays = dict[str, Array]  # by the weights' names


class Role(Enum):
    EMBEDDING = auto()
    OUTPUT = auto()  # the output layer, unless it is tied to the embedding
    NORM = auto()
    MATRIX = auto()  # one in a layer, which every token passes
    EXPERTS = auto()  # a matrix for each routed expert
    ROUTER = auto()
    ROUTER_BIAS = auto()  # it follows the experts' load, not the gradient


class Output(Enum):
    """What becomes of a matrix's product. The planner counts memory by this."""

    KEPT = auto()  # for the backward pass
    HIDDEN = auto()  # it is kept, and it is also the size of an MLP's hidden activation
    RESIDUAL = auto()  # it is kept in the layout of the residual stream, which it joins
    DROPPED = auto()  # only the next layer reads it


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    logical: LogicalAxes  # a logical axis for each dimension
    role: Role
    activation: LogicalAxes  # of the activation that it acts on. The first two axes are the batch and the length.
    layer: LayerKind | None = None  # if set, the first dimension counts these layers
    dtype: str = "float32"  # as stored
    trains: bool = True
    init_mean: float = 0.0
    init_std: float = 0.0
    fused: int = 1  # matrices side by side, as [..., inputs, fused, outputs] if more than one
    output: Output = Output.KEPT
    shares_input: bool = False  # with an earlier matrix, so that the input's gradient is summed over devices only once

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.dtype).itemsize

    @property
    def stacked_dimensions(self) -> int:
        """How many of the leading dimensions count layers and experts."""
        return int(self.layer is not None) + int(self.role is Role.EXPERTS)

    @property
    def is_matrix(self) -> bool:
        return self.role not in (Role.NORM, Role.ROUTER_BIAS)

    @property
    def is_hidden_matrix(self) -> bool:
        return self.role in (Role.MATRIX, Role.EXPERTS)

    @property
    def computes_in_float32(self) -> bool:
        """Whatever train.dtype is."""
        return self.role in (Role.NORM, Role.ROUTER, Role.ROUTER_BIAS)

    def of_one_layer(self) -> "Weight":
        if self.layer is None:
            return self
        return replace(self, shape=self.shape[1:], logical=self.logical[1:], layer=None)


Weights = dict[str, Weight]  # by dotted name, such as "dense_layers.mlp.up.weight"


@dataclass(frozen=True)
class ParamFactory:
    """Makes the variables of a module, which hold only their shapes. Each has its `Weight` as `description`."""

    init_std: float
    layer: LayerKind | None = None
    layers_axis: str | None = None  # the logical axis of the dimension of layers

    def normal(self, weight: Weight) -> nnx.Variable:
        """One that starts as random numbers."""
        return self.constant(replace(weight, init_std=self.init_std))

    def constant(self, weight: Weight) -> nnx.Variable:
        if self.layer:
            shape, logical = (len(self.layer.layers), *weight.shape), (self.layers_axis, *weight.logical)
            weight = replace(weight, shape=shape, logical=logical, layer=self.layer)
        return nnx.Param(jax.ShapeDtypeStruct(weight.shape, weight.dtype), description=weight)


def weights_of(model: nnx.Module) -> Weights:
    return {_name(path): variable.description for path, variable in nnx.to_flat_state(nnx.state(model))}


def trained(weights: Weights) -> Weights:
    return {name: weight for name, weight in weights.items() if weight.trains}


def initial_value(name: str, weight: Weight, key: Array) -> Array:
    """It depends on the name and the key alone, so neither the mesh nor the other weights change it."""
    if not weight.init_std:
        return jnp.full(weight.shape, weight.init_mean, weight.dtype)
    own_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
    return weight.init_std * jax.random.normal(own_key, weight.shape, weight.dtype)


def with_values(model: Module, values: Arrays) -> Module:
    """A copy of a described model that holds `values`."""
    graph, state = nnx.split(model)
    flat = [(path, variable.replace(values[_name(path)])) for path, variable in nnx.to_flat_state(state)]
    return nnx.merge(graph, nnx.from_flat_state(flat))


def _name(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))
