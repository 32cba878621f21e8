"""llmtrain shard-plan"""

import json
from typing import Annotated, Any

import typer

from llmtrain.cli.options import Devices, DryRun, Hosts, Json, Overrides, Presets, print_config, show_plan
from llmtrain.cli.output import make_console, say
from llmtrain.cli.plan_view import describe_tensors, host_reads, print_tensors

Files = Annotated[
    int | None, typer.Option(min=1, max=1_000_000, help="Plan for this many files of equal size, without data.")
]
Tensors = Annotated[bool, typer.Option("--tensors", help="Also show how each weight is sharded.")]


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
    # A cluster that is only described has one device a host unless told otherwise.
    plan = show_plan(console, presets, overrides, devices or (hosts if files or hosts > 1 else None), hosts, files)
    if fault := plan.batch_fault():
        say(console, f"To train on this mesh: {fault}", "yellow")
    if dry_run:
        print_config(console, plan)
    report: dict[str, Any] = {"mesh": dict(plan.layout.mesh), "hosts": host_reads(plan, files)}
    if tensors:
        from llmtrain.models.decoder import Decoder
        from llmtrain.models.weights import named_variables

        report["tensors"] = describe_tensors(plan.layout, named_variables(Decoder(plan.config.model)))
        print_tensors(console, report["tensors"])
    if as_json:
        print(json.dumps(report))
