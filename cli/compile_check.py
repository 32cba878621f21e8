"""llmtrain compile-check"""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from rich import filesize

from llmtrain.cli.options import MAX_DEVICES, DryRun, Json, Overrides, Presets, build_trainer, print_config, show_plan
from llmtrain.cli.output import DID_NOT_COMPILE, DOES_NOT_FIT, MEMORY_ADVICE, fail, make_console, say
from llmtrain.presets.errors import UserError

Topology = Annotated[
    str | None, typer.Option(metavar="cpu:N", help="Compile for N simulated CPU devices, not for this machine's.")
]


def compile_check(
    overrides: Overrides = None,
    presets: Presets = None,
    topology: Topology = None,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Compile the training step without allocating weights, and report whether it fits."""
    console = make_console(stderr=as_json)
    plan = show_plan(console, presets, overrides, _simulated_devices(topology) if topology else None)
    trainer = build_trainer(console, plan, simulate=bool(topology))
    if dry_run:
        return print_config(console, plan)

    from llmtrain.trainer.compile_check import check_compile

    report = check_compile(trainer)
    if as_json:
        print(json.dumps({"results": [{"preset": "+".join(presets or ["default"]), **asdict(report)}]}))
    if not report.ok:
        fail(f"The step did not compile for {report.topology}: {report.error}", DID_NOT_COMPILE)
    peak, state, capacity = (
        filesize.decimal(size or 0)
        for size in (report.peak_bytes_per_device, report.state_bytes_per_device, report.capacity_bytes_per_device)
    )
    say(console, f"Compiled for {report.topology} by XLA's {report.backend} backend in {report.compile_seconds:.1f} s.")
    say(console, f"Peak memory on a device: {peak} of {capacity}. Weights and optimizer state take {state} of it.")
    if not report.fits:
        fail(f"The job does not fit. {MEMORY_ADVICE}", DOES_NOT_FIT)
    say(console, "The job fits.", "green")


def _simulated_devices(topology: str) -> int:
    kind, _, count = topology.lower().partition(":")
    if kind != "cpu" or not count.isdecimal() or not 1 <= int(count[:9]) <= MAX_DEVICES:
        raise UserError(
            f"--topology {topology} is not supported. Give cpu:N, or leave it out for this machine's devices."
        )
    return int(count)
