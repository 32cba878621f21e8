"""Ways round XLA:CPU's slow conversions, fusions and reductions. None of them reaches an accelerator's program."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def cast(x: Array, dtype: DTypeLike, platform: str) -> Array:
    """x.astype(dtype)."""
    return _round(x) if platform == "cpu" and x.dtype == jnp.float32 and dtype == jnp.bfloat16 else x.astype(dtype)


@partial(jax.jit, static_argnums=(1, 2))
def exp_as(x: Array, dtype: DTypeLike, platform: str) -> Array:
    """exp(x).astype(dtype), for x up to about 0. A cubic is within a fortieth of bfloat16's own rounding."""
    if platform != "cpu" or dtype != jnp.bfloat16:
        return jnp.exp(x).astype(dtype)
    power = jnp.maximum(x * math.log2(math.e), -127)  # the exponent field is then 0, so the result is too
    whole = jnp.floor(power)
    part = power - whole
    mantissa = 1 + part * (0.695146 + part * (0.227564 + part * 0.077119))
    bits = mantissa.view(jnp.int32) + (whole.astype(jnp.int32) << 23) + 0x8000
    return fusion_barrier((bits >> 16).astype(jnp.uint16).view(jnp.bfloat16))


@jax.jit
def fusion_barrier(x: Any) -> Any:
    """Computes x once. Fused into a transpose, its arithmetic would run one element at a time."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def sum_along(x: Array, axis: Any) -> Array:
    """Keeps the axis. Fused with the sum, each broadcast that x comes from would be written out in full."""
    return jnp.expand_dims(fusion_barrier(fusion_barrier(x).sum(axis)), axis)


@jax.custom_vjp
@jax.jit
def _round(x: Array) -> Array:
    """To the nearest even, in integers, which vectorise three times better than the conversion."""
    bits = x.view(jnp.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return jnp.where(jnp.isnan(x), 0x7FC0, rounded).astype(jnp.uint16).view(jnp.bfloat16)


_round.defvjp(lambda x: (_round(x), None), lambda _, d_out: (d_out.astype(jnp.float32),))
