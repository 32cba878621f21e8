"""Shows training as it goes: a live panel on a terminal, plain lines anywhere else."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from llmtrain.cli.output import say
from llmtrain.trainer.metrics import Metrics

SECONDS_BETWEEN_LINES = 2.0
CURVE_ROWS, CURVE_COLUMNS = 6, 64


def show_training(console: Console, steps: Iterator[Metrics], done: int, total: int) -> None:
    if console.is_terminal and not console.is_dumb_terminal:
        _show_live(console, steps, done, total)
    else:
        deque(with_lines(console, steps, total), maxlen=0)


def step_line(metrics: Metrics, total: int) -> str:
    step = metrics["step"]  # a run may outlast an estimate of its data
    parts = [f"step {step}/{max(step, total)}", f"loss {metrics['loss']:.4f}", f"grad norm {metrics['grad_norm']:.3f}"]
    parts.append(f"{metrics['tokens_per_second']:,.0f} tokens/s")
    if "mfu" in metrics:
        parts.append(f"MFU {metrics['mfu']:.1%}")
    if "eval_loss" in metrics:
        parts.append(_validation(metrics))
    if metrics["skipped"]:
        parts.append("skipped: not finite")
    return "  ".join(parts)


def _validation(metrics: Metrics) -> str:
    details = [
        f"{name.partition('/')[2]} {loss:.4f}" for name, loss in metrics.items() if name.startswith("eval_loss/")
    ]
    if "eval_bits_per_byte" in metrics:
        details.append(f"{metrics['eval_bits_per_byte']:.3f} bits a byte")
    details.append(f"on {metrics['eval_tokens']:,} tokens")
    return f"validation loss {metrics['eval_loss']:.4f} ({', '.join(details)})"


def _stands_out(metrics: Metrics) -> bool:
    return "eval_loss" in metrics or metrics["skipped"]


def with_lines(console: Console, steps: Iterator[Metrics], total: int) -> Iterator[Metrics]:
    """Passes the steps on, and prints a line for one of them now and then."""
    due, unshown = 0.0, None
    for metrics in steps:
        unshown = metrics
        if _stands_out(unshown) or time.monotonic() >= due:
            say(console, step_line(unshown, total))
            due, unshown = time.monotonic() + SECONDS_BETWEEN_LINES, None
        yield metrics
    if unshown:
        say(console, step_line(unshown, total))


def _show_live(console: Console, steps: Iterator[Metrics], done: int, total: int) -> None:
    bar = Progress(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "elapsed", TimeRemainingColumn(), "left")
    task = bar.add_task("", total=total, completed=done)
    losses: list[float] = []
    status = "Compiling..."
    with Live(
        console=console, refresh_per_second=2, get_renderable=lambda: Group(loss_curve(losses), bar, Text(status))
    ):
        for metrics in steps:
            status = step_line(metrics, total)
            bar.update(task, completed=metrics["step"])
            if math.isfinite(metrics["loss"]):
                losses.append(metrics["loss"])
            if _stands_out(metrics):
                say(console, status)


def loss_curve(losses: Sequence[float]) -> Text:
    """A bar chart of the loss so far, in which each column is the mean of a stretch of steps."""
    if not losses:
        return Text()
    stretch = -(-len(losses) // CURVE_COLUMNS)
    means = [sum(part) / len(part) for part in (losses[at : at + stretch] for at in range(0, len(losses), stretch))]
    low, high = min(means), max(means)
    eighths = [1 + round((mean - low) / (high - low or 1) * (8 * CURVE_ROWS - 1)) for mean in means]
    labels = {CURVE_ROWS - 1: f"{high:.3f}", CURVE_ROWS // 2: "loss", 0: f"{low:.3f}"}
    lines = [
        f"{labels.get(row, ''):>7} " + "".join(" ▁▂▃▄▅▆▇█"[min(max(height - 8 * row, 0), 8)] for height in eighths)
        for row in reversed(range(CURVE_ROWS))
    ]
    return Text("\n".join(lines), style="cyan", no_wrap=True)
