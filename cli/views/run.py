"""What `train` says of its run before the first step and after the last."""

from typing import TYPE_CHECKING

from rich.console import Console

from llmtrain.cli.output import plural, say
from llmtrain.cli.views.data import trained_line
from llmtrain.cli.views.fitting import say_prose

if TYPE_CHECKING:
    from llmtrain.trainer.run import Run


def print_start(console: Console, run: "Run") -> None:
    plan = run.plan
    if handover := plan.past.handover:
        say(console, f"Run folder: {run.folder.path}, a new phase from {handover.checkpoint}")
        sources = plan.corpus.sources if plan.corpus else ()
        for source, old in zip(sources, handover.sources, strict=True):
            place = f"goes on after {plural(old.trained, 'token')}" if old else "is new, and starts at its beginning"
            say(console, f"{source.name} {place}.")
        for step, line in handover.later_changes:
            say(console, f"The parent changed after step {step:,}, and so does this phase: {line}", "yellow")
    else:
        say(console, f"Run folder: {run.folder.path}" + (f", resuming after step {run.step:,}" if run.step else ""))
    if not run.is_finished:
        for change in run.changes:
            say(console, f"Changed {change}", "yellow")
    for note in run.notes:
        say(console, note, "yellow")


def print_end(console: Console, run: "Run", resume: str) -> None:
    corpus = run.plan.corpus
    if run.changes and run.step == run.first_step:
        say(console, "\n  ".join(["No step was trained, so these changes are not kept:", *run.changes]), "yellow")
    if skipped := run.divergence.skipped:
        say(console, f"Steps that were skipped, as their loss or gradient was not finite: {skipped:,}.", "yellow")
    saved = f"Checkpoint: {run.folder.checkpoints / str(run.step)}" if run.has_checkpoint else "There is no checkpoint."
    epochs = run.plan.config.data.epochs if run.feed.data_ended else None
    trained = f" {trained_line(corpus, run.trained_tokens, epochs)}" if corpus else ""
    if run.is_finished:
        reason = f", where data.epochs={epochs} ends" if epochs else ""
        say_prose(console, f"Finished at step {run.step:,}{reason}.{trained} {saved}", "green")
    else:
        say_prose(console, f"Stopped at step {run.step:,}.{trained} {saved}", "yellow")
        say(console, resume, "yellow")
