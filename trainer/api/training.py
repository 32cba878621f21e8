"""train"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from llmtrain.presets.errors import UserError
from llmtrain.presets.hardware import MAX_DEVICES
from llmtrain.trainer.api.arguments import Cluster, PathLike, SettingsLike, as_list, as_overrides, check_count
from llmtrain.trainer.api.observer import Observer
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.cluster.job import joined
from llmtrain.trainer.cluster.watchdog import SLOW_WORK_TIMEOUTS
from llmtrain.trainer.metrics import Metrics, OnStep
from llmtrain.trainer.plan.agreement import check_same_job
from llmtrain.trainer.plan.downloads import download_tokenizer, first_host_first
from llmtrain.trainer.plan.plan import Plan, make_plan
from llmtrain.trainer.plan.run_length import MAX_STEPS
from llmtrain.trainer.plan.settings import resolve_config, resolve_run
from llmtrain.trainer.planner.choose import size_for_machine
from llmtrain.trainer.runtime.compile_cache import use_compile_cache
from llmtrain.trainer.store.record import check_resume
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import Checkpoint

if TYPE_CHECKING:
    from llmtrain.trainer.objectives import Objective
    from llmtrain.trainer.step import Trainer


@dataclass(frozen=True)
class Training:
    """How a call of `train` ended."""

    run: str  # the run's folder
    step: int  # steps finished, those of earlier calls included
    checkpoint: str | None  # the newest, as RUN@STEP
    finished: bool  # false if it was stopped with steps left
    stop_signal: int | None
    metrics: Metrics  # of the last step, or empty if this call took none


def train(
    settings: SettingsLike = (),
    *,
    presets: PathLike | Iterable[PathLike] = (),
    parent: PathLike | None = None,
    stop_at: int | None = None,
    objective: "Objective | None" = None,
    on_step: OnStep | None = None,
    devices: int | None = None,
    cluster: Cluster | None = None,
    observer: Observer | None = None,
) -> Training:
    """Trains a model, or resumes the one in `run.dir`.

    Args:
        settings: Keys and values that win over the presets, as {"train.steps": 100} or ["train.steps=100"].
        presets: Names of shipped presets, or YAML files. Later ones win.
        parent: RUN or RUN@STEP, from which a new phase begins.
        stop_at: The step after which to save and return. The schedule stays the same.
        objective: What to minimise, in place of the next token's cross-entropy.
        on_step: Called with each step's metrics, on every host. If it raises StopTraining, the run is saved and this
            call returns. After any other error, the run is saved and the error is raised.
        devices: Simulates this many CPU devices.
        cluster: This process's place in a job that was started by hand.
        observer: Told of the job's progress.

    Raises:
        UserError: For bad settings, data or folders.
        Diverged: With the last sound checkpoint in its `checkpoint`.

    In a job of several hosts nothing is raised. An error ends every host's process, with the command's exit code.
    """
    if stop_at is not None:
        check_count("stop_at", stop_at, 1, MAX_STEPS)
    observer, overrides = observer or Observer(), as_overrides(settings)
    if parent is not None:
        overrides.append(f"run.parent={RunFolder(os.fspath(parent)).path}")
    job = _Job(as_list(presets), overrides, devices, cluster or Cluster(), stop_at, objective, observer)
    with _prepared(job, dry_run=False) as (trainer, hosts):
        from llmtrain.trainer.loop import train_steps
        from llmtrain.trainer.run import open_run

        last_metrics: Metrics = {}
        folder = _folder_of(trainer.plan)
        if not trainer.config.run.dir:  # each host has made up a name of its own
            folder = RunFolder(hosts.from_first(str(folder.path)))
        with open_run(trainer, folder, hosts, observer.owns_the_terminal) as run, observer.training(run) as show:

            def after_step(metrics: Metrics) -> None:
                nonlocal last_metrics
                last_metrics = metrics
                show(metrics)
                if on_step:
                    on_step(dict(metrics))

            train_steps(run, stop_at, after_step)
        observer.trained(run)
    checkpoint = str(Checkpoint(str(folder.path), run.step)) if run.has_checkpoint else None
    return Training(str(folder.path), run.step, checkpoint, run.is_finished, run.feed.stop_signal, last_metrics)


def rehearse(
    presets: list[str], overrides: list[str], devices: int | None, cluster: Cluster, observer: Observer
) -> tuple[Plan, list[str]]:
    """Makes every check of `train`, and writes nothing. Returns the plan, and what a resume would change."""
    job = _Job(presets, overrides, devices, cluster, stop_at=None, objective=None, observer=observer)
    with _prepared(job, dry_run=True) as (trainer, _):
        return trainer.plan, check_resume(_folder_of(trainer.plan), trainer.plan.record())


@dataclass(frozen=True)
class _Job:
    presets: list[str]
    overrides: list[str]
    devices: int | None
    cluster: Cluster
    stop_at: int | None
    objective: "Objective | None"
    observer: Observer


@contextmanager
def _prepared(job: _Job, dry_run: bool) -> Iterator[tuple["Trainer", Hosts]]:
    """Joins the other hosts, makes the plan, and lays the model out on the devices."""
    if job.devices is not None:
        check_count("devices", job.devices, 1, MAX_DEVICES)
    observer, place, asked_hosts = job.observer, job.cluster.place(), job.cluster.hosts
    if not place and not dry_run and asked_hosts not in (None, 1):
        raise UserError("Only the command starts local hosts. Give the cluster a coordinator and a host_id as well.")
    run = resolve_run(job.presets, job.overrides)
    # The parent may save meanwhile, so its step is fixed here.
    overrides = [*job.overrides, f"run.parent={run.parent}"] if run.parent else job.overrides

    with joined(place, run.timeout, simulate=bool(job.devices), reporter=observer) as hosts:
        hosts.patience = SLOW_WORK_TIMEOUTS * run.timeout
        if place and asked_hosts not in (None, hosts.count):
            raise UserError(f"The scheduler started {hosts.count} hosts, not {asked_hosts}. Leave --hosts out.")
        observer.joined(hosts)
        download_tokenizer(hosts, first_host_first(hosts, lambda: resolve_config(job.presets, overrides)))
        host_count = hosts.count if place else asked_hosts or 1
        with observer.planning(hosts) as indexing:
            sized = size_for_machine(job.presets, overrides, job.devices, host_count, observer.note)
            plan = make_plan(sized.config, sized.devices, host_count, "train", indexing)
        plan = replace(plan, objective=_name_of(job.objective))
        observer.planned(plan, sized.device_kind)
        if not dry_run:
            use_compile_cache(run.compile_cache)
        check_same_job(plan, job.stop_at, hosts)

        from llmtrain.trainer.runtime.devices import simulate_devices
        from llmtrain.trainer.step import Trainer

        if job.devices:
            simulate_devices(job.devices)
        trainer = Trainer(plan, objective=job.objective)
        observer.built(trainer)
        yield trainer, hosts


def _folder_of(plan: Plan) -> RunFolder:
    return RunFolder(plan.config.run.dir) if plan.config.run.dir else RunFolder.new(plan.config.model.name)


def _name_of(objective: "Objective | None") -> str | None:
    """What the record keeps of a user's objective, so that a resume without it is refused."""
    if objective is None:
        return None
    if isinstance(objective, partial):  # its plain arguments, such as a weight, are part of what it minimises
        arguments = sorted(objective.keywords.items())
        plain = [f"{name}={value!r}" for name, value in arguments if isinstance(value, int | float | str)]
        return f"{_name_of(objective.func)}({', '.join(plain)})"
    return getattr(objective, "__name__", type(objective).__name__)
