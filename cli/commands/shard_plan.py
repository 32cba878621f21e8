"""llmtrain shard-plan"""

import json
from functools import partial
from typing import Annotated, Any

import typer
from rich.console import Console

from llmtrain.cli.commands.compile_check import Cluster
from llmtrain.cli.commands.options import (
    Devices,
    DryRun,
    Json,
    Overrides,
    PlannedHosts,
    Presets,
    print_config,
    show_plan,
)
from llmtrain.cli.output import fail, make_console, warn
from llmtrain.cli.views.data import data_report, host_reads
from llmtrain.cli.views.layouts import nothing_fits, suggest_layouts
from llmtrain.cli.views.mesh import pipeline_report, report_tensors
from llmtrain.presets.errors import UserError
from llmtrain.presets.failures import DOES_NOT_FIT
from llmtrain.presets.hardware import Topology, parse_topology
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.plan.sharding_check import check_sharding
from llmtrain.trainer.plan.tensors import describe_activations, describe_weights
from llmtrain.trainer.planner.choose import fitting_sizes, given_keys

Files = Annotated[
    int | None, typer.Option(min=1, max=1_000_000, help="Plan for this many files of equal size, without data.")
]
Tensors = Annotated[bool, typer.Option("--tensors", help="Also show how each weight and main activation is sharded.")]
Suggest = Annotated[bool, typer.Option("--suggest", help="Rank layouts for --topology by their estimated speed.")]


def shard_plan(
    overrides: Overrides = None,
    presets: Presets = None,
    files: Files = None,
    hosts: PlannedHosts = 1,
    devices: Devices = None,
    tensors: Tensors = False,
    suggest: Suggest = False,
    cluster: Cluster = None,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Show the mesh, the rows that each host reads, and how the weights are sharded; or find the best mesh."""
    console = make_console(stderr=as_json)
    topology = None if cluster is None else parse_topology(cluster)
    presets, overrides = presets or [], overrides or []
    if topology and devices not in (None, topology.devices):
        raise UserError(f"--devices {devices} and --topology {topology} disagree. Give one of them.")
    accelerators = topology if topology and topology.name != "cpu" else None
    devices = topology.devices if topology else devices
    report: dict[str, Any] = {}
    if suggest:
        if not accelerators:
            raise UserError("--suggest needs a cluster of accelerators, as in --topology h100:256.")
        report = _suggest(console, presets, overrides, accelerators, as_json)
        if not (tensors or files or hosts > 1 or dry_run):
            if as_json:
                print(json.dumps(report))
            return
        overrides += report["suggestions"][0]["overrides"]
    elif accelerators:
        config = resolve_config(presets, overrides)
        overrides += fitting_sizes(config, presets, overrides, accelerators, partial(warn, console))
    imagined = not devices and bool(files or hosts > 1)
    plan = show_plan(console, presets, overrides, devices, hosts, files, imagined)
    if dry_run:
        print_config(console, plan)
        report["config"] = plan.config.model_dump(mode="json")
    if as_json:
        report |= {"mesh": dict(plan.layout.mesh), "hosts": host_reads(plan, files), "data": data_report(plan)}
    if schedule := plan.schedule:
        report["pipeline"] = pipeline_report(schedule)
    if tensors or not (files or imagined):  # a question about rows alone need not wait for JAX to load
        report |= _check_tensors(console, plan, show=tensors)
    if as_json:
        print(json.dumps(report))


def _suggest(
    console: Console, presets: list[str], overrides: list[str], topology: Topology, as_json: bool
) -> dict[str, Any]:
    config = resolve_config(presets, overrides)
    suggestions = suggest_layouts(console, config, given_keys(presets, overrides), topology)
    report = {"topology": str(topology), "mesh": suggestions[0]["mesh"], "suggestions": suggestions}
    if not suggestions[0]["fits"]:
        if as_json:
            print(json.dumps(report))
        fail(nothing_fits(suggestions[0]["peak_bytes_per_device"], topology), DOES_NOT_FIT)
    return report


def _check_tensors(console: Console, plan: Plan, show: bool) -> dict[str, Any]:
    from llmtrain.models.decoder import Decoder
    from llmtrain.models.weights import weights_of

    weights = weights_of(Decoder(plan.config.model))
    check_sharding(plan, weights)
    if not show:
        return {}
    return report_tensors(console, plan, describe_weights(plan, weights), describe_activations(plan))
