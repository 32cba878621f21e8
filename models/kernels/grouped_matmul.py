"""Multiplies each run of sorted rows by its own expert's matrix.

The runs are cut into tiles and only tiles that hold rows are computed. The cost therefore follows the rows,
plus at most one partly filled tile an expert, whatever the skew.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.matmul import add_at, contract, sum_outer_products


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def grouped_matmul(rows: Array, weights: Array, group_sizes: Array, tile: int, platform: str) -> Array:
    """[rows, m] times [groups, m, n]. Rows after the last group give zeros."""
    return _multiply("tm,mn->tn", rows, weights, group_sizes, tile, weights.shape[2])


def _fit_tile(largest: int, rows: int, groups: int) -> int:
    """No larger than a group's fair share, or many small groups would mostly multiply padding."""
    return min(largest, rows, -(-rows // (groups * 16)) * 16)


def list_tiles(group_sizes: Array, rows: int, tile: int) -> tuple[Array, Array, Array]:
    """Each tile's group, first row, and that group's end. The list is padded with tiles that start past their end."""
    row_ends = jnp.cumsum(group_sizes)
    tiles = -(-group_sizes // tile)
    tile_ends = jnp.cumsum(tiles)
    every_tile = jnp.arange(rows // tile + len(group_sizes))
    groups = jnp.searchsorted(tile_ends[:-1], every_tile, side="right", method="compare_all")
    starts = (row_ends - group_sizes)[groups] + (every_tile - (tile_ends - tiles)[groups]) * tile
    return groups, starts, row_ends[groups]


def _fold_tiles(
    visit: Callable[[Array, Array, Array, Array], Array], start: Array, group_sizes: Array, rows: int, tile: int
) -> Array:
    """Calls visit(carry, group, first_row, in_group) for each tile; `in_group` marks the group's own rows."""
    groups, starts, ends = list_tiles(group_sizes, rows, tile)

    def step(index: Array, carry: Array) -> Array:
        first_row = jnp.minimum(starts[index], rows - tile)  # the last tile slides back to stay in the array
        row = first_row + jnp.arange(tile)[:, None]
        return visit(carry, groups[index], first_row, (starts[index] <= row) & (row < ends[index]))

    return lax.fori_loop(0, (starts < ends).sum(), step, start)


def _multiply(equation: str, rows: Array, weights: Array, group_sizes: Array, tile: int, width: int) -> Array:
    tile = _fit_tile(tile, len(rows), len(weights))

    def write_tile(out: Array, group: Array, first_row: Array, in_group: Array) -> Array:
        product = contract(equation, lax.dynamic_slice_in_dim(rows, first_row, tile), weights[group].astype(rows.dtype))
        merged = jnp.where(in_group, product, lax.dynamic_slice_in_dim(out, first_row, tile))
        return lax.dynamic_update_slice_in_dim(out, merged, first_row, 0)

    return _fold_tiles(write_tile, jnp.zeros((len(rows), width)), group_sizes, len(rows), tile).astype(rows.dtype)


def _forward(
    rows: Array, weights: Array, group_sizes: Array, tile: int, platform: str
) -> tuple[Array, tuple[Array, ...]]:
    return grouped_matmul(rows, weights, group_sizes, tile, platform), (rows, weights, group_sizes)


def _backward(tile: int, platform: str, saved: tuple[Array, ...], d_out: Array) -> tuple[Array, Array, None]:
    rows, weights, group_sizes = saved
    tile = _fit_tile(tile, len(rows), len(weights))

    def add_tile(d_weights: Array, group: Array, first_row: Array, in_group: Array) -> Array:
        left = jnp.where(in_group, lax.dynamic_slice_in_dim(rows, first_row, tile), 0)
        product = sum_outer_products(left, lax.dynamic_slice_in_dim(d_out, first_row, tile), platform)
        return add_at(d_weights, group, product)

    d_rows = _multiply("tn,mn->tm", d_out, weights, group_sizes, tile, weights.shape[1])
    d_weights = _fold_tiles(add_tile, jnp.zeros(weights.shape), group_sizes, len(rows), tile)
    return d_rows, d_weights.astype(weights.dtype), None


grouped_matmul.defvjp(_forward, _backward)
