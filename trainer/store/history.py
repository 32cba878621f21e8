"""Reads a run's metrics.jsonl in one pass and in bounded memory. A job may be writing it meanwhile."""

import io
import math
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

MAX_POINTS = 1024
NOT_VALIDATED = -math.inf  # it cannot be None, since a validation loss that was not finite is written as null


class Point(NamedTuple):
    """The mean of `weight` values, at the mean of their steps."""

    step: float
    value: float
    weight: int


@dataclass(slots=True)
class _Sums:
    steps: int = 0
    values: float = 0.0
    count: int = 0


class Curve:
    """A value over the steps. To stay within MAX_POINTS, it averages ever longer stretches of them."""

    def __init__(self) -> None:
        self.first_step, self.last_step = 0, 0
        self._stride = 1
        self._stretches: dict[int, _Sums] = {}

    def __len__(self) -> int:
        return len(self._stretches)

    def add(self, step: int, value: float | None) -> None:
        """Leaves out a value that is missing or not finite."""
        if value is None or not math.isfinite(value):
            return
        if step < self.first_step or not self._stretches:
            self.first_step = step
        if step > self.last_step:
            self.last_step = step
        stretch = step // self._stride
        if stretch not in self._stretches:
            self._stretches[stretch] = _Sums()
        sums = self._stretches[stretch]
        sums.steps += step
        sums.values += value
        sums.count += 1
        while len(self._stretches) > MAX_POINTS:
            self._double_stride()

    def points(self) -> list[Point]:
        stretches = self._stretches.values()
        return sorted(Point(sums.steps / sums.count, sums.values / sums.count, sums.count) for sums in stretches)

    def since(self, step: int) -> "Curve":
        later = Curve()
        later._stretches = {index: sums for index, sums in self._stretches.items() if sums.steps >= step * sums.count}
        later._stride, later.first_step, later.last_step = self._stride, max(step, self.first_step), self.last_step
        return later

    def _double_stride(self) -> None:
        shorter, self._stretches = self._stretches, {}
        self._stride *= 2
        for index, part in shorter.items():
            sums = self._stretches.setdefault(index // 2, _Sums())
            sums.steps += part.steps
            sums.values += part.values
            sums.count += part.count


class Losses(NamedTuple):
    """The losses of one step. None stands for a loss that was not measured, or not finite."""

    step: int
    loss: float | None
    eval_loss: float | None


@dataclass
class History:
    loss: Curve = field(default_factory=Curve)
    eval_loss: Curve = field(default_factory=Curve)
    last: Losses | None = None
    last_validation: Losses | None = None
    at_step: dict[int, Losses] = field(default_factory=dict)
    tokens_seen: int = 0
    skipped_steps: int = 0
    unreadable_lines: int = 0


@dataclass
class _Line:
    step: int
    loss: float | None = None
    eval_loss: float | None = NOT_VALIDATED
    tokens: int = 0
    tokens_seen: int | None = None  # format 1 has only each step's own tokens
    skipped: bool = False

    def losses(self) -> Losses:
        return Losses(self.step, _finite(self.loss), _finite(self.eval_loss))


def read_history(path: Path, wanted_steps: Container[int] = ()) -> History:
    """`at_step` holds those of the `wanted_steps` that the file has. Without a file, the history is empty."""
    history, line = History(), None
    if not path.exists():
        return history
    parse = TypeAdapter(_Line).validator.validate_json  # several times as fast as json.loads
    with path.open("rb") as file:
        for text in io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace"):
            try:
                line = parse(text)
            except ValidationError:
                if text.strip() and text.endswith("\n"):  # a line without its newline is still being written
                    history.unreadable_lines += 1
                continue
            history.loss.add(line.step, line.loss)
            history.tokens_seen = line.tokens_seen or (history.tokens_seen + line.tokens)
            if line.skipped:
                history.skipped_steps += 1
            if line.eval_loss != NOT_VALIDATED:
                history.eval_loss.add(line.step, line.eval_loss)
                history.last_validation = line.losses()
            if line.step in wanted_steps:
                history.at_step[line.step] = line.losses()
    history.last = line.losses() if line else None
    return history


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
