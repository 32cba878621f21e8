"""Matrix products in the compute precision, with float32 accumulation."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from llmtrain.models.kernels.cpu import cast, fusion_barrier


def precision_for(x: Array) -> lax.Precision | None:
    """By default, GPUs and TPUs round float32 operands to fewer bits."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def contract(equation: str, left: Array, right: Array) -> Array:
    """An einsum with a float32 result."""
    return jnp.einsum(equation, left, right, precision=precision_for(left), preferred_element_type=jnp.float32)


def pad_to(x: Array, multiples: tuple[int, ...], mode: str = "constant") -> Array:
    """Pads the end of each dimension up to a multiple of its number in `multiples`."""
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
    """Fixes the order in memory, which also stops XLA from folding a transpose into the product."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def matmul(x: Array, weight: Array) -> Array:
    """The `Matmul` of GPUs and TPUs."""
    return jnp.matmul(x, weight.astype(x.dtype), precision=precision_for(x))


@jax.custom_vjp
def cpu_matmul(x: Array, weight: Array) -> Array:
    """The `Matmul` of CPUs. They are fast only on bfloat16 operands with a float32 result, which autodiff loses."""
    return cast(contract("...m,mn->...n", x, cast(weight, x.dtype, "cpu")), x.dtype, "cpu")


def _cpu_forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return cpu_matmul(x, weight), (x, weight)


def _cpu_backward(residuals: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    x, weight = residuals
    inputs, outputs = weight.shape
    d_out = fusion_barrier(d_out)
    d_x = contract("...n,mn->...m", d_out, cast(weight, x.dtype, "cpu"))
    d_weight = sum_outer_products(x.reshape(-1, inputs), d_out.reshape(-1, outputs), "cpu")
    return cast(d_x, x.dtype, "cpu"), d_weight.astype(weight.dtype)


cpu_matmul.defvjp(_cpu_forward, _cpu_backward)
