"""Shows the mesh, the pipeline, and what the rules do to each tensor."""

from typing import Any

from rich import filesize
from rich.console import Console

from llmtrain.cli.output import make_table, plural, printable, say
from llmtrain.cli.views.fitting import say_prose
from llmtrain.models.parallel.schedule import EMPTY, Schedule
from llmtrain.models.parallel.sharding import Tensor
from llmtrain.models.pattern import layer_kinds, pipelined_stack
from llmtrain.presets.rules import KNOWN_NAMES
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.tensors import shard_bytes, shard_shape, unused_rules

REPEATED_WORK = "nothing: its devices repeat each other's work"


def print_mesh_briefly(console: Console, plan: Plan, hardware: str) -> None:
    """Only the axes that divide something, and what may be a mistake in the rules."""
    layout = plan.layout
    sizes = {
        axis: _size(size, slices) for (axis, size), slices in zip(layout.mesh, layout.slices, strict=True) if size > 1
    }
    shape = " x ".join(f"{axis} {size}" for axis, size in sizes.items())
    say_prose(console, f"Mesh: {hardware}" + (f", as {shape}" if sizes else ""))
    for axis in sizes:
        if not _sharded_names(plan, axis):
            say_prose(console, f"{axis} shards {REPEATED_WORK}.", "yellow")
    if sizes:
        _print_absent_axes(console, plan)
    if plan.schedule:
        say_prose(console, _pipeline_title(plan.schedule))


def print_mesh(console: Console, plan: Plan, hardware: str) -> None:
    layout = plan.layout
    table = make_table(f"Mesh: {hardware}", "axis", "size", "shards")
    for (axis, size), slices in zip(layout.mesh, layout.slices, strict=True):
        names = "" if size == 1 else (_sharded_names(plan, axis) or REPEATED_WORK)
        table.add_row(printable(axis), _size(size, slices), printable(names))
    console.print(table)

    if plan.config.model.moe:
        _print_inherited_rules(console, plan)
    _print_absent_axes(console, plan)
    if plan.schedule:
        _print_pipeline(console, plan, plan.schedule)


def _print_inherited_rules(console: Console, plan: Plan) -> None:
    """Names the experts' logical axes that have no rule of their own, and follow another's."""
    layout = plan.layout
    written_names = [name for name, _ in plan.config.logical_axis_rules]
    parents = {rule.name: written_names[rule.written] for rule in layout.rules if "_moe" in rule.name}
    for name, parent in parents.items():
        if name != parent and layout.get_logical_rule_contents(parent):
            say(console, f"{_dimension(name, layout.get_logical_rule_contents(name))} is inherited from {parent}")


def _size(size: int, slices: int) -> str:
    return f"{size} ({slices} across slices)" if slices > 1 else str(size)


def _sharded_names(plan: Plan, axis: str) -> str:
    rules = plan.config.logical_axis_rules
    return ", ".join(dict.fromkeys(name for name, axes in rules if axis in axes and name in KNOWN_NAMES))


def _print_absent_axes(console: Console, plan: Plan) -> None:
    named = (axis for _, axes in plan.config.logical_axis_rules for axis in axes)
    if absent := dict.fromkeys(axis for axis in named if axis not in plan.config.mesh_axes):
        say_prose(console, f"The rules also name {', '.join(absent)}; an axis that the mesh lacks has size 1.", "dim")


def _pipeline_title(schedule: Schedule) -> str:
    microbatches = "1 microbatch" if schedule.microbatches == 1 else f"{schedule.microbatches} microbatches"
    return f"Pipeline: {microbatches}, {plural(schedule.repeats, 'repeat')}, {schedule.idle_fraction:.0%} idle"


def _print_pipeline(console: Console, plan: Plan, schedule: Schedule) -> None:
    model = plan.config.model
    stack = pipelined_stack(model)
    table = make_table(_pipeline_title(schedule), "stage", "layers")
    for stage, slots in enumerate(schedule.slots()):
        layers = [str(layer) for block in slots if block != EMPTY for layer in stack.layers_of(block)]
        if EMPTY in slots:
            layers.append(plural(slots.count(EMPTY), "empty slot"))
        table.add_row(str(stage), ", ".join(layers))
    others = sorted(layer for kind in layer_kinds(model) if kind not in stack.pattern for layer in kind.layers)
    if others:
        table.add_row("all", f"{', '.join(map(str, others))}, with the batch divided among the stages")
    console.print(table)


def pipeline_report(schedule: Schedule) -> dict[str, Any]:
    return {
        "stack": schedule.stack,
        "layers": schedule.blocks,
        "stages": schedule.stages,
        "microbatches": schedule.microbatches,
        "repeats": schedule.repeats,
        "slots": schedule.slots(),
        "idle_share": schedule.idle_fraction,
    }


def _dimension(name: str | None, axes: tuple[str, ...]) -> str:
    return f"{name or '_'}{'/' if axes else ''}{'+'.join(axes)}"


def report_tensors(console: Console, plan: Plan, weights: list[Tensor], activations: list[Tensor]) -> dict[str, Any]:
    """Prints the tables, and returns the same as JSON fields."""
    report: dict[str, Any] = {"tensors": [], "activations": []}
    for field, title, tensors in (("tensors", "Weights", weights), ("activations", "Activations", activations)):
        table = make_table(title, "name", "shape", "logical/mesh axes", "shard", "on a device")
        for tensor in tensors:
            shard, size = shard_shape(tensor, plan.layout), shard_bytes(tensor, plan.layout)
            described = {"name": tensor.name, "shape": tensor.shape, "logical": tensor.logical, "spec": tensor.spec}
            report[field].append(described | {"shard_shape": shard, "bytes_per_device": size})
            axes = printable(" ".join(map(_dimension, tensor.logical, tensor.spec)))
            table.add_row(
                tensor.name, "x".join(map(str, tensor.shape)), axes, "x".join(map(str, shard)), filesize.decimal(size)
            )
        console.print(table)
    report["unused_rules"] = unused_rules(plan, weights + activations)
    say(console, f"Unused rules: {', '.join(_dimension(*rule) for rule in report['unused_rules']) or 'none'}")
    return report
