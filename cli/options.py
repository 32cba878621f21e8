"""The options that the commands share, and the step from them to a printed plan."""

import math
import shlex
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from llmtrain.cli.mesh_view import print_mesh
from llmtrain.cli.output import plural, say
from llmtrain.cli.plan_view import print_job, print_row_plan
from llmtrain.presets.errors import UserError
from llmtrain.presets.layout import DeviceCountError, fewest_devices, sizes_that_fit
from llmtrain.trainer.plan import Plan, make_plan, resolve_config

if TYPE_CHECKING:
    from llmtrain.trainer.step import Trainer

MAX_DEVICES = 65_536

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
Hosts = Annotated[int, typer.Option(min=1, max=MAX_DEVICES, help="Plan for this many hosts.")]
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
) -> Plan:
    """Plans for a number of `devices` without starting them, for the least `imagined` cluster, or for this machine."""
    config = resolve_config(presets or (), overrides or ())
    fewest, kind = fewest_devices(config), "device"
    if not devices and imagined:
        devices = math.lcm(hosts, fewest)
    elif not devices:
        from llmtrain.trainer.devices import local_devices

        devices, kind = local_devices(fewest)
        if kind == "cpu" and devices > 1:
            say(console, f"This machine has no accelerator: simulating {devices} devices on its CPU.", "yellow")
        kind += " device"
    try:
        plan = make_plan(config, devices, hosts)
    except DeviceCountError as error:
        here = command_line(presets, overrides, None if kind != "device" else devices, *sizes_that_fit(config, devices))
        simulated = command_line(presets, overrides, fewest)
        advice = f"On these devices, this works:\n  {here}\nThis simulates the mesh as it is:\n  {simulated}"
        raise UserError(f"{error}\n{advice}") from None
    print_mesh(console, plan, plural(devices, kind))
    print_row_plan(console, plan, files)
    return plan


def command_line(presets: list[str] | None, overrides: list[str] | None, devices: int | None, *more: str) -> str:
    """The same training job, with `more` settings in place of any for the same keys."""
    keys = {setting.partition("=")[0] for setting in more}
    words = ["llmtrain", "train", *(word for preset in presets or () for word in ("--preset", preset))]
    words += ["--devices", str(devices)] if devices else []
    return shlex.join([*words, *(item for item in overrides or () if item.partition("=")[0] not in keys), *more])


def print_config(console: Console, plan: Plan) -> None:
    import yaml

    settings = plan.config.model_dump(mode="json")
    console.out("# Resolved config\n" + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=120))


def build_trainer(console: Console, plan: Plan, simulate: bool) -> "Trainer":
    from llmtrain.trainer.devices import simulate_devices
    from llmtrain.trainer.step import Trainer

    if simulate:
        simulate_devices(plan.layout.devices)
    trainer = Trainer(plan)
    print_job(console, trainer)
    return trainer
