"""The experts' kernel for accelerators: tokens are sorted by expert, and go through two grouped products.

A *choice* is one of a token's top_k experts. Sorting the choices gives each a *row*, so no expert has a capacity.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from llmtrain.models.kernels.cpu import fusion_barrier
from llmtrain.models.kernels.interface import GroupedMatmul
from llmtrain.models.kernels.pointwise import swiglu
from llmtrain.models.kernels.remat import keep_product, keep_routing


class Sorting(NamedTuple):
    choice_in_row: Array  # [tokens * top_k], an index into the flattened choices
    row_of_choice: Array  # [tokens, top_k]
    group_sizes: Array  # [groups]


def grouped_experts(
    x: Array, experts: Array, gates: Array, gate_up: Array, down: Array, grouped_matmul: GroupedMatmul
) -> Array:
    """An `ExpertsKernel`."""
    choice_in_row, row_of_choice, group_sizes = sort_choices(experts, groups=len(down))
    rows = dispatch(x.reshape(-1, x.shape[-1]), choice_in_row, row_of_choice)
    product = keep_product(grouped_matmul(rows, gate_up.reshape(*gate_up.shape[:2], -1), group_sizes))
    hidden = activate(product, dispatch(gates.reshape(-1, 1), choice_in_row, row_of_choice.reshape(-1, 1)))
    out = grouped_matmul(hidden.astype(x.dtype), down, group_sizes)
    return combine(out, choice_in_row, row_of_choice).reshape(x.shape)


def activate(product: Array, gates: Array) -> Array:
    """From [rows, 2 * hidden] and [rows, 1] to [rows, hidden].

    The gates are applied here, before the last product, so that the backward pass does not need that product's output.
    """
    return swiglu(*jnp.split(product, 2, axis=-1)) * gates


def sort_choices(choices: Array, groups: int) -> Sorting:
    """`choices` is [..., top_k], and holds each choice's group. One past the last group is padding, and sorts last."""
    order = jnp.argsort(choices.ravel())
    rows = jnp.zeros_like(order).at[order].set(jnp.arange(order.size), unique_indices=True)
    sizes = jnp.zeros(groups, jnp.int32).at[choices.ravel()].add(1, mode="drop")
    return keep_routing(Sorting(order, rows.reshape(-1, choices.shape[-1]), sizes))


def take_or_zero(rows: Array, indices: ArrayLike) -> Array:
    """An index outside the array, on either side, gives zeros."""
    return jnp.asarray(rows).at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@jax.custom_vjp
def dispatch(tokens: Array, choice_in_row: Array, row_of_choice: Array) -> Array:
    """Copies each of [tokens, width] to the rows of its choices."""
    top_k = row_of_choice.shape[1]
    return take_or_zero(tokens, choice_in_row // top_k)


@jax.custom_vjp
def combine(rows: Array, choice_in_row: Array, row_of_choice: Array) -> Array:
    """Sums the rows of each token's choices, in float32."""
    total = jnp.zeros((), jnp.float32)
    for indices in row_of_choice.T:
        total += fusion_barrier(take_or_zero(rows, indices))
    return total.astype(rows.dtype)


# Each is the other's transpose. Saying so keeps both passes to gathers, where autodiff would scatter.
dispatch.defvjp(
    lambda tokens, *indices: (dispatch(tokens, *indices), indices),
    lambda indices, d_rows: (combine(d_rows, *indices), None, None),
)
combine.defvjp(
    lambda rows, *indices: (combine(rows, *indices), indices),
    lambda indices, d_tokens: (dispatch(d_tokens, *indices), None, None),
)
