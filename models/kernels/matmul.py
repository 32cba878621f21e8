"""Matrix products in the compute precision, with float32 accumulation."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def contract(equation: str, left: Array, right: Array) -> Array:
    """An einsum with a float32 result. Float32 operands keep their bits, which GPUs and TPUs would round away."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(equation, left, right, precision=precision, preferred_element_type=jnp.float32)


def sum_outer_products(left: Array, right: Array, platform: str) -> Array:
    """[..., m] and [..., n] to [m, n]: the gradient of a weight."""
    if platform != "cpu":
        return contract("...m,...n->mn", left, right)
    # XLA:CPU is up to 4 times slower on a transposed left operand; the barrier keeps it from folding ours back in.
    return contract("m...,...n->mn", lax.optimization_barrier(jnp.moveaxis(left, -1, 0)), right)


def matmul(x: Array, weight: Array, platform: str) -> Array:
    """[..., m] times a float32 [m, n] weight, in the precision of x."""
    if platform == "cpu":
        return _cpu_matmul(x, weight)
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.matmul(x, weight.astype(x.dtype), precision=precision)


@jax.custom_vjp
def _cpu_matmul(x: Array, weight: Array) -> Array:
    """XLA:CPU is fast only on bfloat16 operands with a float32 result, which autodiff would not keep to."""
    return contract("...m,mn->...n", x, weight.astype(x.dtype)).astype(x.dtype)


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return _cpu_matmul(x, weight), (x, weight)


def _backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    x, weight = saved
    d_x = contract("...n,mn->...m", d_out, weight.astype(x.dtype))
    return d_x.astype(x.dtype), sum_outer_products(x, d_out, "cpu").astype(weight.dtype)


_cpu_matmul.defvjp(_forward, _backward)
