"""Expert parallelism: tokens travel to the devices that hold their experts, and the results travel back.

A *round* carries a little more than a balanced load between each pair of devices. Skew costs further rounds, never
a token or a larger buffer. The number of rounds is known only at run time, so the backward pass has its own loop.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from llmtrain.models.kernels.all_to_all import all_to_all
from llmtrain.models.kernels.grouped_experts import Sorting, combine, dispatch, sort_choices
from llmtrain.models.kernels.interface import AllToAll, ExpertsKernel
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.rules import MeshAxes

Tree = TypeVar("Tree")

HEADROOM = 1.25  # a round's capacity over a balanced load


class _Route(NamedTuple):
    experts: Array  # [tokens * top_k], the expert of each choice
    by_device: Sorting  # the choices, sorted by the device that holds their expert

    @property
    def capacity(self) -> int:
        """How many choices a round carries to each device."""
        return math.ceil(HEADROOM * self.experts.size / len(self.by_device.group_sizes))


class _Operands(NamedTuple):
    """Those that get a gradient."""

    x: Array  # [tokens, width]
    gates: Array  # [tokens * top_k, 1]
    gate_up: Array
    down: Array


@dataclass(frozen=True)
class Exchange:
    """An `ExpertsKernel` for weights whose experts are divided over `axes`."""

    local_experts: ExpertsKernel
    send_rows: AllToAll
    axes: MeshAxes

    def __call__(self, x: Array, experts: Array, gates: Array, gate_up: Array, down: Array) -> Array:
        operands = _Operands(x.reshape(-1, x.shape[-1]), gates.reshape(-1, 1), gate_up, down)
        route = _Route(experts.ravel(), sort_choices(experts // len(down), groups=lax.axis_size(self.axes)))
        return _all_rounds(self, route, operands).reshape(x.shape)


def _one_round(exchange: Exchange, route: _Route, round_number: Array, operands: _Operands) -> Array:
    """The part of the output, [tokens, width], that comes from this round's choices."""
    experts, (choice_in_row, row_of_choice, loads) = route
    axes, capacity, held = exchange.axes, route.capacity, len(operands.down)
    first_rows = jnp.cumsum(loads) - loads  # of each device's choices
    no_choice = experts.size

    # The buffer has `capacity` places for each device. Find the choice in each place.
    rank = round_number * capacity + jnp.arange(capacity)
    choice_in_place = jnp.where(rank < loads[:, None], choice_in_row[first_rows[:, None] + rank], no_choice).ravel()
    # And the reverse. A choice that travels in another round gets a place past the buffer's end.
    device = experts.reshape(row_of_choice.shape) // held
    offset = row_of_choice - first_rows[device] - round_number * capacity
    place_of_choice = jnp.where((offset >= 0) & (offset < capacity), device * capacity + offset, choice_in_place.size)

    is_filled = choice_in_place < no_choice
    arrived_experts = all_to_all(jnp.where(is_filled, experts[choice_in_place] % held, held), axes)
    sent = is_filled.reshape(-1, capacity).sum(1)
    received = (arrived_experts < held).reshape(-1, capacity).sum(1)
    rows = exchange.send_rows(dispatch(operands.x, choice_in_place, place_of_choice), sent, received, axes)
    gates = all_to_all(dispatch(operands.gates, choice_in_place, place_of_choice.reshape(-1, 1)), axes)
    out = exchange.local_experts(rows, arrived_experts[:, None], gates, operands.gate_up, operands.down)
    return combine(exchange.send_rows(out, received, sent, axes), choice_in_place, place_of_choice)


def _sum_over_rounds(term: Callable[[Array], Tree], zeros: Tree, route: _Route, axes: MeshAxes) -> Tree:
    """All devices take as many rounds as the busiest pair needs."""
    rounds = lax.pmax(ceil_div(route.by_device.group_sizes.max(), route.capacity), axes)
    return lax.fori_loop(0, rounds, lambda number, total: jax.tree.map(jnp.add, total, term(number)), zeros)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _all_rounds(exchange: Exchange, route: _Route, operands: _Operands) -> Array:
    one_round = partial(_one_round, exchange, route, operands=operands)
    return _sum_over_rounds(one_round, jnp.zeros_like(operands.x), route, exchange.axes)


def _forward(exchange: Exchange, route: _Route, operands: _Operands) -> tuple[Array, tuple[_Route, _Operands]]:
    return _all_rounds(exchange, route, operands), (route, operands)


def _backward(exchange: Exchange, residuals: tuple[_Route, _Operands], d_out: Array) -> tuple[None, _Operands]:
    route, operands = residuals

    def gradients(round_number: Array) -> _Operands:
        _, backward = jax.vjp(partial(_one_round, exchange, route, round_number), operands)
        (d_operands,) = backward(d_out)
        return d_operands

    return None, _sum_over_rounds(gradients, jax.tree.map(jnp.zeros_like, operands), route, exchange.axes)


_all_rounds.defvjp(_forward, _backward)
