"""Shows the planner's choices: as a ranking, as advice, and in place of a preset's sizes that are too small."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import filesize
from rich.console import Console

from llmtrain.cli.output import MEMORY_ADVICE, make_table, printable, say
from llmtrain.presets.errors import UserError
from llmtrain.presets.hardware import Topology
from llmtrain.presets.preset_file import load_preset, shipped_presets
from llmtrain.presets.resolve import flatten, parse_override
from llmtrain.presets.schema import Config
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.without_data import plan_without_data
from llmtrain.trainer.store.record import read_record
from llmtrain.trainer.store.run_folder import RunFolder

if TYPE_CHECKING:
    from llmtrain.trainer.planner.search import Candidate, Planner

SHOWN = 8


def given_keys(presets: Sequence[str], overrides: Sequence[str]) -> set[str]:
    """The keys that the user wrote, on the command line or in a file, as against those of shipped presets."""
    keys = {key for name in presets if name not in shipped_presets() for key, _ in flatten(load_preset(name))}
    return keys | {key for override in overrides for key, _ in flatten(parse_override(override))}


def suggest_layouts(console: Console, config: Config, pinned: set[str], topology: Topology) -> list[dict[str, Any]]:
    """Prints the ranking, and returns it as JSON fields."""
    from llmtrain.trainer.planner.search import Planner

    planner = Planner(config, topology, pinned)
    topology.check_slices(math.prod(planner.config.dcn_parallelism.values()))
    ranked = planner.rank(SHOWN)
    ranked = [each for each in ranked if planner.fits(each)] or ranked[:1]
    train, capacity = planner.config.train, filesize.decimal(topology.chip.capacity)
    title = f"Estimates for {config.model.name} on {topology}, at {train.rows:,} x {train.seq_len:,} tokens a step"
    columns = "mesh", "microbatches", "grad_accum", "remat", f"memory of {capacity}", "step", "MFU", "where time goes"
    table = make_table(printable(title), "", *columns)
    suggestions = [_describe(planner, each) for each in ranked]
    for place, each in enumerate(suggestions, 1):
        causes = list(each["seconds"].items())[:3]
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
        "microbatches": plan.schedule and plan.schedule.microbatches,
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
    same_mesh = same_batch.model_copy(update={"parallelism": sizes}), {f"parallelism.{axis}" for axis in sizes}
    for job, pinned in (same_mesh, (same_batch, set())):
        planner = Planner(job, topology, pinned)
        planner.limit *= min(1, planner.estimate(plan).peak_bytes / (peak_bytes or topology.chip.capacity))
        try:
            best = planner.rank(1)[0]
        except UserError:  # which must not hide that the job does not fit
            return MEMORY_ADVICE
        if planner.fits(best):
            estimate = filesize.decimal(best.peak_bytes)
            return f"These settings should, at about {estimate}: {' '.join(planner.overrides(best))}"
    return nothing_fits(best.peak_bytes, topology)


def fitting_sizes(
    console: Console, config: Config, presets: Sequence[str], overrides: Sequence[str], topology: Topology | None
) -> list[str]:
    """A shipped mesh preset's sizes suit its small model. Where they cannot hold the job, these overrides do."""
    if not topology or not config.parallelism:
        return []
    pinned = given_keys(presets, overrides)
    if any(key.partition(".")[0] == "parallelism" for key in pinned):
        return []
    if kept := _sizes_of_the_run(config, pinned, topology.devices):
        say(console, f"No sizes were given, so the run keeps its own: {' '.join(kept)}", "yellow")
        return kept

    from llmtrain.trainer.planner.search import Planner

    plan, planner = plan_without_data(config, topology.devices), Planner(config, topology, pinned)
    if planner.fits(planner.estimate(plan)) or not planner.fits(best := planner.rank(1)[0]):
        return []
    chosen = planner.overrides(best)
    say(
        console,
        f"The preset's sizes are too small for this job, and none were given. On {topology}, train and compile-check "
        f"both take the planner's first choice: {' '.join(chosen)}",
        "yellow",
    )
    return chosen


def _sizes_of_the_run(config: Config, pinned: set[str], devices: int) -> list[str]:
    """A resumed run inherits the planner's train.remat and train.grad_accum, so asking again may give another mesh."""
    if not config.run.dir or not (record := read_record(folder := RunFolder(config.run.dir))):
        return []
    stored = record.config
    sizes, slices = stored["parallelism"], config.dcn_parallelism or stored["dcn_parallelism"]
    fills = math.prod([*sizes.values(), *slices.values()]) == devices  # never with the -1 of a preset's own sizes
    if not (fills and tuple(stored["mesh_axes"]) == config.mesh_axes and folder.has_trained()):
        return []
    sections = {
        "parallelism": dict.fromkeys(config.parallelism, 1) | sizes,
        "dcn_parallelism": slices,
        "pipeline": stored["pipeline"],
    }
    return [f"{key}={value}" for key, value in flatten(sections) if isinstance(value, int) and key not in pinned]
