"""The accelerators of hardware.yml, and clusters of them such as h100:256."""

import functools
import itertools
import math
import re
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import yaml

from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError, suggest

GPU_MEMORY_FRACTION = 0.9  # the fraction of a GPU's memory that XLA gets; the driver and NCCL need the rest
MAX_DEVICES = 65_536


@dataclass(frozen=True)
class Chip:
    """One kind of accelerator. hardware.yml explains the fields and gives their units."""

    kind: str
    flops: float
    memory: int
    memory_bandwidth: float
    node: int
    link_bandwidth: float
    network_bandwidth: float
    torus: int = 0
    compiler: dict[str, float] = field(default_factory=dict)

    @property
    def platform(self) -> str:
        return "tpu" if self.torus else "gpu"

    @property
    def capacity(self) -> int:
        return self.memory if self.torus else int(self.memory * GPU_MEMORY_FRACTION)


@dataclass(frozen=True)
class Topology:
    name: str  # of the chip, or "cpu"
    devices: int

    def __str__(self) -> str:
        return f"{self.name}:{self.devices}"

    @property
    def chip(self) -> Chip:
        return chips()[self.name]

    @property
    def nodes(self) -> int:
        """The fewest GPU nodes, or TPU slices, that hold the devices."""
        return ceil_div(self.devices, self.chip.node)

    @property
    def hosts(self) -> int:
        """The fewest processes that a job needs: one per GPU node, or one per four TPU chips above eight chips."""
        if self.name not in chips() or self.devices <= 8:
            return 1
        return self.devices // math.gcd(self.devices, 4 if self.chip.torus else self.chip.node)

    def check_slices(self, slices: int) -> None:
        """`slices` is the product of dcn_parallelism."""
        if self.chip.torus:
            self.slice_shape(slices)
        elif slices not in (1, self.nodes):
            raise UserError(
                f"dcn_parallelism multiplies to {slices}, but {self} has {self.nodes} nodes. "
                "Make them equal, or leave it out: the last axes get the closest devices anyway."
            )

    def slice_shape(self, slices: int) -> tuple[int, ...]:
        """The most even torus for each of `slices` TPU slices. From 64 chips on, a 3D torus has sides of 4n."""
        chip, count = self.chip, self.devices // slices
        if count > chip.node:
            raise UserError(
                f"A {self.name} slice has at most {chip.node} chips, so {self} needs {self.nodes} or more. "
                f"Say which axis crosses them, as in dcn_parallelism.data={self.nodes}."
            )
        if count == 1:
            return (1,) * chip.torus
        if count == 4:
            return (2, 2, 1)[: chip.torus]
        sides = range(4, count // 16 + 1, 4) if chip.torus == 3 and count >= 64 else (2, 4, 8, 16)
        shapes = itertools.combinations_with_replacement([side for side in sides if count % side == 0], chip.torus)
        fitting = [shape for shape in shapes if math.prod(shape) == count]
        if fitting:
            return min(fitting, key=sum)
        raise UserError(f"No {self.name} slice has {count} chips. Try {2 ** count.bit_length()} in each.")


@functools.cache
def hardware_facts() -> dict[str, Any]:
    return yaml.safe_load((files("llmtrain.presets") / "hardware.yml").read_text())


@functools.cache
def chips() -> dict[str, Chip]:
    return {name: Chip(**facts) for name, facts in hardware_facts()["chips"].items()}


def parse_topology(text: str) -> Topology:
    match = re.fullmatch(r"(?P<name>\w+):(?P<devices>[0-9]{1,9})", text.strip().lower())
    if not match:
        raise UserError(f"--topology {text:.80} is not KIND:N. Give a kind and a number of devices, as in h100:256.")
    topology = Topology(match["name"], int(match["devices"]))
    names = ["cpu", *chips()]
    if topology.name not in names:
        raise UserError(f"--topology {text:.80} names no known device. {suggest(topology.name, names)}")
    if not 1 <= topology.devices <= MAX_DEVICES:
        raise UserError(f"--topology {topology} must have 1 to {MAX_DEVICES} devices.")
    chip = chips().get(topology.name)
    if chip and not chip.torus and topology.nodes > 1 and topology.devices % chip.node:
        raise UserError(f"{topology} is not whole nodes of {chip.node} GPUs. Try {topology.nodes * chip.node}.")
    return topology


def find_topology(device_kind: str, devices: int) -> Topology | None:
    return next((Topology(name, devices) for name, chip in chips().items() if chip.kind == device_kind), None)
