"""Reads the collectives of a compiled program out of its text."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llmtrain.presets.rules import MeshAxes
from llmtrain.trainer.planner.network import sent_fraction

KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|ragged-all-to-all|collective-permute"
COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
INSTRUCTION = re.compile(r"^ *(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Collective:
    kind: str
    axes: MeshAxes
    calls: int  # in a step
    bytes_per_step: int  # that one device sends


class _Call(NamedTuple):
    """One collective instruction."""

    kind: str
    operand_bytes: int
    attributes: str
    trips: int  # how often a step runs it


def read_collectives(program: str, mesh: dict[str, int]) -> list[Collective]:
    """Largest first. A loop counts once for each trip, or just once if only the data decides their number."""
    computations = COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in computations}
    entry = next(name for is_entry, name, _ in computations if is_entry)
    calls: Counter[tuple[str, MeshAxes]] = Counter()
    sent: Counter[tuple[str, MeshAxes]] = Counter()
    for call in _walk(bodies, entry, 1):
        groups = _groups(call.attributes, math.prod(mesh.values()))
        if axes := _spanned_axes(groups, mesh):
            group_size = groups.shape[1]
            whole = call.operand_bytes * group_size if call.kind == "all-gather" else call.operand_bytes
            calls[call.kind, axes] += call.trips
            sent[call.kind, axes] += round(call.trips * whole * sent_fraction(call.kind, group_size))
    return [Collective(kind, axes, calls[kind, axes], size) for (kind, axes), size in sent.most_common()]


def _spanned_axes(groups: np.ndarray, mesh: dict[str, int]) -> MeshAxes:
    """The mesh axes along which the devices of some group differ from that group's first."""
    coordinates = np.unravel_index(groups, tuple(mesh.values()))
    return tuple(axis for axis, along in zip(mesh, coordinates, strict=True) if (along != along[:, :1]).any())


def _walk(bodies: dict[str, str], name: str, trips: int) -> Iterator[_Call]:
    """The collectives of a computation and of all that it calls. Of a conditional, only the last branch counts."""
    shapes = {}
    for result, shape, operation, operands, attributes in INSTRUCTION.findall(bodies[name]):
        shapes[result] = shape
        if collective := re.fullmatch(f"(?P<kind>{KINDS})(?:-start)?", operation):
            kind = collective["kind"]
            sizes = [_bytes(shapes[each]) for each in re.findall(r"%([\w.-]+)", operands)]
            # A ragged all-to-all sends only its first operand. The others are its output buffer, offsets and sizes.
            yield _Call(kind, sizes[0] if kind.startswith("ragged") else sum(sizes), attributes, trips)
        elif not operation.endswith(("-done", "-update")):
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            for callee in re.findall(r"(?:body|calls|to_apply)=%([\w.-]+)", attributes):
                yield from _walk(bodies, callee, trips * (int(known[1]) if known else 1))
            for branches in re.findall(r"(?:branch_computations=\{|true_computation=)([%\w., -]+)", attributes):
                yield from _walk(bodies, re.findall(r"%([\w.-]+)", branches)[-1], trips)


def _bytes(shape: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) * math.prod(_numbers(sizes)) // 8 for bits, sizes in arrays)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _groups(attributes: str, devices: int) -> np.ndarray:
    """A row for each group, or for each pair of a permutation. XLA writes them in three ways."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=(\{\{[\d,{}]*\}\})", attributes):
        return np.array(json.loads(listed[1].replace("{", "[").replace("}", "]")))
    if iota := re.search(r"replica_groups=\[([\d,]+)\]<=(\S+)", attributes):
        shape, numbers = iota.groups()
        return _iota(numbers).reshape(_numbers(shape))
    if not (mesh := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((\S+)\))? \{(.*?)\}", attributes)):
        return np.arange(devices)[None]
    axis_sizes, device_ids, group_axes = mesh.groups()
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", axis_sizes)}
    order = _iota(device_ids) if device_ids else np.arange(devices)
    # Devices share a group if they differ only along the named axes, or the parts of them written 'name':(before)size.
    position = np.arange(devices)
    first = position.copy()  # becomes the position of the first device in each device's group
    for name, before, part in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", group_axes):
        size = int(part or sizes[name])
        from_this_axis_on = list(sizes.values())[list(sizes).index(name) :]
        stride = math.prod(from_this_axis_on) // (int(before or 1) * size)
        first -= position // stride % size * stride
    return order[np.argsort(first, kind="stable")].reshape(len(set(first)), -1)


def _iota(text: str) -> np.ndarray:
    """[2,4]T(1,0) is the numbers from 0 in that shape, transposed. Without a shape, they are listed."""
    shape, _, order = text.partition("T")
    if not shape.startswith("["):
        return np.array(_numbers(text))
    numbers = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return (numbers.transpose(_numbers(order)) if order else numbers).ravel()
