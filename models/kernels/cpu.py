"""The ways round XLA:CPU's slow or faulty parts. On another platform, each function does the plain thing."""

import math
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

Tree = TypeVar("Tree")

MANTISSA_BITS = 23  # of a float32, whose upper 16 bits are the bfloat16
HALF_A_STEP = 0x8000  # between two bfloat16 values, in the bits of a float32
BFLOAT16_NAN = 0x7FC0


def cast(x: Array, dtype: DTypeLike, platform: str) -> Array:
    """x.astype(dtype)."""
    if platform == "cpu" and x.dtype == jnp.float32 and dtype == jnp.bfloat16:
        return _round_to_bfloat16(x)
    return x.astype(dtype)


@partial(jax.jit, static_argnums=(1, 2))
def exp_as(x: Array, dtype: DTypeLike, platform: str) -> Array:
    """exp(x).astype(dtype), for x up to about 0.

    On CPU, a bfloat16 result comes from a cubic, whose error is a fortieth of bfloat16's own rounding.
    """
    if platform != "cpu" or dtype != jnp.bfloat16:
        return jnp.exp(x).astype(dtype)
    power = jnp.maximum(x * math.log2(math.e), -127)  # at -127 the exponent field is 0, so the result is too
    whole = jnp.floor(power)
    fraction = power - whole
    mantissa = 1 + fraction * (0.695146 + fraction * (0.227564 + fraction * 0.077119))  # 2 ** fraction
    bits = mantissa.view(jnp.int32) + (whole.astype(jnp.int32) << MANTISSA_BITS) + HALF_A_STEP
    return fusion_barrier((bits >> 16).astype(jnp.uint16).view(jnp.bfloat16))


@jax.jit
def fusion_barrier(x: Tree) -> Tree:
    """On CPU, makes XLA compute x once and store it. Fused into a transpose, it would run one element at a time."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def sum_along(x: Array, axis: int | tuple[int, ...]) -> Array:
    """x.sum(axis, keepdims=True). Without the barriers, a CPU writes out in full each broadcast that x comes from."""
    return jnp.expand_dims(fusion_barrier(fusion_barrier(x).sum(axis)), axis)


def max_along(x: Array, axis: int, platform: str) -> Array:
    """x.max(axis, keepdims=True). A CPU writes out what it reduces, so there x is first folded to a quarter."""
    if platform == "cpu":
        folded, *others = jnp.split(x, math.gcd(x.shape[axis], 4), axis=axis)
        for other in others:
            folded = jnp.maximum(folded, other)
        x = fusion_barrier(folded)
    return x.max(axis, keepdims=True)


def widen_for_all_reduce(x: Array, platform: str) -> Array:
    """XLA:CPU aborts on a bfloat16 all-reduce inside a pipeline stage, and elsewhere widens it anyway."""
    return x.astype(jnp.float32) if platform == "cpu" and x.dtype == jnp.bfloat16 else x


def held_weight_dtype(compute_dtype: str, platform: str) -> str:
    """The precision in which a weight is gathered, and in which generation holds it.

    On CPU it is float32. Casting before a gather saves no bandwidth there, and for a product with one token XLA would
    widen a bfloat16 weight again each time.
    """
    return "float32" if platform == "cpu" else compute_dtype


@jax.custom_vjp
@jax.jit
def _round_to_bfloat16(x: Array) -> Array:
    """Rounds to the nearest even in integers, which vectorise three times better than XLA's conversion."""
    bits = x.view(jnp.uint32)
    rounded = (bits + (HALF_A_STEP - 1) + ((bits >> 16) & 1)) >> 16
    return jnp.where(jnp.isnan(x), BFLOAT16_NAN, rounded).astype(jnp.uint16).view(jnp.bfloat16)


_round_to_bfloat16.defvjp(lambda x: (_round_to_bfloat16(x), None), lambda _, d_out: (d_out.astype(jnp.float32),))
