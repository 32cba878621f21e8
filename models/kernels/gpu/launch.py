"""What the GPU kernels share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from llmtrain.models.kernels.matmul import precision_for

Shaped = Array | jax.ShapeDtypeStruct
Ref = Any  # an array in the GPU's memory, as a Pallas kernel sees it
Span = Any  # a range of indices into one, from `pl.ds`, with a `start` and a `size`


class Launch(NamedTuple):
    warps: int
    stages: int  # how many loop iterations' loads are in flight

    def __call__(self, name: str, kernel: Callable[..., None], grid: tuple[int, ...], like: Sequence[Shaped]) -> Any:
        """The kernel as a function of whole arrays, with one result for each of `like`."""
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like]
        options = triton.CompilerParams(num_warps=self.warps, num_stages=self.stages)
        return pl.pallas_call(kernel, shapes, grid=grid, compiler_params=options, name=name)


def dot(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, precision=precision_for(left), preferred_element_type=jnp.float32)
