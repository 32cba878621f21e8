"""The options that the commands share, and the step from them to a printed plan."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from llmtrain.cli.plan_view import plural, print_job, print_plan
from llmtrain.presets.errors import UserError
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
) -> Plan:
    """Plans for a number of `devices` without starting them, or else for this machine's."""
    config = resolve_config(presets or (), overrides or ())
    if devices:
        hardware = plural(devices, "device")
    else:
        from llmtrain.trainer.devices import local_devices

        devices, kind = local_devices()
        hardware = plural(devices, f"{kind} device")
    plan = make_plan(config, devices, hosts)
    print_plan(console, plan, hardware, files)
    return plan


def print_config(console: Console, plan: Plan) -> None:
    import yaml

    settings = plan.config.model_dump(mode="json")
    console.out("# Resolved config\n" + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=120))


def build_trainer(console: Console, plan: Plan, simulate: bool) -> "Trainer":
    if fault := plan.batch_fault():
        raise UserError(fault)
    from llmtrain.trainer.devices import simulate_devices
    from llmtrain.trainer.step import Trainer

    if simulate:
        simulate_devices(plan.layout.devices)
    trainer = Trainer(plan.config, plan.layout)
    print_job(console, trainer)
    return trainer
