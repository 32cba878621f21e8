"""Shows training as it goes: a live panel on a terminal, plain lines anywhere else."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from llmtrain.cli.output import say
from llmtrain.cli.views.curves import MAX_WIDTH, chart
from llmtrain.cli.views.fitting import GAP, fit_fields, reading_width, say_fields, short_duration
from llmtrain.cli.views.status import Status
from llmtrain.trainer.metrics import Metrics, OnStep
from llmtrain.trainer.store.history import Curve, read_history

SECONDS_BETWEEN_LINES = 2.0
MOST_CURVE_ROWS, FEWEST_CURVE_ROWS = 8, 3
ROWS_AROUND_CURVE = 6  # its title and axis, the bar, and the cursor's line
ALARM = "bold red"


def training_display(
    console: Console, done: int, total: int, earlier: Path | None = None
) -> AbstractContextManager[OnStep]:
    """`earlier` is the metrics.jsonl of the `done` steps, whose losses the live curve then begins with."""
    if console.is_terminal and not console.is_dumb_terminal and not console.quiet:
        return _live_panel(console, done, total, read_history(earlier).loss if earlier else Curve())
    return step_lines(console, total)


@contextmanager
def step_lines(console: Console, total: int) -> Iterator[OnStep]:
    """Prints a line for a step now and then."""
    status, due, is_shown = Status(total), 0.0, True

    def show(metrics: Metrics) -> None:
        nonlocal due, is_shown
        status.update(metrics)
        is_shown = status.has_news or time.monotonic() >= due
        if is_shown:
            _print_step(console, status)
            due = time.monotonic() + SECONDS_BETWEEN_LINES

    try:
        yield show
    finally:  # after an error too, the log tells how far the run came
        if not is_shown:
            _print_step(console, status)


def _print_step(console: Console, status: Status) -> None:
    """Prints one line where that fits. The gradient's norm is left out if it alone would add a line."""
    width, first = reading_width(console), [*status.step_and_loss(), *status.progress()]
    more = [*status.utilization(), *status.router.fields()]
    lines = fit_fields([*first, status.grad_norm(), *more], width)
    without_norm = fit_fields(first, width)
    if not more and len(lines) > len(without_norm):
        lines = without_norm
    say(console, "\n".join(lines))
    if status.has_validated:
        say_fields(console, status.validation(), indent=GAP)
    say_fields(console, status.alarms(), ALARM, indent=GAP)


@contextmanager
def _live_panel(console: Console, done: int, total: int, curve: Curve) -> Iterator[OnStep]:
    status, began = Status(total), time.monotonic()
    changing = threading.Lock()  # the panel is drawn by a thread of its own

    def draw() -> RenderableType:
        with changing:
            return _panel(console, status, curve, done, time.monotonic() - began)

    def show(metrics: Metrics) -> None:
        with changing:
            status.update(metrics)
            curve.add(metrics["step"], metrics["loss"])
        if status.has_news:
            validation = status.validation() if status.has_validated else []
            alarms = status.alarms()
            say_fields(console, [*status.step_and_loss(), *validation, *alarms], ALARM if alarms else "")

    with Live(console=console, refresh_per_second=2, get_renderable=draw):
        yield show


def _panel(console: Console, status: Status, curve: Curve, done: int, elapsed: float) -> RenderableType:
    lines = [Text("Compiling...")]
    if status.metrics:
        groups = [
            ([*status.step_and_loss(), status.grad_norm(), status.learning_rate()], ""),
            ([*status.tokens_and_speed(), *status.utilization(), status.time_left()], ""),
            (status.last_validation(), ""),
            (status.router.fields(), ""),
            (status.alarms(), ALARM),
        ]
        lines = [Text(line, style) for fields, style in groups for line in fit_fields(fields, console.width)]
    rows = min(console.height - len(lines) - ROWS_AROUND_CURVE, MOST_CURVE_ROWS)
    curves = [chart(console, "Training loss", {"": curve}, rows)] if curve and rows >= FEWEST_CURVE_ROWS else []
    step = status.metrics.get("step", done)
    return Group(*curves, _bar(step, max(step, status.total), elapsed, min(console.width, MAX_WIDTH)), *lines)


def _bar(step: int, total: int, elapsed: float, width: int) -> Table:
    words = f"{100 * step // total}%{GAP}{short_duration(elapsed)} elapsed"
    row = Table.grid(padding=(0, 1))
    row.add_row(ProgressBar(total, step, width=max(width - len(words) - 1, 1)), words)
    return row
