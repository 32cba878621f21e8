"""Runs tokens through the experts on this device. They are sorted by expert, so no expert has a capacity."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from llmtrain.models.kernels.cpu import fusion_barrier
from llmtrain.models.kernels.remat import keep_product, keep_routing

GroupedMatmul = Callable[..., Array]  # (rows, weights, group_sizes)


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate.astype(jnp.float32)) * up


def routed_experts(
    x: Array, experts: Array, gates: Array, gate_up: Array, down: Array, grouped_matmul: GroupedMatmul
) -> Array:
    """For each token of x, the gated sum of its experts' outputs. `experts` and `gates` are [..., top_k]."""
    order, slots, sizes = sort_choices(experts, len(down))
    multiply = partial(grouped_matmul, group_sizes=sizes)
    rows = spread(x.reshape(-1, x.shape[-1]), order, slots)
    product = keep_product(multiply(rows, gate_up.reshape(*gate_up.shape[:2], -1)))
    hidden = activate(product, spread(gates.reshape(-1, 1), order, slots.reshape(-1, 1)))
    return collect(multiply(hidden.astype(x.dtype), down), order, slots).reshape(x.shape)


def activate(product: Array, gates: Array) -> Array:
    """Gating before the last product, not after, means that the backward pass does not need its output."""
    return swiglu(*jnp.split(product, 2, axis=-1)) * gates


def sort_choices(choices: Array, groups: int) -> tuple[Array, Array, Array]:
    """The choice in each sorted row, the row of each choice as [tokens, top_k], and the size of each group.

    A choice past the last group is padding, and sorts last.
    """
    order = jnp.argsort(choices.ravel())
    slots = jnp.zeros_like(order).at[order].set(jnp.arange(order.size), unique_indices=True)
    sizes = jnp.zeros(groups, jnp.int32).at[choices.ravel()].add(1, mode="drop")
    return keep_routing((order, slots.reshape(-1, choices.shape[-1]), sizes))


def take_or_zero(rows: Array, indices: ArrayLike) -> Array:
    """An index outside the array, on either side, gives zeros."""
    return jnp.asarray(rows).at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@jax.custom_vjp
def spread(tokens: Array, order: Array, slots: Array) -> Array:
    """Copies each token to its slots among the rows."""
    return take_or_zero(tokens, order // slots.shape[1])


@jax.custom_vjp
def collect(rows: Array, order: Array, slots: Array) -> Array:
    """Sums each token's slots."""
    return sum((fusion_barrier(take_or_zero(rows, slot)) for slot in slots.T), jnp.zeros((), jnp.float32)).astype(
        rows.dtype
    )


# Each is the other's transpose. Saying so keeps both passes to gathers, where autodiff would scatter.
spread.defvjp(lambda x, *route: (spread(x, *route), route), lambda route, d: (collect(d, *route), None, None))
collect.defvjp(lambda x, *route: (collect(x, *route), route), lambda route, d: (spread(d, *route), None, None))
