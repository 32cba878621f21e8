"""Matrix products in the compute precision, with float32 accumulation."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from llmtrain.models.kernels.cpu import cast, fusion_barrier


def precision_for(x: Array) -> lax.Precision | None:
    """Float32 operands keep their bits, which GPUs and TPUs would round away."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def contract(equation: str, left: Array, right: Array) -> Array:
    """An einsum with a float32 result."""
    return jnp.einsum(equation, left, right, precision=precision_for(left), preferred_element_type=jnp.float32)


def pad_to(x: Array, multiples: tuple[int, ...], mode: str = "constant") -> Array:
    return jnp.pad(x, [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)], mode)


def sum_outer_products(left: Array, right: Array, platform: str) -> Array:
    """[..., tokens, m] and [..., tokens, n] to [..., m, n]: the gradient of a weight."""
    if platform != "cpu":
        return contract("...tm,...tn->...mn", left, right)
    # XLA:CPU is up to 4 times slower on a transposed left operand, so the narrower one is transposed in memory first.
    if left.shape[-1] > right.shape[-1]:
        return _row_major(sum_outer_products(right, left, platform)).mT
    return contract("...mt,...tn->...mn", _row_major(fusion_barrier(left).mT), right)


def _row_major(x: Array) -> Array:
    """Also stops XLA from folding a transpose on either side into a product."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def matmul(x: Array, weight: Array, platform: str) -> Array:
    """[..., m] times an [m, n] weight, in the precision of x."""
    if platform == "cpu":
        return _cpu_matmul(x, weight)
    return jnp.matmul(x, weight.astype(x.dtype), precision=precision_for(x))


@jax.custom_vjp
def _cpu_matmul(x: Array, weight: Array) -> Array:
    """XLA:CPU is fast only on bfloat16 operands with a float32 result, which autodiff would not keep to."""
    return cast(contract("...m,mn->...n", x, cast(weight, x.dtype, "cpu")), x.dtype, "cpu")


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return _cpu_matmul(x, weight), (x, weight)


def _backward(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    x, weight = saved
    d_out = fusion_barrier(d_out)
    d_x = contract("...n,mn->...m", d_out, cast(weight, x.dtype, "cpu"))
    d_weight = sum_outer_products(x.reshape(-1, len(weight)), d_out.reshape(-1, weight.shape[1]), "cpu")
    return cast(d_x, x.dtype, "cpu"), d_weight.astype(weight.dtype)


_cpu_matmul.defvjp(_forward, _backward)
