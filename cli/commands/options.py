"""The options that the commands share, and the step from them to a printed plan."""

import json
import math
from functools import partial
from typing import Annotated

import typer
from rich.console import Console

from llmtrain.cli.output import plural, warn
from llmtrain.cli.views.data import print_row_plan, shown_indexing
from llmtrain.cli.views.mesh import print_mesh
from llmtrain.presets.hardware import MAX_DEVICES
from llmtrain.presets.layout import fewest_devices
from llmtrain.trainer.plan.plan import Plan, make_plan
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.planner.choose import size_for_machine

Presets = Annotated[
    list[str] | None,
    typer.Option(
        "--preset",
        metavar="NAME|PATH",
        help="A shipped preset or a YAML file. Repeat it to stack them; later ones win.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that win over every preset, such as train.steps=100."),
]
Devices = Annotated[int | None, typer.Option(min=1, max=MAX_DEVICES, help="Simulate this many CPU devices.")]
PlannedHosts = Annotated[int, typer.Option(min=1, max=MAX_DEVICES, help="Plan for this many hosts.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan and the resolved config, and stop.")]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Join a job by hand: host 0's address, and a free port there.")
]
HostId = Annotated[int | None, typer.Option(min=0, help="This host's number from 0, with --coordinator.")]


def show_plan(
    console: Console,
    presets: list[str] | None,
    overrides: list[str] | None,
    devices: int | None,
    hosts: int = 1,
    files: int | None = None,
    imagined: bool = False,
) -> Plan:
    """Plans for a number of `devices` without starting them, for the least `imagined` cluster, or for this machine."""
    presets, overrides = presets or [], overrides or []
    if imagined and not devices:
        devices = math.lcm(hosts, fewest_devices(resolve_config(presets, overrides)))
    sized = size_for_machine(presets, overrides, devices, hosts, partial(warn, console))
    with shown_indexing(console) as indexing:
        plan = make_plan(sized.config, sized.devices, hosts, "inspect", indexing)
    print_mesh(console, plan, plural(sized.devices, f"{sized.device_kind} device" if sized.device_kind else "device"))
    print_row_plan(console, plan, files)
    return plan


def print_config(console: Console, plan: Plan, as_json: bool = False) -> None:
    import yaml

    settings = plan.config.model_dump(mode="json")
    console.out("# Resolved config\n" + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=120))
    if as_json:
        print(json.dumps({"mesh": dict(plan.layout.mesh), "config": settings}))
