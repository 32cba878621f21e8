"""llmtrain train"""

import math
import shlex
import sys
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from llmtrain.cli.commands.options import MAX_DEVICES, Devices, DryRun, Overrides, Presets, print_config, show_plan
from llmtrain.cli.hosts import find_place, joined, launch
from llmtrain.cli.output import make_console, say
from llmtrain.cli.views.job import print_job
from llmtrain.cli.views.run import print_end, print_start
from llmtrain.presets.errors import Diverged, UserError
from llmtrain.presets.layout import DeviceCountError
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.cluster.join import Address
from llmtrain.trainer.cluster.launcher import die_with_launcher, move_output_to
from llmtrain.trainer.cluster.watchdog import SLOW_WORK_TIMEOUTS
from llmtrain.trainer.plan.agreement import check_same_job
from llmtrain.trainer.plan.downloads import download_tokenizer, first_host_first
from llmtrain.trainer.plan.plan import Plan, default_rate
from llmtrain.trainer.plan.settings import resolve_config, resolve_run
from llmtrain.trainer.runtime.compile_cache import use_compile_cache
from llmtrain.trainer.store.record import check_resume
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import Checkpoint

if TYPE_CHECKING:
    from llmtrain.trainer.loop import Run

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
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Join a job by hand: host 0's address, and a free port there.")
]
HostId = Annotated[int | None, typer.Option(min=0, help="This host's number from 0, with --coordinator.")]
Launched = Annotated[bool, typer.Option("--launched", hidden=True)]


@dataclass(frozen=True)
class Command:
    """The job as it was typed, without what holds for one launch only."""

    presets: list[str]
    overrides: list[str]
    devices: int | None
    hosts: int | None
    restarts: int

    def setting(self, *more: str) -> "Command":
        keys = {setting.partition("=")[0] for setting in more}
        return replace(
            self, overrides=[*(item for item in self.overrides if item.partition("=")[0] not in keys), *more]
        )

    def words(self) -> list[str]:
        words = ["train", *(word for preset in self.presets for word in ("--preset", preset))]
        for option in ("devices", "hosts", "restarts"):
            words += [f"--{option}", str(value)] if (value := getattr(self, option)) else []
        for setting in self.overrides:
            key, _, value = setting.partition("=")
            words += ["--from", value] if key == "run.parent" else [setting]
        return words

    def __str__(self) -> str:
        return shlex.join(["llmtrain", *self.words()])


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
    console = make_console()
    command = Command(presets or [], overrides or [], devices, hosts, restarts)
    if parent is not None:
        command = command.setting(f"run.parent={RunFolder(parent).path}")  # absolute, so never read as YAML
    place = find_place(hosts, coordinator, host_id)
    run = resolve_run(command.presets, command.overrides)
    if parent is not None:  # every host, and every relaunch, then takes the same step
        command = command.setting(f"run.parent={run.parent}")
    if place and restarts and not launched:
        raise UserError(
            "--restarts relaunches local jobs only. In a cluster, have the scheduler run the command again."
        )
    if place and not launched:
        command = replace(command, hosts=None)  # on its own, --hosts would start local processes
    if not place and not dry_run and ((hosts or 1) > 1 or restarts):
        config = resolve_config(command.presets, command.overrides)
        folder = RunFolder(run.dir) if run.dir else RunFolder.new(config.model.name)
        _launch(console, command.setting(f"run.dir={folder.path}"), folder, stop_at)

    with joined(place, run.timeout, simulate=bool(devices), launched=launched) as job:
        job.patience = SLOW_WORK_TIMEOUTS * run.timeout
        if place and hosts and hosts != job.count:
            raise UserError(f"The scheduler started {job.count} hosts, not {hosts}. Leave --hosts out.")
        console.quiet = not (job.is_first or launched)
        download_tokenizer(job, first_host_first(job, lambda: resolve_config(command.presets, command.overrides)))
        plan = _show_plan(console, command, job.count if place else hosts or 1, job)
        if not dry_run:
            use_compile_cache(run.compile_cache)
        check_same_job(plan, stop_at, job)
        code = _train(console, command, plan, job, stop_at, dry_run, launched)
    raise typer.Exit(code)


def _launch(console: Console, command: Command, folder: RunFolder, stop_at: int | None) -> None:
    def host_command(address: Address) -> list[str]:
        words = replace(command, hosts=address.hosts).words()
        words += ["--coordinator", address.coordinator, "--host-id", str(address.host_id), "--launched"]
        return [
            sys.executable,
            "-P",
            "-m",
            "llmtrain.cli.launch",
            *words,
            *(["--stop-at", str(stop_at)] * bool(stop_at)),
        ]

    launch(console, host_command, command.hosts or 1, command.restarts, folder, str(command))


def _show_plan(console: Console, command: Command, hosts: int, job: Hosts) -> Plan:
    try:
        return show_plan(console, command.presets, command.overrides, command.devices, hosts, purpose="train", team=job)
    except DeviceCountError as error:
        here, simulated = command.setting(*error.fitting), replace(command, devices=math.lcm(error.fewest, hosts))
        raise UserError(f"{error}\nOn these devices:\n  {here}\nSimulated, as it is:\n  {simulated}") from None


def _train(
    console: Console, command: Command, plan: Plan, hosts: Hosts, stop_at: int | None, dry_run: bool, launched: bool
) -> int:
    from llmtrain.trainer.runtime.devices import simulate_devices
    from llmtrain.trainer.step import Trainer

    config = plan.config
    if command.devices:
        simulate_devices(command.devices)
    trainer = Trainer(plan)
    print_job(console, trainer)
    if dry_run:
        print_config(console, plan)
        changes = check_resume(
            RunFolder(config.run.dir) if config.run.dir else RunFolder.new(config.model.name), plan.record()
        )
        for change in changes:
            say(console, f"Would change {change}", "yellow")
        return 0

    from llmtrain.cli.views.progress import show_training, with_lines
    from llmtrain.trainer.loop import open_run

    folder = RunFolder(config.run.dir or hosts.from_first(str(RunFolder.new(config.model.name).path)))
    resume = f"Resume with: {command.setting(f'run.dir={folder.path}')}"
    if hosts.count > 1 and not launched:
        resume = f"Launch the hosts as before.\n{resume}"
    with open_run(trainer, folder, hosts) as run:
        if launched:
            move_output_to(folder.local / "logs" / f"host-{hosts.index}.log", display=hosts.is_first)
        print_start(console, run)
        if not config.run.dir or (launched and not run.step):
            say(console, resume)
        if not plan.validation:
            say(console, "Set data.eval_path to get a validation loss.", "dim")
        try:
            with closing(run.train(stop_at)) as steps:
                total = plan.length.steps
                shown = with_lines(make_console(stderr=True), steps, total) if launched and hosts.is_first else steps
                show_training(console, shown, run.step, total, earlier=folder.metrics)
        except Diverged as error:
            raise Diverged(f"{error}\n{_rollback(command, run)}") from None
    print_end(console, run, resume)
    return 128 + run.stop_signal if run.stop_signal and not run.is_finished else 0


def _rollback(command: Command, run: "Run") -> str:
    path, step = run.folder.path, run.sound_step
    rate = min((run.config.optimizer.learning_rate or 0) / 2, default_rate(run.config.model))
    command = command.setting(f"optimizer.learning_rate={rate:.3g}")
    if step is None and not run.first_step:
        return f"There is no sound checkpoint. To start again at a lower rate:\n  {command.setting(f'run.dir={path}')}"
    folders = (RunFolder(f"{path}-{number}") for number in count(2))
    command = command.setting(f"run.dir={next(each for each in folders if not each.is_run()).path}")
    if step is None:
        return f"No checkpoint of {path} is sound. Begin anew at a lower rate, with its settings and another run.dir."
    command = command.setting(f"run.parent={Checkpoint(str(path), step)}")
    return f"The last sound checkpoint is of step {step:,}. To go on from it at a lower rate:\n  {command}"
