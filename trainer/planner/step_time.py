"""The time of a step: arithmetic at a share of the peak, collectives at a share of the links' speed, and the bubble."""

import math
from collections import defaultdict
from functools import cache

from llmtrain.models.parallel.exchange import HEADROOM
from llmtrain.models.parallel.schedule import Schedule
from llmtrain.presets.hardware import Chip
from llmtrain.presets.layout import Layout
from llmtrain.presets.rules import MeshAxes
from llmtrain.presets.schema import Config
from llmtrain.trainer.aot.program_text import sent_share
from llmtrain.trainer.planner.costs import VOCABULARY, Share, Traffic
from llmtrain.trainer.planner.memory import held_layers, layer_runs

# The kernels' speeds are those measured on an H100, and the rest are assumptions. docs/planning.md gives the error.
MATMUL_SPEED, EXPERT_SPEED, ATTENTION_SPEED, LINK_SPEED = 0.74, 0.55, 0.35, 0.8  # shares of the peak
FLOAT32_SLOWDOWN = 15
HIDDEN = 0.8  # of the weights' traffic, as long as there is arithmetic to hide it behind
TOUCHES = 4  # how often the element-wise work of one pass reads or writes each activation
LAUNCH_SECONDS, LINK_HOP_SECONDS, NETWORK_HOP_SECONDS = 20e-6, 1e-6, 5e-6
LAYER_SECONDS = 100e-6  # the launches of one pass through a layer

COMPUTE, RECOMPUTATION, BUBBLE = "compute", "recomputation", "pipeline bubble"


class Network:
    """The last axes of a mesh get the closest devices, and dcn_parallelism always crosses nodes."""

    def __init__(self, layout: Layout, chip: Chip) -> None:
        self.layout, self.chip, self.price = layout, chip, cache(self._price)
        self.local, room = {}, layout.devices // math.prod(layout.slices) if chip.torus else chip.node
        for axis, size in reversed(layout.within_a_slice.items()):
            self.local[axis] = math.gcd(size, room) if layout.devices > room else size
            room = room // self.local[axis] if self.local[axis] == size else 1

    def seconds(self, traffic: Traffic, scale: float = 1) -> list[tuple[str, float]]:
        prices = [(self.price(kind, axes), size) for (kind, axes), size in traffic.items() if axes and size]
        return [(cause, latency + scale * size * each_byte) for (cause, latency, each_byte), size in prices]

    def _price(self, kind: str, axes: MeshAxes) -> tuple[str, float, float]:
        """A name for this traffic, its latency, and the time for each byte of the whole array."""
        chip, group = self.chip, self.layout.get_mesh_axes_size(axes)
        local = math.prod(self.local[axis] for axis in axes)
        nodes, link, hops = group // local, chip.link_bandwidth, group
        if chip.torus and local > 1:  # a larger group has more of the torus's dimensions to itself
            sides = max(1, chip.torus * math.log(local, math.prod(self.local.values())))
            side = local ** (1 / sides)
            link, hops = link / max(1, side / 4) if kind == "all-to-all" else link * sides, round(sides * side)
        if kind == "collective-permute":
            inside, across, latency = 1.0, float(nodes > 1), 0.0
        elif kind == "all-to-all":
            inside, across, latency = (local - 1) / group, 1 - local / group, nodes * NETWORK_HOP_SECONDS
        else:  # a ring enters each node through all of the group's network cards there
            inside, across = sent_share(kind, local), sent_share(kind, nodes) / local
            latency = hops * LINK_HOP_SECONDS + (nodes - 1) * NETWORK_HOP_SECONDS
        place = "slice" if chip.torus else "node"
        ordered = "+".join(axis for axis, _ in self.layout.mesh if axis in axes)
        cause = f"{kind} over {ordered} {f'across {place}s' if nodes > 1 else f'inside a {place}'}"
        return cause, LAUNCH_SECONDS + latency, max(inside / link, across / chip.network_bandwidth) / LINK_SPEED


def step_seconds(
    shares: dict[str, Share], config: Config, schedule: Schedule | None, network: Network
) -> dict[str, float]:
    """The time that each cause adds to a step."""
    seconds: dict[str, float] = defaultdict(float)
    held, accumulation_steps = held_layers(config, schedule), config.train.grad_accum
    for part, (count, rows) in layer_runs(config, schedule).items():
        share, idle = shares[part], 0.0
        costs = _layer_seconds(share, rows, config, network, layer=part != VOCABULARY)
        if schedule and part == schedule.stack:
            hand_over = {("collective-permute", network.layout.stage_axes): config.train.itemsize * share.residual}
            costs += [(cause, 2 * time / schedule.depth) for cause, time in network.seconds(hand_over, rows)]
            idle = schedule.idle_share
        for cause, time in costs:
            seconds[cause] += accumulation_steps * count * time * (1 - idle)
            seconds[BUBBLE] += accumulation_steps * count * time * idle
        for cause, time in network.seconds(share.sums, held[part]):
            seconds[cause] += accumulation_steps * time
        # The optimizer reads and writes the state, and each turn adds to the gradients.
        passes = 2 * (share.stored + share.moments) + 3 * accumulation_steps * share.stored
        seconds[COMPUTE] += 4 * held[part] * passes / network.chip.memory_bandwidth
    return {cause: time for cause, time in seconds.items() if time}


def _layer_seconds(share: Share, rows: float, config: Config, network: Network, layer: bool) -> list[tuple[str, float]]:
    """Of one layer's forward and backward pass."""
    chip, itemsize, remat = network.chip, config.train.itemsize, config.train.remat if layer else "none"
    peak = chip.flops / (1 if itemsize == 2 else FLOAT32_SLOWDOWN)
    experts = rows * share.expert_flops / EXPERT_SPEED / peak
    products = rows * share.flops / MATMUL_SPEED / peak + experts + itemsize * share.gathered / chip.memory_bandwidth
    attention = rows * share.attention_flops / ATTENTION_SPEED / peak
    activations = share.products + share.residual + share.routed + share.routed_hidden
    small = LAYER_SECONDS + TOUCHES * itemsize * rows * activations / chip.memory_bandwidth
    compute = 3 * products + 4.5 * attention + 2 * small  # attention's backward pass has 7 products to the forward's 2
    again = {"none": 0, "minimal": small, "full": small + products + attention}[remat]
    again += experts * 2 / 3 * (share.exchanged and remat != "full")  # the exchange always repeats the first product

    weights = network.seconds(share.gathers) * (1 if remat == "none" else 2) + network.seconds(share.scatters)
    total = sum(time for _, time in weights)
    exposed = 1 - HIDDEN * min(1, (compute + again) / total) if total else 0
    # Only a TPU's fused exchange leaves the padding of its blocks at home.
    is_ragged = chip.platform == "tpu" and itemsize == 2 and config.train.kernels != "portable"
    forward, backward = (each if is_ragged else _padded(each) for each in (share.forward, share.backward))
    # A layer's last sum or exchange feeds only the next layer, so recomputation skips it.
    repeated = [(cause, time / 2) for cause, time in network.seconds(forward, rows) if "all-to-all" not in cause]
    return [
        (COMPUTE, compute),
        (RECOMPUTATION, again),
        *((cause, time * exposed) for cause, time in weights),
        *network.seconds(forward, rows),
        *network.seconds(backward, rows),
        *(repeated if remat == "full" else ()),
    ]


def _padded(traffic: Traffic) -> Traffic:
    return {(kind, axes): size * (HEADROOM if kind == "all-to-all" else 1) for (kind, axes), size in traffic.items()}
