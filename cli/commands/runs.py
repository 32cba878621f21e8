"""llmtrain runs"""

import json
from typing import Annotated, Any

import typer

from llmtrain.cli.commands.options import Json
from llmtrain.cli.output import make_console, say
from llmtrain.cli.views.runs import MARKS, print_comparison, print_listing, print_run, reference
from llmtrain.presets.errors import UserError
from llmtrain.presets.failures import explain
from llmtrain.trainer.store.history import Curve
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import RunReference, find_run
from llmtrain.trainer.store.run_summary import RunSummary, StoredCheckpoint, differing_settings, runs_within, summarize

DEFAULT_FOLDER = "runs"

Runs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RUN]...", help="Runs to show or compare, or a folder of runs to list. Default: runs/."),
]


def runs(names: Runs = None, as_json: Json = False) -> None:
    """Show a run's state, checkpoints and loss curve; compare several runs; or list a folder's runs."""
    console, errors = make_console(), make_console(stderr=True)
    named, within = _find(names or [DEFAULT_FOLDER])
    chosen = {str(run.checkpoint()) for run in named if run.step is not None}
    named_folders = [run.folder for run in named]
    folders = {str(folder.path): folder for folder in named_folders + within}  # each only once
    summaries, code = [], 0
    for folder in folders.values():
        try:
            summaries.append(summarize(folder))
        except (UserError, OSError) as error:  # the other runs are still shown
            message, code = explain(error) or (str(error), 1)
            say(errors, f"Error: {message}", "red")

    if as_json:
        print(json.dumps({"runs": list(map(_report, summaries)), "differences": differing_settings(summaries)}))
    elif summaries and (within or len(summaries) > len(MARKS)):
        print_listing(console, summaries)
    elif len(summaries) > 1:
        print_comparison(console, summaries, chosen)
    elif summaries:
        print_run(console, summaries[0], chosen)
    raise typer.Exit(code)


def _find(names: list[str]) -> tuple[list[RunReference], list[RunFolder]]:
    """The runs that `names` name directly, and the runs inside the folders that they name."""
    named, within, others = [], [], []
    for name in names:
        if run := find_run(name):
            named.append(run)
        elif not (path := RunFolder(name).path).exists():
            raise UserError(f"{path} does not exist. Name a run's folder, or a folder that holds runs.")
        elif found := runs_within(path):
            within += found
        else:
            others.append(f"{path} is not a run, as it has no run.json, and holds none.")
    if not named and not within:
        raise UserError(f"{others[0]} Name the folder that train showed as the run folder.")
    for other in others:  # a pattern such as runs/* also matches logs and notes
        say(make_console(stderr=True), other, "yellow")
    return named, within


def _report(run: RunSummary) -> dict[str, Any]:
    history, record = run.history, run.record
    last, validated = history.last, history.last_validation
    return {
        "path": str(run.folder.path),
        "step": run.step,
        "total_steps": run.total_steps,
        "tokens_seen": history.tokens_seen if last else None,
        "loss": last.loss if last else None,
        "eval_loss": validated.eval_loss if validated else None,
        "eval_step": validated.step if validated else None,
        "skipped_steps": history.skipped_steps,
        "unreadable_lines": history.unreadable_lines,
        "parent": record.parent._asdict() if record.parent else None,
        "changes": [change._asdict() for change in record.changes],
        "checkpoints": [_checkpoint_report(run, each) for each in run.kept],
        "set_aside": [_checkpoint_report(run, each) for each in run.checkpoints if each.set_aside],
        "settings": run.settings,
        "curves": {"loss": _curve_report(history.loss), "eval_loss": _curve_report(history.eval_loss)},
    }


def _checkpoint_report(run: RunSummary, checkpoint: StoredCheckpoint) -> dict[str, Any]:
    saved_at = checkpoint.saved_at.isoformat(timespec="seconds") if checkpoint.saved_at else None
    report = {"step": checkpoint.step, "path": str(checkpoint.path), "bytes": checkpoint.size, "saved_at": saved_at}
    if checkpoint.set_aside:  # it gets no losses, as its step may since have been trained again
        return report | {"reason": checkpoint.set_aside}
    losses = run.history.at_step.get(checkpoint.step)
    return report | {
        "name": reference(run, checkpoint),
        "milestone": run.is_milestone(checkpoint),
        "loss": losses.loss if losses else None,
        "eval_loss": losses.eval_loss if losses else None,
    }


def _curve_report(curve: Curve) -> list[tuple[float, float]]:
    return [(point.step, point.value) for point in curve.points()]
