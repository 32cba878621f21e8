"""The portable experts' kernel: a *group* of a few experts takes its tokens through both products, a *tile* at a time.

Experts of similar load form a group, so the cost follows the tokens, plus about one partly filled tile for each expert.
A tile's intermediate values never leave the processor's cache.

In the equations, e is a group's experts, t a tile's rows, and m and n are a matrix's inputs and outputs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.cpu import cast, fusion_barrier
from llmtrain.models.kernels.grouped_experts import activate, sort_choices
from llmtrain.models.kernels.matmul import contract, sum_outer_products
from llmtrain.models.kernels.remat import keep_product
from llmtrain.presets.arithmetic import ceil_div

Carry = TypeVar("Carry")
Buffers = TypeVar("Buffers")

TILE_MULTIPLE = 16


class _Tiling(NamedTuple):
    rows: int  # of each expert, in one tile
    together: int  # experts in one group
    top_k: int
    platform: str


class _Route(NamedTuple):
    choice_in_row: Array  # [tokens * top_k], sorted by expert
    loads: Array  # [experts]


class _Matrices(NamedTuple):
    gate_up: Array  # [experts, width, 2 * hidden]
    down: Array  # [experts, hidden, width]


class _Tile(NamedTuple):
    """Indices as [experts, rows]. Past an expert's load, the choice is out of range, so its gate reads as zero."""

    choices: Array
    tokens: Array


class _Group(NamedTuple):
    experts: Array  # [together], the busiest first
    loads: Array  # [together, 1]
    ends: Array  # [together, 1], the row after each expert's last


class _Residuals(NamedTuple):
    route: _Route
    x: Array
    gates: Array
    weights: _Matrices
    products: Array  # [choices, 2 * hidden], the first product's output


def tiled_experts(
    x: Array, experts: Array, gates: Array, gate_up: Array, down: Array, tile: int, together: int, platform: str
) -> Array:
    """An `ExpertsKernel`. `tile` and `together` are upper limits."""
    count, tokens = len(down), math.prod(x.shape[:-1])
    mean_load = experts.size / count
    # Each tile pays for a pass over the weights, and a large one pays for padding. These factors were measured.
    best_rows = min(8.5 * math.sqrt(mean_load), 1.25 * mean_load)
    rows = min(tile, tokens, TILE_MULTIPLE * math.ceil(best_rows / TILE_MULTIPLE))
    # Groups stay small if there are few experts, whose loads are seldom alike, or few tokens, which leave most idle.
    together = math.gcd(count, max(min(together, count // 4, int(mean_load)), 1))
    tiling = _Tiling(rows, together, experts.shape[-1], platform)

    sorting = sort_choices(experts, count)
    route = _Route(sorting.choice_in_row, sorting.group_sizes)
    flat_x, flat_gates = jnp.reshape(x, (tokens, x.shape[-1])), jnp.reshape(gates, (-1, 1))
    matrices = gate_up.reshape(*gate_up.shape[:2], -1), down
    weights = _Matrices(*(cast(jnp.asarray(matrix), x.dtype, platform) for matrix in matrices))
    return _experts(tiling, route, flat_x, flat_gates, weights).reshape(x.shape)


def _for_each_group(tiling: _Tiling, route: _Route, visit: Callable[[_Group, Carry], Carry], carry: Carry) -> Carry:
    """Passes over the groups that have no tokens."""
    by_load, ends = jnp.argsort(-route.loads).reshape(-1, tiling.together), jnp.cumsum(route.loads)

    def run(index: Array, carry: Carry) -> Carry:
        experts = by_load[index]
        return visit(_Group(experts, route.loads[experts, None], ends[experts, None]), carry)

    return lax.fori_loop(0, ceil_div(jnp.count_nonzero(route.loads), tiling.together), run, carry)


def _for_each_tile(
    tiling: _Tiling, route: _Route, group: _Group, visit: Callable[[_Tile, Carry], Carry], carry: Carry
) -> Carry:
    def run(index: Array, carry: Carry) -> Carry:
        rows = group.ends - group.loads + index * tiling.rows + jnp.arange(tiling.rows)
        is_filled = rows < group.ends
        choices = route.choice_in_row[jnp.where(is_filled, rows, 0)]
        out_of_range = len(route.choice_in_row) + jnp.arange(rows.size).reshape(rows.shape)  # distinct, for `_write`
        tile = _Tile(jnp.where(is_filled, choices, out_of_range), choices // tiling.top_k)
        return visit(fusion_barrier(tile), carry)

    return lax.fori_loop(0, ceil_div(group.loads[0, 0], tiling.rows), run, carry)


def _read(rows: Array, indices: Array, mode: str = "clip") -> Array:
    found = jnp.asarray(rows).at[indices.ravel()].get(mode=mode, fill_value=0)
    return fusion_barrier(found).reshape(*indices.shape, *rows.shape[1:])


def _write(buffers: Buffers, indices: Array, values: Buffers) -> Buffers:
    def write(buffer: Array, rows: Array) -> Array:
        return buffer.at[indices.ravel()].set(rows.reshape(-1, *buffer.shape[1:]), mode="drop", unique_indices=True)

    return jax.tree.map(write, buffers, values)


def _sum_choices(rows: Array, top_k: int) -> Array:
    """From [tokens * top_k, width], in the order of the tokens, to [tokens, width]."""
    by_choice = jnp.split(rows.reshape(len(rows) // top_k, -1), top_k, axis=1)
    return sum(by_choice, jnp.zeros((), jnp.float32))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _experts(tiling: _Tiling, route: _Route, x: Array, gates: Array, weights: _Matrices) -> Array:
    """`x` is [tokens, width], and `gates` is [tokens * top_k, 1]."""
    out, _ = _forward(tiling, route, x, gates, weights)
    return out


def _forward(tiling: _Tiling, route: _Route, x: Array, gates: Array, weights: _Matrices) -> tuple[Array, _Residuals]:
    to_compute_dtype = partial(cast, dtype=x.dtype, platform=tiling.platform)

    def visit_group(group: _Group, buffers: tuple[Array, Array]) -> tuple[Array, Array]:
        gate_up, down = (fusion_barrier(matrix[group.experts]) for matrix in weights)

        def visit_tile(tile: _Tile, buffers: tuple[Array, Array]) -> tuple[Array, Array]:
            product = fusion_barrier(to_compute_dtype(contract("etm,emn->etn", _read(x, tile.tokens), gate_up)))
            hidden = to_compute_dtype(activate(product, _read(gates, tile.choices, "fill")))
            out = to_compute_dtype(contract("etm,emn->etn", hidden, down))
            return _write(buffers, tile.choices, (product, out))

        return _for_each_tile(tiling, route, group, visit_tile, buffers)

    products, outs = (jnp.zeros((len(gates), matrix.shape[2]), x.dtype) for matrix in weights)
    products, outs = _for_each_group(tiling, route, visit_group, (products, outs))
    out = to_compute_dtype(_sum_choices(outs, tiling.top_k))
    return out, _Residuals(route, x, gates, weights, keep_product(products))


def _backward(tiling: _Tiling, residuals: _Residuals, d_out: Array) -> tuple[None, Array, Array, _Matrices]:
    route, x, gates, weights, products = residuals
    to_compute_dtype = partial(cast, dtype=x.dtype, platform=tiling.platform)
    weight_gradient = partial(sum_outer_products, platform=tiling.platform)
    # The gradients of each choice's input and gate, and those of the weights.
    Gradients = tuple[tuple[Array, Array], _Matrices]

    def visit_group(group: _Group, gradients: Gradients) -> Gradients:
        by_choice, d_weights = gradients
        gate_up, down = (fusion_barrier(matrix[group.experts]) for matrix in weights)

        def visit_tile(tile: _Tile, gradients: Gradients) -> Gradients:
            by_choice, d_group = gradients
            rows, d_rows = _read(x, tile.tokens), _read(d_out, tile.tokens)
            product = _read(products, tile.choices).astype(jnp.float32)
            hidden, activate_backward = jax.vjp(activate, product, _read(gates, tile.choices, "fill"))
            d_product, d_gates = activate_backward(contract("etn,emn->etm", d_rows, down))
            d_product = fusion_barrier(to_compute_dtype(d_product))
            d_group = _Matrices(
                d_group.gate_up + weight_gradient(rows, d_product),
                d_group.down + weight_gradient(to_compute_dtype(hidden), d_rows),
            )
            d_inputs = to_compute_dtype(contract("etn,emn->etm", d_product, gate_up))
            return _write(by_choice, tile.choices, (d_inputs, d_gates)), d_group

        zeros = _Matrices(jnp.zeros(gate_up.shape), jnp.zeros(down.shape))
        by_choice, d_group = _for_each_tile(tiling, route, group, visit_tile, (by_choice, zeros))
        return by_choice, _write(d_weights, group.experts, jax.tree.map(to_compute_dtype, d_group))

    by_choice = jnp.zeros((len(gates), x.shape[1]), x.dtype), jnp.zeros_like(gates)
    start = by_choice, jax.tree.map(jnp.zeros_like, weights)
    (d_inputs, d_gates), d_weights = _for_each_group(tiling, route, visit_group, start)
    return None, to_compute_dtype(_sum_choices(d_inputs, tiling.top_k)), d_gates, d_weights


_experts.defvjp(_forward, _backward)
