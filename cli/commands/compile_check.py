"""llmtrain compile-check"""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer
from rich import filesize
from rich.console import Console

from llmtrain.cli.commands.options import DryRun, Json, Overrides, Presets, print_config, show_plan
from llmtrain.cli.output import fail, make_console, say, warn
from llmtrain.cli.views.compile_report import print_report, print_summary
from llmtrain.cli.views.layouts import memory_advice
from llmtrain.cli.views.mesh import print_mesh
from llmtrain.presets.failures import DID_NOT_COMPILE, DOES_NOT_FIT, MEMORY_ADVICE
from llmtrain.presets.hardware import Topology, chips, find_topology, parse_topology
from llmtrain.presets.layout import DeviceCountError, fewest_devices, resolve_layout
from llmtrain.presets.preset_file import shipped_presets
from llmtrain.presets.schema import Config
from llmtrain.trainer.aot.compile_check import attached_devices, check_compile
from llmtrain.trainer.aot.report import CompileReport
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.plan.without_data import plan_without_data
from llmtrain.trainer.planner.choose import fitting_sizes

EVERY_MESH_ON = Topology("cpu", 8)

Cluster = Annotated[
    str | None,
    typer.Option(
        "--topology",
        metavar="KIND:N",
        help="N devices that need not be here: cpu, a100, h100, h200, b200, v4, v5e, v5p or v6e.",
    ),
]


def compile_check(
    overrides: Overrides = None,
    presets: Presets = None,
    cluster: Cluster = None,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Compile the training step without weights or data, and report whether it fits. Bare, check every mesh preset."""
    console = make_console(stderr=as_json)
    topology = None if cluster is None else parse_topology(cluster)
    presets, overrides = presets or [], overrides or []
    if not (presets or overrides or dry_run):
        return _check_every_mesh(console, topology or EVERY_MESH_ON, as_json)

    config, attached = resolve_config(presets, overrides), False
    if not topology:
        devices, kind = attached_devices(fewest_devices(config))
        topology = find_topology(kind, devices) or Topology(kind, devices)
        attached = kind != "cpu"
    known = topology if topology.name in chips() else None
    if chosen := fitting_sizes(config, presets, overrides, known, partial(warn, console)):
        config = resolve_config(presets, overrides + chosen)
    if dry_run:
        plan = show_plan(console, presets, overrides + chosen, topology.devices, topology.hosts)
        return print_config(console, plan, as_json)

    plan = plan_without_data(config, topology.devices, topology.hosts)
    print_mesh(console, plan, str(topology))
    for note in plan.notes:
        say(console, note, "yellow")
    report = check_compile(plan.config, topology, attached)
    if as_json:
        result = {"preset": "+".join(presets or ["default"]), "mesh": dict(plan.layout.mesh), "chosen": chosen}
        print(json.dumps({"results": [result | asdict(report)]}))
    if not report.ok:
        fail(f"The step did not compile for {topology}: {report.error}", DID_NOT_COMPILE)
    if report.memory:
        print_report(console, plan.config, report)
    if not report.fits:
        advice = memory_advice(config, plan, known, report.peak_bytes_per_device) if known else MEMORY_ADVICE
        fail(f"The job does not fit: {_shortfall(report)}. {advice}", DOES_NOT_FIT)
    is_estimate = "peak_bytes_per_device" in report.estimates
    say(console, "The job fits, by that estimate." if is_estimate else "The job fits.", "green")


def _shortfall(report: CompileReport) -> str:
    peak = filesize.decimal(report.peak_bytes_per_device or 0)
    capacity = filesize.decimal(report.capacity_bytes_per_device or 0)
    return report.error or f"it needs {peak} on a device that has {capacity}"


def _check_every_mesh(console: Console, topology: Topology, as_json: bool) -> None:
    configs = {name: _small_job(name, topology) for name in shipped_presets("meshes")}
    say(console, f"Compiling {len(configs)} meshes for {topology}.")
    pool = ThreadPoolExecutor(min(4, os.cpu_count() or 1))
    try:
        reports = dict(zip(configs, pool.map(lambda job: check_compile(job, topology), configs.values()), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
    if as_json:
        meshes = {name: dict(resolve_layout(config, topology.devices).mesh) for name, config in configs.items()}
        results = [{"preset": name, "mesh": meshes[name], "chosen": [], **asdict(reports[name])} for name in configs]
        print(json.dumps({"results": results}))
    print_summary(console, reports)
    if failed := [f"{name} did not compile: {report.error}" for name, report in reports.items() if not report.ok]:
        fail("\n".join(failed), DID_NOT_COMPILE)
    if large := [f"{name} does not fit: {_shortfall(each)}." for name, each in reports.items() if not each.fits]:
        fail("\n".join([*large, "Give a --topology with fewer devices."]), DOES_NOT_FIT)
    say(console, "Every mesh compiles and fits.", "green")


def _small_job(preset: str, topology: Topology) -> Config:
    """The preset with its default model, widened until it divides among the devices."""
    config = resolve_config([preset], [])
    model = config.model
    widths = {"width": model.width}
    if model.mla:
        widths |= {"mla.q_rank": model.mla.q_rank, "mla.kv_rank": model.mla.kv_rank}
    overrides = [f"model.{key}={math.lcm(size, topology.devices)}" for key, size in widths.items()]
    overrides.append(f"model.head_dim={model.head_size}")
    try:
        resolve_layout(config, topology.devices)
    except DeviceCountError as error:
        overrides += error.fitting
    return resolve_config([preset], overrides)
