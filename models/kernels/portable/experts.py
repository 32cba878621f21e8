"""The portable experts: a few at a time take their tokens, a tile at a time, through both of their products.

Experts of similar load go together, so the cost follows the tokens, plus about one partly filled tile an expert.
A tile's intermediate values never leave the cache.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.cpu import cast, fusion_barrier
from llmtrain.models.kernels.grouped_experts import activate, sort_choices
from llmtrain.models.kernels.matmul import contract, sum_outer_products
from llmtrain.models.kernels.remat import keep_product

Matrices = tuple[Array, Array]  # gate_up and down
Route = tuple[Array, Array]  # the choices sorted by expert, and how many each has


class _Tiling(NamedTuple):
    rows: int
    together: int
    top_k: int
    platform: str


class _Tile(NamedTuple):
    """Indices as [experts, rows]."""

    choices: Array  # out of range past an expert's last row
    tokens: Array  # there, a real token again, which a gate of zero cancels


def tiled_experts(
    x: Array, experts: Array, gates: Array, gate_up: Array, down: Array, tile: int, together: int, platform: str
) -> Array:
    """Like `routed_experts`."""
    # Small tiles each pay for a pass over the weights, and large ones for padding. This size balances the two.
    share, count = experts.size / len(down), len(down)
    tile = min(tile, math.prod(x.shape[:-1]), 16 * math.ceil(min(8.5 * math.sqrt(share), 1.25 * share) / 16))
    # A few experts seldom have similar loads, and a few tokens leave most experts idle.
    together = math.gcd(count, max(min(together, count // 4, int(share)), 1))
    order, _, sizes = sort_choices(experts, count)
    weights = (cast(jnp.asarray(w), x.dtype, platform) for w in (gate_up.reshape(*gate_up.shape[:2], -1), down))
    tiling = _Tiling(tile, together, experts.shape[-1], platform)
    tokens, gates = jnp.reshape(x, (-1, x.shape[-1])), jnp.reshape(gates, (-1, 1))
    return _experts(tiling, (order, sizes), tokens, gates, tuple(weights)).reshape(x.shape)


def _each_group(tiling: _Tiling, route: Route, visit: Callable[..., Any], carry: Any) -> Any:
    """Calls visit(experts, each_tile, carry) for the groups of experts that have tokens."""
    order, sizes = route
    groups, ends = jnp.argsort(-sizes).reshape(-1, tiling.together), jnp.cumsum(sizes)

    def step(index: Array, carry: Any) -> Any:
        size, end = (each[groups[index], None] for each in (sizes, ends))

        def each_tile(on_tile: Callable[[_Tile, Any], Any], carry: Any) -> Any:
            def run(number: Array, carry: Any) -> Any:
                rows = end - size + number * tiling.rows + jnp.arange(tiling.rows)
                nowhere = len(order) + jnp.arange(rows.size).reshape(rows.shape)
                choices = order[jnp.where(rows < end, rows, 0)]
                return on_tile(
                    fusion_barrier(_Tile(jnp.where(rows < end, choices, nowhere), choices // tiling.top_k)), carry
                )

            return lax.fori_loop(0, -(-size[0, 0] // tiling.rows), run, carry)

        return visit(groups[index], each_tile, carry)

    return lax.fori_loop(0, -(-jnp.count_nonzero(sizes) // tiling.together), step, carry)


def _read(rows: Array, indices: Array, mode: str = "clip") -> Array:
    found = jnp.asarray(rows).at[indices.ravel()].get(mode=mode, fill_value=0)
    return fusion_barrier(found).reshape(*indices.shape, *rows.shape[1:])


def _write(buffers: Any, indices: Array, values: Any) -> Any:
    def write(buffer: Array, rows: Array) -> Array:
        return buffer.at[indices.ravel()].set(rows.reshape(-1, *buffer.shape[1:]), mode="drop", unique_indices=True)

    return jax.tree.map(write, buffers, values)


def _sum_choices(rows: Array, top_k: int) -> Array:
    by_token = jnp.split(rows.reshape(len(rows) // top_k, -1), top_k, axis=1)
    return sum(by_token, jnp.zeros((), jnp.float32))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _experts(tiling: _Tiling, route: Route, x: Array, gates: Array, weights: Matrices) -> Array:
    return _forward(tiling, route, x, gates, weights)[0]


def _forward(tiling: _Tiling, route: Route, x: Array, gates: Array, weights: Matrices) -> tuple[Array, Any]:
    to_compute_dtype = partial(cast, dtype=x.dtype, platform=tiling.platform)

    def visit(experts: Array, each_tile: Any, buffers: Any) -> Any:
        gate_up, down = (fusion_barrier(matrix[experts]) for matrix in weights)

        def on_tile(tile: _Tile, buffers: Any) -> Any:
            product = fusion_barrier(to_compute_dtype(contract("etm,emn->etn", _read(x, tile.tokens), gate_up)))
            out = contract(
                "etm,emn->etn", to_compute_dtype(activate(product, _read(gates, tile.choices, "fill"))), down
            )
            return _write(buffers, tile.choices, (product, to_compute_dtype(out)))

        return each_tile(on_tile, buffers)

    blanks = tuple(jnp.zeros((len(gates), weight.shape[2]), x.dtype) for weight in weights)
    products, rows = _each_group(tiling, route, visit, blanks)
    return to_compute_dtype(_sum_choices(rows, tiling.top_k)), (route, x, gates, weights, keep_product(products))


def _backward(tiling: _Tiling, saved: Any, d_out: Array) -> tuple[Any, ...]:
    route, x, gates, weights, products = saved
    to_compute_dtype = partial(cast, dtype=x.dtype, platform=tiling.platform)
    weight_gradient = partial(sum_outer_products, platform=tiling.platform)

    def visit(experts: Array, each_tile: Any, carry: Any) -> Any:
        gate_up, down = (fusion_barrier(matrix[experts]) for matrix in weights)

        def on_tile(tile: _Tile, carry: Any) -> Any:
            buffers, (d_gate_up, d_down) = carry
            rows, d_rows = (_read(each, tile.tokens) for each in (x, d_out))
            product = _read(products, tile.choices).astype(jnp.float32)
            hidden, backward = jax.vjp(activate, product, _read(gates, tile.choices, "fill"))
            d_product, d_gates = backward(contract("etn,emn->etm", d_rows, down))
            d_product = fusion_barrier(to_compute_dtype(d_product))
            sums = (
                d_gate_up + weight_gradient(rows, d_product),
                d_down + weight_gradient(to_compute_dtype(hidden), d_rows),
            )
            results = to_compute_dtype(contract("etn,emn->etm", d_product, gate_up)), d_gates
            return _write(buffers, tile.choices, results), sums

        buffers, sums = each_tile(on_tile, (carry[0], (jnp.zeros(gate_up.shape), jnp.zeros(down.shape))))
        return buffers, _write(carry[1], experts, tuple(map(to_compute_dtype, sums)))

    blanks = jnp.zeros((len(gates), x.shape[1]), x.dtype), jnp.zeros_like(gates)
    (d_rows, d_gates), d_weights = _each_group(tiling, route, visit, (blanks, tuple(map(jnp.zeros_like, weights))))
    return None, to_compute_dtype(_sum_choices(d_rows, tiling.top_k)), d_gates, d_weights


_experts.defvjp(_forward, _backward)
