"""Draws loss curves as text, on a scale that keeps their tails readable."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.text import Text

from llmtrain.cli.views.fitting import fit_fields, reading_width
from llmtrain.trainer.store.history import Curve

MAX_WIDTH, MIN_COLUMNS = 120, 8
SCALE_COLUMNS = 64
HEAD_FRACTION = 0.25  # this first part of the steps is ignored in choosing the top of the scale
FEWEST_FOR_OUTLIERS = 8
COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")
ABOVE, SHARED = "^", "*"
BARS = " ▁▂▃▄▅▆▇█"


class Span(NamedTuple):
    low: float
    high: float

    def place(self, value: float, count: int) -> int:
        """The nearest of `count` even places from `low` to `high`."""
        return round((value - self.low) / (self.high - self.low or 1) * (count - 1))

    def value(self, place: int, count: int) -> float:
        return self.low + (self.high - self.low) * place / (count - 1)


class Cell(NamedTuple):
    character: str
    style: str = ""


Grid = dict[tuple[int, int], Cell]  # by column, and row from the bottom


def chart(console: Console, title: str, curves: Mapping[str, Curve], rows: int) -> Text:
    """`curves` go by their marks, such as A and B. A lone curve with the mark "" is drawn as bars, which are finer."""
    colours = dict(zip(curves, cycle(COLOURS)))
    curves = {mark: curve for mark, curve in curves.items() if curve}
    if not curves:
        return Text()
    width = min(reading_width(console), MAX_WIDTH)
    steps = Span(min(each.first_step for each in curves.values()), max(each.last_step for each in curves.values()))
    scale = _scale([_column_means(curve, steps, SCALE_COLUMNS) for curve in curves.values()])
    labels = _labels(scale, rows)
    margin = max(map(len, labels))
    columns = max(width - margin - 2, MIN_COLUMNS)
    plain = console.options.ascii_only
    if "" in curves and not plain:
        grid = _draw_bars(curves[""], steps, scale, columns, rows)
    else:
        grid = _draw_marks(curves, colours, steps, scale, columns, rows)

    drawn = {cell.character for cell in grid.values()}
    meanings = {ABOVE: "above the scale", SHARED: "several runs"}
    key = [f"({character} {meaning})" for character, meaning in meanings.items() if character in drawn]
    text = Text("\n".join(fit_fields([title, *key], width)), no_wrap=True)
    tick, corner, rule = "|+-" if plain else "┤└─"
    for row in reversed(range(rows)):
        text.append(f"\n{labels[row]:>{margin}} {tick}", "dim")
        filled = max((column + 1 for column, height in grid if height == row), default=0)
        text.append_tokens(grid.get((column, row), Cell(" ")) for column in range(filled))
    text.append(f"\n{'':>{margin}} {corner}{rule * columns}", "dim")
    text.append(f"\n{'step':>{margin}}  {_step_labels(steps, columns)}", "dim")
    return text


def _column_means(curve: Curve, steps: Span, columns: int) -> dict[int, float]:
    """The mean value in each column that holds a point, from left to right."""
    totals: dict[int, float] = {}
    weights: dict[int, int] = {}
    for point in curve.points():
        column = steps.place(point.step, columns)
        totals[column] = totals.get(column, 0) + point.value * point.weight
        weights[column] = weights.get(column, 0) + point.weight
    return {column: total / weights[column] for column, total in totals.items()}


def _scale(curves: Sequence[dict[int, float]]) -> Span:
    """Runs from the lowest mean to the highest. A mean that is an outlier to every curve's tail is left above it."""
    values = [value for means in curves for value in means.values()]
    fences = []
    for means in curves:
        tail = [value for column, value in means.items() if column >= HEAD_FRACTION * SCALE_COLUMNS]
        if len(tail) >= FEWEST_FOR_OUTLIERS:
            lower, upper = np.quantile(tail, [0.25, 0.75]).tolist()
            fences.append(upper + 1.5 * (upper - lower))  # Tukey's rule
        elif tail:
            fences.append(max(tail) + 2 * (max(tail) - min(tail)))
    low, high = min(values), min(max(values), max(fences, default=math.inf))
    # The chart may have more columns than SCALE_COLUMNS, whose means stray a little further. A flat curve needs room.
    margin = (high - low) / 20 or abs(low) / 100 or 1
    floor = min(low, 0)  # the margin never takes the scale below zero
    return Span(max(low - margin, floor), high + margin)


def _labels(scale: Span, rows: int) -> list[str]:
    """The rows' labels from the bottom up, with the digits that tell one row from the next."""
    values = [scale.value(row, rows) for row in range(rows)]
    decimals = max(1 - math.floor(math.log10((scale.high - scale.low) / rows)), 0)
    return [f"{value:.{decimals}f}" if decimals <= 6 and scale.high < 1e6 else f"{value:.2e}" for value in values]


def _step_labels(steps: Span, columns: int) -> str:
    first, middle, last = (f"{step:,.0f}" for step in (steps.low, (steps.low + steps.high) // 2, steps.high))
    if first == last:
        return first
    room = columns - len(first) - len(last)
    has_middle = room >= len(middle) + 4 and steps.high - steps.low >= 10
    return first + (middle if has_middle else " ").center(room) + last


def _line(curve: Curve, steps: Span, columns: int) -> dict[int, float]:
    """A value for every column from the curve's first to its last."""
    means = _column_means(curve, steps, columns)
    crossed = range(min(means), max(means) + 1)
    return dict(zip(crossed, np.interp(crossed, list(means), list(means.values())).tolist(), strict=True))


def _draw_bars(curve: Curve, steps: Span, scale: Span, columns: int, rows: int) -> Grid:
    """A row's label is the value of a bar that half fills it."""
    grid: Grid = {}
    for column, value in _line(curve, steps, columns).items():
        eighths = max(4 + scale.place(value, 8 * (rows - 1) + 1), 1)
        for row in range(min(math.ceil(eighths / 8), rows)):
            grid[column, row] = Cell(BARS[min(eighths - 8 * row, 8)], COLOURS[0])
        if eighths > 8 * rows:
            grid[column, rows - 1] = Cell(ABOVE, "yellow")
    return grid


def _draw_marks(
    curves: Mapping[str, Curve], colours: Mapping[str, str], steps: Span, scale: Span, columns: int, rows: int
) -> Grid:
    grid: Grid = {}
    above: Grid = {}
    for mark, curve in curves.items():
        for column, value in _line(curve, steps, columns).items():
            row = max(scale.place(value, rows), 0)
            if row >= rows:
                above[column, rows - 1] = Cell(ABOVE, colours[mark])
            else:
                grid[column, row] = Cell(SHARED) if (column, row) in grid else Cell(mark or "o", colours[mark])
    return above | grid
