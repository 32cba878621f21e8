"""Reads the collectives of a compiled program out of its text."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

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


def read_collectives(program: str, mesh: dict[str, int]) -> list[Collective]:
    """Largest first. A loop counts once for each trip, or just once if only the data decides their number."""
    found = COMPUTATION.findall(program)
    bodies = {name: body for _, name, body in found}
    calls: Counter[tuple[str, MeshAxes]] = Counter()
    sent: Counter[tuple[str, MeshAxes]] = Counter()
    for kind, operand_bytes, attributes, trips in _walk(bodies, next(name for entry, name, _ in found if entry), 1):
        groups = _groups(attributes, math.prod(mesh.values()))
        places = np.unravel_index(groups, tuple(mesh.values()))
        if axes := tuple(axis for axis, place in zip(mesh, places, strict=True) if (place != place[:, :1]).any()):
            whole = operand_bytes * (groups.shape[1] if kind == "all-gather" else 1)
            calls[kind, axes] += trips
            sent[kind, axes] += round(trips * whole * sent_fraction(kind, groups.shape[1]))
    return [Collective(*key, calls[key], size) for key, size in sent.most_common()]


def _walk(bodies: dict[str, str], name: str, trips: int) -> Iterator[tuple[str, int, str, int]]:
    shapes = {}
    for result, shape, operation, operands, attributes in INSTRUCTION.findall(bodies[name]):
        shapes[result] = shape
        if kind := re.fullmatch(f"({KINDS})(?:-start)?", operation):
            sizes = [_bytes(shapes[each]) for each in re.findall(r"%([\w.-]+)", operands)]
            yield kind[1], sizes[0] if kind[1].startswith("ragged") else sum(sizes), attributes, trips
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
        return _iota(iota[2]).reshape(_numbers(iota[1]))
    if not (mesh := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((\S+)\))? \{(.*?)\}", attributes)):
        return np.arange(devices)[None]
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh[1])}
    order = _iota(mesh[2]) if mesh[2] else np.arange(devices)
    # Devices share a group if they differ only along the named axes, or the parts of them written 'name':(before)size.
    position = np.arange(devices)
    first = position.copy()
    for name, before, part in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", mesh[3]):
        size = int(part or sizes[name])
        stride = math.prod(list(sizes.values())[list(sizes).index(name) :]) // (int(before or 1) * size)
        first -= position // stride % size * stride
    return order[np.argsort(first, kind="stable")].reshape(len(set(first)), -1)


def _iota(text: str) -> np.ndarray:
    """[2,4]T(1,0) is the numbers from 0 in that shape, transposed. Without a shape, they are listed."""
    shape, _, order = text.partition("T")
    if not shape.startswith("["):
        return np.array(_numbers(text))
    numbers = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return (numbers.transpose(_numbers(order)) if order else numbers).ravel()
