"""Opens a run or a Hugging Face model on the devices, for `evaluate` and `generate`."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from llmtrain.data.index import Indexing
from llmtrain.presets.errors import UserError
from llmtrain.presets.hardware import MAX_DEVICES
from llmtrain.presets.layout import fewest_devices
from llmtrain.trainer.api.arguments import Cluster, PathLike, SettingsLike, as_list, as_overrides, check_count
from llmtrain.trainer.api.observer import Observer
from llmtrain.trainer.cluster.job import joined
from llmtrain.trainer.plan.downloads import download_tokenizer, download_weights, first_host_first
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.settings import resolve_run
from llmtrain.trainer.runtime.compile_cache import use_compile_cache
from llmtrain.trainer.saved.saved_model import SavedModel
from llmtrain.trainer.store.run_reference import find_run

if TYPE_CHECKING:
    from llmtrain.trainer.step import Trainer

MakePlan = Callable[[SavedModel, int, int, Indexing], Plan]  # for so many devices and hosts


@contextmanager
def opened(
    source: PathLike,
    settings: SettingsLike,
    presets: PathLike | Iterable[PathLike],
    make_plan: MakePlan,
    devices: int | None,
    cluster: Cluster | None,
    observer: Observer,
) -> Iterator[tuple[SavedModel, "Trainer"]]:
    """Joins the job if there is one. No weight has been read yet."""
    if devices is not None:
        check_count("devices", devices, 1, MAX_DEVICES)
    presets, overrides, cluster = as_list(presets), as_overrides(settings), cluster or Cluster()
    open_model = partial(SavedModel.open, os.fspath(source), presets, overrides)
    # A hub model is opened only after joining, so that the first host alone asks the hub.
    run = open_model().config.run if find_run(os.fspath(source)) else resolve_run(presets, overrides)

    from llmtrain.trainer.runtime.devices import local_devices, simulate_devices
    from llmtrain.trainer.step import Trainer

    with joined(cluster.place(), run.timeout, simulate=bool(devices), reporter=observer) as hosts:
        if cluster.hosts not in (None, hosts.count):
            raise UserError(
                f"--hosts {cluster.hosts} needs --coordinator and --host-id. Under a scheduler, leave it out."
            )
        observer.joined(hosts)
        saved = first_host_first(hosts, open_model)
        saved = replace(saved, step=hosts.from_first(saved.step))  # a run in training may have saved meanwhile
        download_tokenizer(hosts, saved.config)
        download_weights(hosts, saved.weights)
        use_compile_cache(run.compile_cache)
        if devices:
            simulate_devices(devices)
        count, kind = local_devices(devices or math.lcm(hosts.count, fewest_devices(saved.config)))
        with observer.planning(hosts) as indexing:
            plan = make_plan(saved, devices or count, hosts.count, indexing)
        observer.opened(saved, plan, devices or count, kind)
        trainer = Trainer(plan)
        observer.built(trainer)
        yield saved, trainer
