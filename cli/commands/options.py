"""The options that the commands share, and the step from them to a printed plan."""

import json
import math
from typing import Annotated

import typer
from rich.console import Console

from llmtrain.cli.output import plural, say
from llmtrain.cli.views.data import print_data_briefly, print_row_plan, shown_indexing
from llmtrain.cli.views.layouts import fitting_sizes
from llmtrain.cli.views.mesh import print_mesh, print_mesh_briefly
from llmtrain.data.index import Team
from llmtrain.presets.hardware import MAX_DEVICES, find_topology
from llmtrain.presets.layout import fewest_devices
from llmtrain.trainer.plan.plan import Plan, Purpose, make_plan
from llmtrain.trainer.plan.settings import resolve_config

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


def show_plan(
    console: Console,
    presets: list[str] | None,
    overrides: list[str] | None,
    devices: int | None,
    hosts: int = 1,
    files: int | None = None,
    imagined: bool = False,
    purpose: Purpose = "inspect",
    team: Team | None = None,
) -> Plan:
    """Plans for a number of `devices` without starting them, for the least `imagined` cluster, or for this machine."""
    config = resolve_config(presets or (), overrides or ())
    fewest, kind = fewest_devices(config), "device"
    if not devices and imagined:
        devices = math.lcm(hosts, fewest)
    elif not devices:
        from llmtrain.trainer.runtime.devices import local_devices

        devices, kind = local_devices(math.lcm(hosts, fewest))
        if kind == "cpu" and devices > hosts:
            say(console, f"This machine has no accelerator: simulating {devices} devices on its CPU.", "yellow")
        if chosen := fitting_sizes(console, config, presets or (), overrides or (), find_topology(kind, devices)):
            config = resolve_config(presets or (), [*(overrides or ()), *chosen])
        kind += " device"
    with shown_indexing(console, team) as indexing:
        plan = make_plan(config, devices, hosts, purpose, indexing)
    if purpose == "train":
        print_mesh_briefly(console, plan, plural(devices, kind))
        print_data_briefly(console, plan)
    else:
        print_mesh(console, plan, plural(devices, kind))
        print_row_plan(console, plan, files)
    return plan


def print_config(console: Console, plan: Plan, as_json: bool = False) -> None:
    import yaml

    settings = plan.config.model_dump(mode="json")
    console.out("# Resolved config\n" + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=120))
    if as_json:
        print(json.dumps({"mesh": dict(plan.layout.mesh), "config": settings}))
