"""Shows the planner's choices: as a ranking, and as advice for a job that does not fit."""

import math
from typing import TYPE_CHECKING, Any

from rich import filesize
from rich.console import Console

from llmtrain.cli.output import make_table, printable, say
from llmtrain.presets.errors import UserError
from llmtrain.presets.failures import MEMORY_ADVICE
from llmtrain.presets.hardware import Topology
from llmtrain.presets.schema import Config
from llmtrain.trainer.plan.plan import Plan

if TYPE_CHECKING:
    from llmtrain.trainer.planner.search import Candidate, Planner

SHOWN = 8
SHOWN_CAUSES = 3


def suggest_layouts(console: Console, config: Config, pinned: set[str], topology: Topology) -> list[dict[str, Any]]:
    """Prints the ranking, and returns it as JSON fields."""
    from llmtrain.trainer.planner.search import Planner

    planner = Planner(config, topology, pinned)
    topology.check_slices(math.prod(planner.config.dcn_parallelism.values()))
    ranked = planner.rank(SHOWN)
    ranked = [each for each in ranked if planner.fits(each)] or ranked[:1]  # if none fits, the leanest is shown
    train, capacity = planner.config.train, filesize.decimal(topology.chip.capacity)
    title = f"Estimates for {config.model.name} on {topology}, at {train.rows:,} x {train.seq_len:,} tokens a step"
    columns = "mesh", "microbatches", "grad_accum", "remat", f"memory of {capacity}", "step", "MFU", "where time goes"
    table = make_table(printable(title), "", *columns)
    suggestions = [_describe(planner, each) for each in ranked]
    for place, each in enumerate(suggestions, 1):
        causes = list(each["seconds"].items())[:SHOWN_CAUSES]
        table.add_row(
            str(place),
            printable(" ".join(f"{axis}={size}" for axis, size in each["mesh"].items() if size > 1)) or "one device",
            str(each["microbatches"] or ""),
            str(each["grad_accum"]),
            each["remat"],
            filesize.decimal(each["peak_bytes_per_device"]),
            f"{each['step_seconds']:.3g} s",
            f"{each['mfu']:.0%}",
            printable("\n".join(f"{time / each['step_seconds']:.0%} {cause}" for cause, time in causes)),
        )
    console.print(table)
    for place, each in enumerate(suggestions, 1):
        if each["fits"]:
            say(console, f"{place}: {' '.join(each['overrides'])}", "green" if place == 1 else "")
    return suggestions


def _describe(planner: "Planner", candidate: "Candidate") -> dict[str, Any]:
    plan, topology = candidate.plan, planner.topology
    seconds = dict(sorted(candidate.seconds.items(), key=lambda pair: -pair[1]))
    return {
        "overrides": planner.overrides(candidate),
        "mesh": dict(plan.layout.mesh),
        "microbatches": plan.schedule.microbatches if plan.schedule else None,
        "grad_accum": plan.config.train.grad_accum,
        "remat": plan.config.train.remat,
        "fits": planner.fits(candidate),
        "peak_bytes_per_device": candidate.peak_bytes,
        "step_seconds": candidate.step_seconds,
        "mfu": planner.model_flops() / (candidate.step_seconds * topology.devices * topology.chip.flops),
        "bound": next(iter(seconds)) if planner.fits(candidate) else "memory",
        "seconds": seconds,
    }


def nothing_fits(least_bytes: int, topology: Topology) -> str:
    least, capacity = map(filesize.decimal, (least_bytes, topology.chip.capacity))
    return (
        f"The leanest layout found for {topology} needs about {least} a device, which does not fit in {capacity} with "
        "a safe margin. Use more devices, or a smaller model or train.seq_len."
    )


def memory_advice(config: Config, plan: Plan, topology: Topology, peak_bytes: int | None) -> str:
    """What to change in a job that does not fit: on the same mesh if that can be done, and else on another."""
    from llmtrain.trainer.planner.search import Planner

    same_batch = config.model_copy(update={"train": plan.config.train})
    sizes = plan.layout.within_a_slice
    same_mesh = same_batch.model_copy(update={"parallelism": sizes})
    mesh_keys = {f"parallelism.{axis}" for axis in sizes}
    for job, pinned in ((same_mesh, mesh_keys), (same_batch, set())):
        planner = Planner(job, topology, pinned)
        # If the planner underestimates this job's memory, its limit is lowered in proportion.
        planner.limit *= min(1, planner.estimate(plan).peak_bytes / (peak_bytes or topology.chip.capacity))
        try:
            best = planner.rank(1)[0]
        except UserError:  # the planner's own failure must not hide that the job does not fit
            return MEMORY_ADVICE
        if planner.fits(best):
            estimate = filesize.decimal(best.peak_bytes)
            return f"These settings should, at about {estimate}: {' '.join(planner.overrides(best))}"
    return nothing_fits(best.peak_bytes, topology)
