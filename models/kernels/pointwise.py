"""The element-wise steps of a layer. Each works in float32, with a backward pass that reads its inputs once."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.cpu import fusion_barrier, sum_along


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate.astype(jnp.float32)) * up


@jax.custom_vjp
def rotate(x: Array, cos: Array, sin: Array) -> Array:
    """Rotates the pairs (i, i + half) of the last dimension of `x`. `cos` and `sin` are [..., half]."""
    first, second = jnp.split(fusion_barrier(x).astype(jnp.float32), 2, axis=-1)
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([half.astype(x.dtype) for half in halves], axis=-1)


def _rotate_backward(angles: tuple[Array, Array], d_out: Array) -> tuple[Array, None, None]:
    cos, sin = angles
    return rotate(d_out, cos, -sin), None, None


rotate.defvjp(lambda x, cos, sin: (rotate(x, cos, sin), (cos, sin)), _rotate_backward)


def _mean(x: Array) -> Array:
    return sum_along(x, -1) / x.shape[-1]


def _inverse_rms(x: Array, eps: float) -> Array:
    return lax.rsqrt(_mean(jnp.square(x.astype(jnp.float32))) + eps)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x: Array, scale: Array, eps: float) -> Array:
    """`x` is [..., size], and `scale` is [size]."""
    return (x * _inverse_rms(x, eps) * scale).astype(x.dtype)


def _rms_norm_backward(eps: float, saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    (x, scale), d_out = saved, fusion_barrier(d_out)
    inverse_rms = _inverse_rms(x, eps)
    # A change along x itself cancels out, so that part of the gradient is taken away.
    along_x = _mean(x.astype(jnp.float32) * d_out * scale) * inverse_rms**2
    d_scale = sum_along(x * inverse_rms * d_out, tuple(range(x.ndim - 1))).ravel()
    d_x = (d_out * scale.astype(jnp.float32) - x * along_x) * inverse_rms
    return d_x.astype(x.dtype), d_scale.astype(scale.dtype)


rms_norm.defvjp(lambda x, scale, eps: (rms_norm(x, scale, eps), (x, scale)), _rms_norm_backward)
