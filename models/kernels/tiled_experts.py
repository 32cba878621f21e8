"""The portable experts: each one in turn takes its tokens, a tile at a time, through both of its products.

The cost follows the tokens, plus at most one partly filled tile an expert, whatever the skew. A tile's
intermediate values never leave the cache.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.bfloat16 import as_bits, narrow, settle
from llmtrain.models.kernels.experts import activate, collect, sort_choices
from llmtrain.models.kernels.matmul import contract, sum_outer_products
from llmtrain.models.kernels.remat import keep_residual


class _Route(NamedTuple):
    order: Array
    slots: Array
    sizes: Array


class _Tile(NamedTuple):
    start: Array
    choices: Array
    mine: Array  # [rows, 1], false past the expert's last row


def tiled_experts(
    x: Array, experts: Array, gates: Array, gate_up: Array, down: Array, tile: int, platform: str
) -> Array:
    """Like `routed_experts`."""
    # Small tiles each pay for a pass over the weights, and large ones for padding. This size balances the two.
    share = experts.size / len(down)
    tile = min(tile, math.prod(x.shape[:-1]), 16 * math.ceil(min(10 * math.sqrt(share), 1.25 * share) / 16))
    route = _Route(*sort_choices(experts, len(down)))
    operands = x.reshape(-1, x.shape[-1]), gates.reshape(-1, 1), (gate_up.reshape(*gate_up.shape[:2], -1), down)
    return _experts(tile, platform, route, *jax.tree.map(jnp.asarray, operands)).reshape(x.shape)


def _each_expert(route: _Route, tile: int, visit: Callable[..., Any], carry: Any) -> Any:
    """Calls visit(expert, each_tile, carry) for the experts that have tokens."""
    (busy,), ends = jnp.nonzero(route.sizes, size=len(route.sizes)), jnp.cumsum(route.sizes)
    order = jnp.pad(route.order, (0, tile))

    def step(index: Array, carry: Any) -> Any:
        size, end = route.sizes[busy[index]], ends[busy[index]]

        def each_tile(on_tile: Callable[[_Tile, Any], Any], carry: Any) -> Any:
            def run(number: Array, carry: Any) -> Any:
                start = end - size + number * tile
                mine = start + jnp.arange(tile)[:, None] < end
                return on_tile(_Tile(start, lax.dynamic_slice_in_dim(order, start, tile), mine), carry)

            return lax.fori_loop(0, -(-size // tile), run, carry)

        return visit(busy[index], each_tile, carry)

    return lax.fori_loop(0, jnp.count_nonzero(route.sizes), step, carry)


def _blank(route: _Route, tile: int, width: int, dtype: Any, platform: str) -> Array:
    return as_bits(jnp.zeros((len(route.order) + tile, width), dtype), platform)


def _write(buffers: Any, tile: _Tile, values: Any) -> Any:
    """Rows past the expert's last are zeros, which the next expert overwrites."""
    return [
        lax.dynamic_update_slice_in_dim(b, v.view(b.dtype), tile.start, 0) for b, v in zip(buffers, values, strict=True)
    ]


def _rows(bits: Array, route: _Route, tile: _Tile, dtype: Any) -> Array:
    return settle(jnp.where(tile.mine, bits[tile.choices // route.slots.shape[1]], 0).view(dtype))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _experts(tile: int, platform: str, route: _Route, x: Array, gates: Array, weights: tuple[Array, Array]) -> Array:
    return _forward(tile, platform, route, x, gates, weights)[0]


def _forward(tile: int, platform: str, route: _Route, x: Array, gates: Array, weights: Any) -> tuple[Array, Any]:
    narrowed, tokens = partial(narrow, dtype=x.dtype, platform=platform), as_bits(x, platform)
    matrices = [as_bits(narrowed(weight), platform) for weight in weights]

    def visit(expert: Array, each_tile: Any, buffers: Any) -> Any:
        gate_up, down = (settle(matrix[expert].view(x.dtype)) for matrix in matrices)

        def on_tile(tile: _Tile, buffers: Any) -> Any:
            product = narrowed(contract("tm,mn->tn", _rows(tokens, route, tile, x.dtype), gate_up))
            out = contract("tm,mn->tn", narrowed(activate(product, gates[tile.choices])), down)
            return _write(buffers, tile, (product, narrowed(out)))

        return each_tile(on_tile, buffers)

    blanks = [_blank(route, tile, weight.shape[2], x.dtype, platform) for weight in weights]
    products, rows = (buffer.view(x.dtype) for buffer in _each_expert(route, tile, visit, blanks))
    return collect(rows, route.order, route.slots), (route, x, gates, weights, keep_residual(products, platform))


def _backward(tile: int, platform: str, saved: Any, d_out: Array) -> tuple[Any, ...]:
    route, x, gates, weights, products = saved
    narrowed = partial(narrow, dtype=x.dtype, platform=platform)
    tokens, d_tokens, products = (as_bits(each, platform) for each in (x, d_out, products))
    matrices = [as_bits(narrowed(weight), platform) for weight in weights]

    def visit(expert: Array, each_tile: Any, carry: Any) -> Any:
        gate_up, down = (settle(matrix[expert].view(x.dtype)) for matrix in matrices)

        def on_tile(tile: _Tile, carry: Any) -> Any:
            buffers, (d_gate_up, d_down) = carry
            rows, d_rows = (_rows(each, route, tile, x.dtype) for each in (tokens, d_tokens))
            product = lax.dynamic_slice_in_dim(products, tile.start, len(rows)).view(x.dtype)
            hidden, backward = jax.vjp(activate, product.astype(jnp.float32), gates[tile.choices])
            d_product, d_gates = backward(contract("tn,mn->tm", d_rows, down))
            d_product = settle(narrowed(d_product))
            d_gate_up = d_gate_up.at[expert].add(sum_outer_products(rows, d_product, platform))
            d_down = d_down.at[expert].add(sum_outer_products(narrowed(hidden), d_rows, platform))
            results = narrowed(contract("tn,mn->tm", d_product, gate_up)), d_gates
            return _write(buffers, tile, results), (d_gate_up, d_down)

        return each_tile(on_tile, carry)

    blanks = [_blank(route, tile, each.shape[1], each.dtype, platform) for each in (x, gates)]
    zeros = tuple(jnp.zeros(weight.shape) for weight in weights)
    (d_rows, d_gates), sums = _each_expert(route, tile, visit, (blanks, zeros))
    d_x, d_gates = collect(d_rows.view(x.dtype), route.order, route.slots), d_gates.view(gates.dtype)
    return None, d_x, d_gates[route.slots.ravel()], tuple(total.astype(weights[0].dtype) for total in sums)


_experts.defvjp(_forward, _backward)
