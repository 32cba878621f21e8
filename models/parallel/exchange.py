"""Expert parallelism: tokens travel to the devices that hold their experts, and the results travel back.

A round carries a little more than a balanced load between each pair of devices. Skew costs further rounds, never
a token or a larger buffer. Their number is known only at run time, so the backward pass has its own loop.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.all_to_all import all_to_all
from llmtrain.models.kernels.grouped_experts import collect, sort_choices, spread
from llmtrain.presets.rules import MeshAxes

HEADROOM = 1.25

# (x, experts, gates, gate_up, down) to the output, for the experts of one device
LocalExperts = Callable[..., Array]
Operands = tuple[Array, ...]


def exchanged_experts(
    local: LocalExperts,
    swap: Any,
    axes: MeshAxes,
    x: Array,
    experts: Array,
    gates: Array,
    gate_up: Array,
    down: Array,
) -> Array:
    """Like `local`, for weights whose experts are divided over `axes`."""
    operands = x.reshape(-1, x.shape[-1]), gates.reshape(-1, 1), gate_up, down
    route = experts.ravel(), *sort_choices(experts // len(down), lax.axis_size(axes))
    return _all_rounds(partial(_one_round, local, swap, axes), axes, route, operands).reshape(x.shape)


def _capacity(route: Operands) -> int:
    experts, _, _, sizes = route
    return math.ceil(HEADROOM * experts.size / len(sizes))


def _sum_over_rounds(term: Callable[[Array], Any], zeros: Any, axes: MeshAxes, route: Operands) -> Any:
    rounds = lax.pmax(-(-route[3].max() // _capacity(route)), axes)
    return lax.fori_loop(0, rounds, lambda number, total: jax.tree.map(jnp.add, total, term(number)), zeros)


def _one_round(
    local: LocalExperts, swap: Any, axes: MeshAxes, route: Operands, number: Array, operands: Operands
) -> Array:
    experts, order, slots, sizes = route
    x, gates, gate_up, down = operands
    capacity, held, starts = _capacity(route), len(down), jnp.cumsum(sizes) - sizes

    # The choice in each place of the buffer, and the place of each choice; past the end where there is none.
    rank = number * capacity + jnp.arange(capacity)
    sent = jnp.where(rank < sizes[:, None], order[starts[:, None] + rank], experts.size).ravel()
    device = experts.reshape(slots.shape) // held
    place = slots - starts[device] - number * capacity
    places = jnp.where((place >= 0) & (place < capacity), device * capacity + place, sent.size)

    local_experts = all_to_all(jnp.where(sent < experts.size, experts[sent] % held, held), None, None, axes)
    counts = [x.reshape(-1, capacity).sum(1) for x in (sent < experts.size, local_experts < held)]
    rows = swap(spread(x, sent, places), *counts, axes)
    row_gates = all_to_all(spread(gates, sent, places.reshape(-1, 1)), None, None, axes)
    out = local(rows, local_experts[:, None], row_gates, gate_up, down)
    return collect(swap(out, *counts[::-1], axes), sent, places)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _all_rounds(one_round: Any, axes: MeshAxes, route: Operands, operands: Operands) -> Array:
    return _sum_over_rounds(partial(one_round, route, operands=operands), jnp.zeros_like(operands[0]), axes, route)


def _forward(one_round: Any, axes: MeshAxes, route: Operands, operands: Operands) -> tuple[Array, Any]:
    return _all_rounds(one_round, axes, route, operands), (route, operands)


def _backward(one_round: Any, axes: MeshAxes, saved: Any, d_out: Array) -> tuple[None, Operands]:
    route, operands = saved

    def term(number: Array) -> Operands:
        return jax.vjp(partial(one_round, route, number), operands)[1](d_out)[0]

    return None, _sum_over_rounds(term, jax.tree.map(jnp.zeros_like, operands), axes, route)


_all_rounds.defvjp(_forward, _backward)
