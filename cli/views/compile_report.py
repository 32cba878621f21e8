"""Shows what the compiler made of a job."""

from rich import filesize
from rich.console import Console

from llmtrain.cli.output import make_table, plural, printable, say
from llmtrain.cli.views.job import model_line
from llmtrain.presets.schema import Config
from llmtrain.trainer.aot.report import CompileReport

FIGURES = {"peak_bytes_per_device": "Peak memory", "collectives": "Collectives' bytes", "flops_per_step": "FLOPs"}


def print_report(console: Console, config: Config, report: CompileReport) -> None:
    train = config.train
    say(console, model_line(config.model, report.parameters, report.active_parameters))
    say(
        console,
        f"Step: {train.rows:,} x {train.seq_len:,} tokens in {train.dtype}, train.remat={train.remat}, "
        f"train.grad_accum={train.grad_accum}; {report.flops_per_step:.3g} FLOPs",
    )
    say(console, f"Compiled for {report.topology} in {report.compile_seconds:.1f} s by {report.compiler}.\n")

    memory = make_table("Memory on a device", "part", "size", "of capacity")
    capacity = report.capacity_bytes_per_device or 1
    sizes = {**report.memory, "peak": report.peak_bytes_per_device or 0, "capacity": capacity}
    for part, size in sizes.items():
        memory.add_row(part, filesize.decimal(size), f"{size / capacity:.0%}", style="bold" if part == "peak" else "")
    console.print(memory)

    traffic = make_table("Collectives in a step", "kind", "mesh axes", "calls", "sent by a device")
    for each in report.collectives:
        axes = printable("+".join(each["axes"]))
        traffic.add_row(each["kind"], axes, f"{each['calls']:,}", filesize.decimal(each["bytes_per_step"]))
    console.print(traffic if report.collectives else "Collectives: none")

    copies = make_table("Largest replicated tensors", "name", "on a device", "copies", "over")
    for each in report.replicated:
        axes = printable("+".join(each["axes"]))
        copies.add_row(each["name"], filesize.decimal(each["bytes_per_device"]), f"{each['copies']:,}", axes)
    console.print(copies if report.replicated else "Replicated tensors: none")

    if report.resharding:
        places = plural(len(report.resharding), "place")
        say(console, f"Involuntary resharding: in {places}, every device gets a whole tensor.", "yellow")
        for each in report.resharding:
            say(console, f"  {each['shape']} from {each['from']} to {each['to']} in {each['operation']}")
        say(console, "Give the rules on both sides the same axes in the same order; see shard-plan --tensors.")
    else:
        say(console, "Involuntary resharding: none")
    _print_estimates(console, report.estimates)


def _print_estimates(console: Console, estimates: dict[str, str]) -> None:
    for figure, reason in estimates.items():
        say(console, f"Estimate: {FIGURES[figure]}, {reason}.", "dim")


def print_summary(console: Console, reports: dict[str, CompileReport]) -> None:
    """One line for each of several jobs."""
    columns = "preset", "topology", "result", "peak on a device", "sent by a device", "resharding", "compiler"
    table = make_table("Each shipped mesh, with a small model", *columns)
    for preset, report in reports.items():
        sent_bytes = sum(each["bytes_per_step"] for each in report.collectives)
        peak = filesize.decimal(report.peak_bytes_per_device or 0) if report.memory else ""
        sent = filesize.decimal(sent_bytes) if report.memory else ""
        resharding = str(len(report.resharding)) if report.resharding else "none"
        table.add_row(preset, report.topology, _result(report), peak, sent, resharding, report.compiler)
    console.print(table)
    estimates = {figure: why for each in reports.values() for figure, why in each.estimates.items()}
    estimates.pop("flops_per_step", None)  # the table has no such column
    _print_estimates(console, estimates)


def _result(report: CompileReport) -> str:
    if report.fits:
        return "fits"
    return "does not fit" if report.ok else "did not compile"
