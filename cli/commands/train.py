"""llmtrain train"""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from llmtrain import trainer
from llmtrain.cli.commands.local_job import launch
from llmtrain.cli.commands.options import Coordinator, Devices, DryRun, HostId, Overrides, Presets, print_config
from llmtrain.cli.output import make_console
from llmtrain.cli.train_command import TrainCommand
from llmtrain.cli.views.training import TrainingObserver
from llmtrain.presets.errors import UserError
from llmtrain.presets.hardware import MAX_DEVICES
from llmtrain.trainer.api.arguments import Cluster
from llmtrain.trainer.api.training import rehearse
from llmtrain.trainer.cluster.join import Address
from llmtrain.trainer.cluster.launcher import die_with_launcher
from llmtrain.trainer.plan.settings import resolve_config, resolve_run
from llmtrain.trainer.store.run_folder import RunFolder

StopAt = Annotated[
    int | None, typer.Option(min=1, metavar="STEP", help="Save and exit after this step. The schedule stays the same.")
]
From = Annotated[
    str | None,
    typer.Option(
        "--from", metavar="RUN[@STEP]", help="Begin a new phase from this run's weights, optimizer and data position."
    ),
]
HostCount = Annotated[
    int | None,
    typer.Option(min=1, max=MAX_DEVICES, help="Start this many local processes. In a cluster, the job's size."),
]
Restarts = Annotated[int, typer.Option(min=0, help="Relaunch a local job this often after it loses a process.")]
Launched = Annotated[bool, typer.Option("--launched", hidden=True)]


def train(
    overrides: Overrides = None,
    presets: Presets = None,
    parent: From = None,
    devices: Devices = None,
    hosts: HostCount = None,
    stop_at: StopAt = None,
    restarts: Restarts = 0,
    coordinator: Coordinator = None,
    host_id: HostId = None,
    dry_run: DryRun = False,
    launched: Launched = False,
) -> None:
    """Train a model, or resume the one in run.dir. Started by a cluster's scheduler, it joins that job."""
    if launched:
        die_with_launcher()
    command = TrainCommand(presets or [], overrides or [], devices, hosts, restarts)
    cluster = Cluster(hosts, coordinator, host_id)
    is_in_a_job = cluster.place() is not None
    if parent is not None:
        command = command.with_settings(f"run.parent={RunFolder(parent).path}")  # absolute, so never read as YAML
        # With its step filled in, every host and every relaunch takes the same checkpoint.
        command = command.with_settings(f"run.parent={resolve_run(command.presets, command.overrides).parent}")
    if is_in_a_job and not launched:
        if restarts:
            raise UserError(
                "--restarts relaunches local jobs only. In a cluster, have the scheduler run the command again."
            )
        command = replace(command, hosts=None)  # in the advice to resume, --hosts alone would start local processes
    if not is_in_a_job and not dry_run and ((hosts or 1) > 1 or restarts):
        _launch_local_hosts(command, stop_at)

    observer = TrainingObserver(command, launched)
    if dry_run:
        plan, changes = rehearse(command.presets, command.overrides, devices, cluster, observer)
        print_config(observer.console, plan)
        for change in changes:
            observer.note(f"Would change {change}")
        return
    result = trainer.train(
        command.overrides, presets=command.presets, stop_at=stop_at, devices=devices, cluster=cluster, observer=observer
    )
    if result.stop_signal and not result.finished:
        raise typer.Exit(128 + result.stop_signal)


def _launch_local_hosts(command: TrainCommand, stop_at: int | None) -> None:
    """Each host runs this command again, with its place in the job. It ends this process when they have ended."""
    config = resolve_config(command.presets, command.overrides)
    folder = RunFolder(config.run.dir) if config.run.dir else RunFolder.new(config.model.name)
    command = command.with_settings(f"run.dir={folder.path}")

    def host_command(address: Address) -> list[str]:
        words = [sys.executable, "-P", "-m", "llmtrain.cli.launch", *replace(command, hosts=address.hosts).words()]
        words += ["--coordinator", address.coordinator, "--host-id", str(address.host_id), "--launched"]
        return [*words, "--stop-at", str(stop_at)] if stop_at else words

    launch(make_console(), host_command, command.hosts or 1, command.restarts, folder, str(command))
