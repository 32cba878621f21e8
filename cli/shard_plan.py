"""llmtrain shard-plan"""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.console import Console

from llmtrain.cli.mesh_view import report_tensors
from llmtrain.cli.options import Devices, DryRun, Hosts, Json, Overrides, Presets, print_config, show_plan
from llmtrain.cli.output import make_console
from llmtrain.cli.plan_view import host_reads
from llmtrain.trainer.plan import Plan
from llmtrain.trainer.sharding_check import check_sharding
from llmtrain.trainer.tensors import describe_activations, describe_weights

Files = Annotated[
    int | None, typer.Option(min=1, max=1_000_000, help="Plan for this many files of equal size, without data.")
]
Tensors = Annotated[bool, typer.Option("--tensors", help="Also show how each weight and main activation is sharded.")]


def shard_plan(
    overrides: Overrides = None,
    presets: Presets = None,
    files: Files = None,
    hosts: Hosts = 1,
    devices: Devices = None,
    tensors: Tensors = False,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Show the mesh, the rows that each host reads, and how the weights are sharded."""
    console = make_console(stderr=as_json)
    imagined = not devices and bool(files or hosts > 1)
    plan = show_plan(console, presets, overrides, devices, hosts, files, imagined)
    if dry_run:
        print_config(console, plan)
    report: dict[str, Any] = {"mesh": dict(plan.layout.mesh), "hosts": host_reads(plan, files)}
    if schedule := plan.schedule:
        report["pipeline"] = {**asdict(schedule), "slots": schedule.slots(), "idle_share": schedule.idle_share}
    if tensors or not (files or imagined):  # a question about rows alone need not wait for JAX to load
        report |= _check_tensors(console, plan, show=tensors)
    if as_json:
        print(json.dumps(report))


def _check_tensors(console: Console, plan: Plan, show: bool) -> dict[str, Any]:
    from llmtrain.models.decoder import Decoder
    from llmtrain.models.weights import named_variables

    variables = named_variables(Decoder(plan.config.model))
    check_sharding(plan, variables)
    return report_tensors(console, plan, describe_weights(plan, variables), describe_activations(plan)) if show else {}
