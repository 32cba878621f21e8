"""The grouped matrix product and its gradients as Pallas kernels for NVIDIA GPUs."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from llmtrain.models.kernels.gpu.launch import Launch, Ref, Span, dot
from llmtrain.models.kernels.matmul import pad_to
from llmtrain.presets.arithmetic import ceil_div


class Blocks(NamedTuple):
    """A program's block of the result, and how much of the summed dimension it takes at a time."""

    rows: int
    columns: int
    depth: int
    launch: Launch


BLOCKS = Blocks(128, 256, 64, Launch(8, 3))  # measured on an H100


def grouped_matmul(rows: Array, weights: Array, group_sizes: Array, blocks: Blocks) -> Array:
    """A `GroupedMatmul`."""
    padded = pad_to(rows, (1, 32)), pad_to(weights.astype(rows.dtype), (1, 32, 32))
    return _grouped_matmul(*padded, group_sizes, blocks)[:, : weights.shape[2]]


class _Tiles(NamedTuple):
    """The blocks of rows, none of which spans two groups. Unused entries start past their group's end."""

    group: Array
    first_row: Array
    group_end: Array


def _list_tiles(group_sizes: Array, rows: int, tile: int) -> _Tiles:
    row_ends = jnp.cumsum(group_sizes)
    tiles = ceil_div(group_sizes, tile)
    tile_ends = jnp.cumsum(tiles)
    every_tile = jnp.arange(rows // tile + len(group_sizes))
    groups = jnp.searchsorted(tile_ends[:-1], every_tile, side="right", method="compare_all")
    first_rows, first_tiles = row_ends - group_sizes, tile_ends - tiles  # of each group
    starts = first_rows[groups] + (every_tile - first_tiles[groups]) * tile
    return _Tiles(groups, starts, row_ends[groups])


def _load_rows(ref: Ref, rows: Span, end: Array, columns: Span) -> Array:
    """The rows from `end` on read as zeros."""
    return triton.load(ref.at[rows, columns], mask=(rows.start + jnp.arange(rows.size) < end)[:, None], other=0.0)


def _multiply(rows: Array, weights: Array, group_sizes: Array, blocks: Blocks, transposed: bool) -> Array:
    """With `transposed`, each matrix is read transposed, which gives the gradient of the rows."""
    inner, width = rows.shape[1], weights.shape[1 if transposed else 2]
    depth, block_width = math.gcd(inner, blocks.depth), math.gcd(width, blocks.columns)
    # The rows after the last group are one more group, whose sum has no terms.
    tiles = _list_tiles(jnp.append(group_sizes, len(rows) - group_sizes.sum()), len(rows), blocks.rows)

    def kernel(tiles: _Tiles, rows: Ref, weights: Ref, out: Ref) -> None:
        tile, column = lax.div(pl.program_id(0), width // block_width), lax.rem(pl.program_id(0), width // block_width)
        group, start, end = (ref[tile] for ref in tiles)
        own_rows, columns = pl.ds(start, blocks.rows), pl.ds(column * block_width, block_width)

        def add(step: Array, total: Array) -> Array:
            inputs = pl.ds(step * depth, depth)
            matrix = weights[group, columns, inputs].T if transposed else weights[group, inputs, columns]
            return total + dot(_load_rows(rows, own_rows, end, inputs), matrix)

        steps = (group < len(group_sizes)).astype(jnp.int32) * (inner // depth)
        total = lax.fori_loop(0, steps, add, jnp.zeros((blocks.rows, block_width), jnp.float32))
        triton.store(
            out.at[own_rows, columns], total.astype(out.dtype), mask=(start + jnp.arange(blocks.rows) < end)[:, None]
        )

    like, programs = jax.ShapeDtypeStruct((len(rows), width), rows.dtype), len(tiles.group) * (width // block_width)
    return blocks.launch("grouped_matmul", kernel, (programs,), [like])(tiles, rows, weights)[0]


def _weight_gradient(rows: Array, d_out: Array, group_sizes: Array, weights: Array, blocks: Blocks) -> Array:
    groups, inner, width = weights.shape
    block_height, block_width = math.gcd(inner, blocks.rows), math.gcd(width, blocks.columns)

    def kernel(starts: Ref, ends: Ref, rows: Ref, d_out: Ref, out: Ref) -> None:
        columns = pl.ds(pl.program_id(0) * block_width, block_width)
        inputs = pl.ds(pl.program_id(1) * block_height, block_height)
        group = pl.program_id(2)
        start, end = starts[group], ends[group]

        def add(step: Array, total: Array) -> Array:
            own_rows = pl.ds(start + step * blocks.depth, blocks.depth)
            return total + dot(_load_rows(rows, own_rows, end, inputs).T, _load_rows(d_out, own_rows, end, columns))

        total = lax.fori_loop(
            0, pl.cdiv(end - start, blocks.depth), add, jnp.zeros((block_height, block_width), jnp.float32)
        )
        out[group, inputs, columns] = total.astype(out.dtype)

    ends, grid = jnp.cumsum(group_sizes), (width // block_width, inner // block_height, groups)
    return blocks.launch("grouped_matmul_d_weights", kernel, grid, [weights])(ends - group_sizes, ends, rows, d_out)[0]


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _grouped_matmul(rows: Array, weights: Array, group_sizes: Array, blocks: Blocks) -> Array:
    return _multiply(rows, weights, group_sizes, blocks, transposed=False)


def _forward(rows: Array, weights: Array, group_sizes: Array, blocks: Blocks) -> tuple[Array, tuple[Array, ...]]:
    return _grouped_matmul(rows, weights, group_sizes, blocks), (rows, weights, group_sizes)


def _backward(blocks: Blocks, saved: tuple[Array, ...], d_out: Array) -> tuple[Array, Array, None]:
    rows, weights, group_sizes = saved
    d_rows = _multiply(d_out, weights, group_sizes, blocks, transposed=True)
    return d_rows, _weight_gradient(rows, d_out, group_sizes, weights, blocks), None


_grouped_matmul.defvjp(_forward, _backward)
