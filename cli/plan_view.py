"""Shows a plan: each host's rows, and the job."""

from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from llmtrain.cli.output import make_table, plural, printable, say
from llmtrain.data.sharding import compute_file_sharding, joined_reads
from llmtrain.presets.schema import ModelConfig
from llmtrain.trainer.cost import active_parameters, all_parameters
from llmtrain.trainer.host_shares import batch_parts
from llmtrain.trainer.plan import Plan

if TYPE_CHECKING:
    from llmtrain.trainer.step import Trainer

SHOWN_HOSTS = 16
SHOWN_READS = 3
PICTURE_WIDTH = 32


def _file_sizes(plan: Plan, files: int | None) -> list[tuple[str, int]]:
    if files:
        return [(f"file-{index}", 1) for index in range(files)]
    return [(file.name, file.rows) for file in plan.corpus.files] if plan.corpus else []


def host_reads(plan: Plan, files: int | None = None) -> list[dict[str, Any]]:
    """Each host's rows in the first epoch; for a number of imagined `files`, fractions of a file."""
    parts, held = batch_parts(plan.layout, plan.hosts)
    names = [name for name, _ in _file_sizes(plan, files)]
    if files:
        shares = compute_file_sharding([parts] * files, parts)
    else:
        shares = plan.corpus.reads(parts) if plan.corpus else [[]] * parts
    shares = [joined_reads(read for part in own for read in shares[part]) for own in held]

    def bound(row: int) -> float:
        return row / parts if files else row

    return [
        {
            "host": host,
            "reads": [{"file": names[file], "start": bound(start), "stop": bound(stop)} for file, start, stop in share],
        }
        for host, share in enumerate(shares)
    ]


def print_row_plan(console: Console, plan: Plan, files: int | None) -> None:
    if files:
        origin = f"{plural(files, 'file')} of equal size"
    elif plan.corpus:
        origin = f"{plural(plan.corpus.rows, 'row')} in {plural(len(plan.corpus.files), plan.corpus.format + ' file')}"
    else:
        origin = "random tokens"
    rows = make_table(
        f"Row plan: {origin}, {plural(plan.hosts, 'host')}",
        "host",
        "share" if files else "rows",
        "place in the data",
        "reads",
    )
    hosts = host_reads(plan, files)
    sizes = {name: size for name, size in _file_sizes(plan, files) if size}
    for host in hosts if len(hosts) <= SHOWN_HOSTS else [*hosts[: SHOWN_HOSTS - 1], hosts[-1]]:
        if host["host"] >= SHOWN_HOSTS:
            rows.add_row("...", "", "", f"{plural(len(hosts) - SHOWN_HOSTS, 'more host')}; shard-plan --json lists all")
        total = sum(read["stop"] - read["start"] for read in host["reads"])
        reads = [
            f"{Path(read['file']).name} [{_number(read['start'])}, {_number(read['stop'])})" for read in host["reads"]
        ]
        if len(reads) > SHOWN_READS:
            reads[1:-1] = [f"{len(reads) - 2:,} more files"]
        rows.add_row(
            str(host["host"]), _number(total), _picture(host["reads"], sizes), printable("; ".join(reads)) or "nothing"
        )
    console.print(rows)
    if plan.corpus and not files and len(sources := plan.corpus.sources) > 1:
        weights = sum(source.weight for source in sources)
        for source, path in zip(sources, plan.config.data.paths, strict=True):
            say(console, f"{source.weight / weights:.1%} of the tokens come from {path} ({plural(source.rows, 'row')})")
    for note in plan.notes:
        say(console, note, "yellow")


def _picture(reads: list[dict[str, Any]], sizes: dict[str, int]) -> str:
    """All files end to end, with a block wherever the host reads and a tick where a file begins."""
    starts = dict(zip(sizes, accumulate(sizes.values(), initial=0.0), strict=False))
    scale = PICTURE_WIDTH / (sum(sizes.values()) or 1)
    cells = ["·"] * PICTURE_WIDTH
    for start in list(starts.values())[1:] if len(starts) <= PICTURE_WIDTH // 4 else ():
        cells[int(start * scale)] = "|"
    for read in reads:
        first, last = (round((starts[read["file"]] + read[edge]) * scale) for edge in ("start", "stop"))
        first = min(first, PICTURE_WIDTH - 1)
        cells[first : max(last, first + 1)] = "█" * max(last - first, 1)
    return "".join(cells) if sizes else ""


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


def model_line(model: ModelConfig, total: int | None, active: int | None) -> str:
    by_token = f" ({active:,} a token)" if model.moe else ""
    return f"Model: {model.name}, {total:,} parameters{by_token}, vocabulary {model.vocab_size:,}"


def print_job(console: Console, trainer: "Trainer") -> None:
    model, train, optimizer = trainer.config.model, trainer.config.train, trainer.config.optimizer
    start = f", from {model.init_from}" if model.init_from else ""
    say(console, model_line(model, all_parameters(trainer.params), active_parameters(model, trainer.params)) + start)
    say(
        console,
        f"Training: {plural(train.steps, 'step')} of {train.batch_size:,} x {train.seq_len:,} tokens in {train.dtype}; "
        f"{optimizer.name}, learning rate {optimizer.learning_rate:g}, {optimizer.warmup_steps:,} warm-up steps, "
        f"{optimizer.schedule}",
    )
    for note in trainer.compute.kernels.notes:
        say(console, note, "yellow")
