"""The time of a collective, from the links that its devices share."""

import math
from functools import cache
from typing import NamedTuple

from llmtrain.presets.hardware import Chip
from llmtrain.presets.layout import Layout
from llmtrain.presets.rules import MeshAxes

# These are assumptions. docs/planning.md gives the error.
LINK_SPEED = 0.8  # a fraction of the peak
LAUNCH_SECONDS, LINK_HOP_SECONDS, NETWORK_HOP_SECONDS = 20e-6, 1e-6, 5e-6

Traffic = dict[tuple[str, MeshAxes], float]  # the bytes of the whole arrays, by collective and axes


class Delay(NamedTuple):
    cause: str
    seconds: float


class Price(NamedTuple):
    cause: str  # a name for this traffic, such as "all-gather over fsdp across nodes"
    latency: float
    seconds_a_byte: float  # of the whole array


def sent_fraction(kind: str, group: int) -> float:
    """What a device sends in a ring, as a fraction of the whole array: the gathered one, or the one to be scattered."""
    if kind == "collective-permute":
        return 1
    return (group - 1) / group * (2 if kind == "all-reduce" else 1)


class Network:
    """A *node* is a machine of GPUs or a slice of TPUs. Its devices have fast links, and nodes have a slower network.

    The last axes of a mesh get the closest devices, and dcn_parallelism always crosses nodes.
    """

    def __init__(self, layout: Layout, chip: Chip) -> None:
        self.layout, self.chip, self.price = layout, chip, cache(self._price)
        self.in_a_node: dict[str, int] = {}  # the factor of each axis's size that lies inside one
        room = layout.devices // math.prod(layout.slices) if chip.torus else chip.node
        for axis, size in reversed(layout.within_a_slice.items()):
            self.in_a_node[axis] = math.gcd(size, room) if layout.devices > room else size
            room = room // size if self.in_a_node[axis] == size else 1  # once an axis crosses nodes, earlier ones do

    def delays(self, traffic: Traffic, scale: float = 1) -> list[Delay]:
        """`scale` multiplies the bytes."""
        priced = [(self.price(kind, axes), size) for (kind, axes), size in traffic.items() if axes and size]
        return [Delay(price.cause, price.latency + scale * size * price.seconds_a_byte) for price, size in priced]

    def _price(self, kind: str, axes: MeshAxes) -> Price:
        chip, group = self.chip, self.layout.get_mesh_axes_size(axes)
        local = math.prod(self.in_a_node[axis] for axis in axes)
        nodes, link_bandwidth, hops = group // local, chip.link_bandwidth, group
        if chip.torus and local > 1:  # a larger group has more of the torus's dimensions to itself
            dimensions = max(1, chip.torus * math.log(local, math.prod(self.in_a_node.values())))
            side = local ** (1 / dimensions)
            hops = round(dimensions * side)
            # An all-to-all's messages cross a quarter of a side on average. A ring uses every dimension at once.
            link_bandwidth = link_bandwidth / max(1, side / 4) if kind == "all-to-all" else link_bandwidth * dimensions

        # The fractions of the whole array that a device sends over its links and over the network.
        if kind == "collective-permute":
            on_links, on_network, latency = 1.0, float(nodes > 1), 0.0
        elif kind == "all-to-all":
            on_links, on_network, latency = (local - 1) / group, 1 - local / group, nodes * NETWORK_HOP_SECONDS
        else:  # a ring enters each node through all of the group's network cards there
            on_links, on_network = sent_fraction(kind, local), sent_fraction(kind, nodes) / local
            latency = hops * LINK_HOP_SECONDS + (nodes - 1) * NETWORK_HOP_SECONDS
        seconds_a_byte = max(on_links / link_bandwidth, on_network / chip.network_bandwidth) / LINK_SPEED

        unit = "slice" if chip.torus else "node"
        where = f"across {unit}s" if nodes > 1 else f"inside a {unit}"
        ordered = "+".join(axis for axis, _ in self.layout.mesh if axis in axes)
        return Price(f"{kind} over {ordered} {where}", LAUNCH_SECONDS + latency, seconds_a_byte)
