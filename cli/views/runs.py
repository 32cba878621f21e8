"""Shows runs: one in full, several side by side, or a folder's as a list."""

import json
import shlex
import string
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from rich import filesize
from rich.cells import cell_len
from rich.console import Console

from llmtrain.cli.output import plural, say
from llmtrain.cli.views.curves import chart
from llmtrain.cli.views.fitting import GAP, reading_width, say_columns, say_fields, say_prose, short_count, short_loss
from llmtrain.trainer.store.run_reference import Checkpoint
from llmtrain.trainer.store.run_summary import RunSummary, StoredCheckpoint, differing_settings

MARKS = string.ascii_uppercase + string.ascii_lowercase
ROWS_FOR_ONE, ROWS_FOR_SEVERAL = 8, 14
LONG_LIST = 4


def print_run(console: Console, run: RunSummary, chosen: Container[str]) -> None:
    _print_state(console, run, "")
    _print_checkpoints(console, {"": run}, chosen)
    _print_curves(console, {"": run}, ROWS_FOR_ONE)


def print_comparison(console: Console, runs: list[RunSummary], chosen: Container[str]) -> None:
    marked = dict(zip(MARKS, runs, strict=False))
    for mark, run in marked.items():
        _print_state(console, run, f"{mark}: ")
    _print_differences(console, runs)
    _print_checkpoints(console, marked, chosen)
    _print_curves(console, marked, ROWS_FOR_SEVERAL)


def print_listing(console: Console, runs: list[RunSummary]) -> None:
    rows = []
    for run in runs:
        last, validated = run.history.last, run.history.last_validation
        rows.append(
            [
                shlex.quote(_short_path(str(run.folder.path))),
                f"{run.step}/{run.total_steps}",
                short_count(run.history.tokens_seen) if last else "-",
                short_loss(last.loss) if last else "-",
                short_loss(validated.eval_loss) if validated else "-",
            ]
        )
    say_columns(console, ["run", "step", "tokens", "loss", "validation"], rows)
    say_prose(console, "\nName one run to see its checkpoints and its curve, or several to compare them.", "dim")


def reference(run: RunSummary, checkpoint: StoredCheckpoint) -> str:
    """The checkpoint as RUN@STEP, with an absolute path so that it works from any folder."""
    return str(Checkpoint(str(run.folder.path), checkpoint.step))


def _short_path(path: str) -> str:
    """The path relative to the working folder, if it lies below that folder."""
    if not Path(path).is_absolute() or Path.cwd() not in Path(path).parents:
        return path
    relative = str(Path(path).relative_to(Path.cwd()))
    return f"./{relative}" if relative.startswith(("-", "~")) else relative


def _print_state(console: Console, run: RunSummary, prefix: str) -> None:
    history, record = run.history, run.record
    say(console, prefix + shlex.quote(_short_path(str(run.folder.path))), "bold")
    fields = [f"step {run.step}/{run.total_steps}"]
    if last := history.last:
        fields += [f"{short_count(history.tokens_seen)} tokens", f"loss {short_loss(last.loss)}"]
    if validated := history.last_validation:
        earlier = f" at step {validated.step}" if validated.step != run.step else ""
        fields.append(f"validation loss {short_loss(validated.eval_loss)}{earlier}")
    say_fields(console, fields, indent=GAP)
    if parent := record.parent:
        say(console, f"{GAP}from {shlex.quote(_short_path(str(parent)))}")
    for change in record.changes:
        for line in change.lines:
            say_prose(console, f"{GAP}after step {change.step}, {line}")
    if history.skipped_steps:
        say_prose(console, f"{GAP}{plural(history.skipped_steps, 'step')} skipped as not finite", "yellow")
    if history.unreadable_lines:
        say_prose(console, f"{GAP}{plural(history.unreadable_lines, 'unreadable line')} in metrics.jsonl", "yellow")


def _print_differences(console: Console, runs: list[RunSummary]) -> None:
    differences = differing_settings(runs)
    say(console, "\nSettings that differ" if differences else "\nThe settings are the same.", "bold")
    for key, values in differences.items():
        marks_by_text: dict[str, list[str]] = {}
        for mark, text in zip(MARKS, _value_texts(values), strict=False):
            marks_by_text.setdefault(text, []).append(mark)
        fields = [f"{','.join(marks)}: {text}" for text, marks in marks_by_text.items()]
        aligned = GAP + GAP.join([key.ljust(max(map(len, differences))), *fields])
        if cell_len(aligned) <= reading_width(console):
            say(console, aligned)
        else:
            say_fields(console, [key, *fields], indent=GAP)


def _value_texts(values: list[Any]) -> list[str]:
    """Long lists, such as files or rules, leave out the items that all of them have."""
    if all(isinstance(value, list) and len(value) > LONG_LIST for value in values):
        common = [item for item in values[0] if all(item in other for other in values)]
        own = [[item for item in value if item not in common] for value in values]
        if any(own) and all(len(items) < len(value) for items, value in zip(own, values, strict=True)):
            values = [["...", *items] for items in own]
    return list(map(_value_text, values))


def _value_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def _print_checkpoints(console: Console, runs: Mapping[str, RunSummary], chosen: Container[str]) -> None:
    rows = [_checkpoint_row(run, checkpoint, chosen) for run in runs.values() for checkpoint in run.kept]
    say(console, "")
    if rows:
        say_columns(console, ["checkpoint", "size", "saved", "loss", "validation", ""], rows)
    for run in runs.values():
        if not run.kept:
            say(console, f"{_short_path(str(run.folder.path))} has no checkpoint.")
        for each in (checkpoint for checkpoint in run.checkpoints if checkpoint.set_aside):
            path = shlex.quote(_short_path(str(each.path)))
            say(console, f"Set aside as {each.set_aside} ({filesize.decimal(each.size)}):\n{GAP}{path}", "yellow")


def _checkpoint_row(run: RunSummary, checkpoint: StoredCheckpoint, chosen: Container[str]) -> list[str]:
    name, losses = reference(run, checkpoint), run.history.at_step.get(checkpoint.step)
    remarks = []
    if run.is_milestone(checkpoint):
        remarks.append("milestone")
    if name in chosen:
        remarks.append("<-")
    return [
        shlex.quote(_short_path(name)),
        filesize.decimal(checkpoint.size),
        f"{checkpoint.saved_at.astimezone():%Y-%m-%d %H:%M}" if checkpoint.saved_at else "-",
        short_loss(losses.loss) if losses else "-",
        short_loss(losses.eval_loss) if losses and losses.eval_loss is not None else "-",
        " ".join(remarks),
    ]


def _print_curves(console: Console, runs: Mapping[str, RunSummary], rows: int) -> None:
    training = {mark: run.history.loss for mark, run in runs.items()}
    validation = {mark: run.history.eval_loss for mark, run in runs.items()}
    charts = {"Training loss": training}
    # A cooldown is a small part of its parent's chart, so late phases also get a chart of their own steps.
    drawn = [curve for curve in training.values() if curve]
    if drawn:
        middle = (min(curve.first_step for curve in drawn) + max(curve.last_step for curve in drawn)) / 2
        late_starts = [curve.first_step for curve in drawn if curve.first_step > middle]
        if start := min(late_starts, default=None):
            charts[f"Training loss from step {start}"] = {mark: curve.since(start) for mark, curve in training.items()}
    for title, curves in (charts | {"Validation loss": validation}).items():
        if any(len(curve) > 1 for curve in curves.values()):
            say(console, "")
            console.print(chart(console, title, curves, rows), soft_wrap=True)
