"""llmtrain train"""

import shlex
from contextlib import closing
from typing import Annotated

import typer

from llmtrain.cli.options import (
    Devices,
    DryRun,
    Overrides,
    Presets,
    build_trainer,
    print_config,
    show_plan,
)
from llmtrain.cli.output import make_console, say
from llmtrain.presets.errors import UserError
from llmtrain.presets.layout import DeviceCountError
from llmtrain.trainer.run_folder import RunFolder

StopAt = Annotated[
    int | None, typer.Option(min=1, metavar="STEP", help="Save and exit after this step. The schedule stays the same.")
]


def train(
    overrides: Overrides = None,
    presets: Presets = None,
    devices: Devices = None,
    stop_at: StopAt = None,
    dry_run: DryRun = False,
) -> None:
    """Train a model, or resume the one in run.dir."""
    console = make_console()
    try:
        plan = show_plan(console, presets, overrides, devices)
    except DeviceCountError as error:
        here = _command_line(presets, overrides, devices, *error.fitting)
        simulated = _command_line(presets, overrides, error.fewest)
        raise UserError(f"{error}\nOn these devices:\n  {here}\nSimulated, as it is:\n  {simulated}") from None
    config = plan.config
    trainer = build_trainer(console, plan, simulate=bool(devices))
    if dry_run:
        print_config(console, plan)
        if config.run.dir:
            RunFolder(config.run.dir).check_resume(plan.record())
        return

    from llmtrain.cli.progress import show_training
    from llmtrain.trainer.loop import open_run

    folder = RunFolder(config.run.dir) if config.run.dir else RunFolder.new(config.model.name)
    resume = _command_line(presets, overrides, devices, f"run.dir={folder.path}")
    with open_run(trainer, folder) as run:
        say(console, f"Run folder: {folder.path}" + (f", resuming after step {run.step:,}" if run.step else ""))
        for change in run.changes:
            say(console, f"Changed {change}", "yellow")
        if not config.run.dir:
            say(console, f"Resume with: {resume}")
        if not plan.validation:
            say(console, "Set data.eval_path to get a validation loss.", "dim")
        with closing(run.train(stop_at)) as steps:
            show_training(console, steps, run.step, config.train.steps)

    saved = f"Checkpoint: {folder.checkpoints / str(run.step)}"
    if run.step >= config.train.steps:
        say(console, f"Finished at step {run.step:,}. {saved}", "green")
    elif run.data_ended:
        say(console, f"Finished at step {run.step:,}, where data.epochs={config.data.epochs} ends. {saved}", "green")
    else:
        say(console, f"Stopped at step {run.step:,}. {saved}\nResume with: {resume}", "yellow")
        raise typer.Exit(128 + run.stop_signal if run.stop_signal else 0)


def _command_line(presets: list[str] | None, overrides: list[str] | None, devices: int | None, *more: str) -> str:
    """The same job, with `more` settings in place of any for the same keys."""
    keys = {setting.partition("=")[0] for setting in more}
    words = ["llmtrain", "train", *(word for preset in presets or () for word in ("--preset", preset))]
    words += ["--devices", str(devices)] if devices else []
    return shlex.join([*words, *(item for item in overrides or () if item.partition("=")[0] not in keys), *more])
