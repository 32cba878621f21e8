"""Shows a plan: each host's rows, and the job."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from llmtrain.cli.output import make_table, plural, printable, say
from llmtrain.data.sharding import compute_file_sharding
from llmtrain.trainer.plan import Plan

if TYPE_CHECKING:
    from llmtrain.trainer.step import Trainer

SHOWN_HOSTS = 16
SHOWN_READS = 3


def host_reads(plan: Plan, files: int | None = None) -> list[dict[str, Any]]:
    """Each host's rows in the first epoch; for a number of imagined `files`, fractions of a file."""
    if files:
        names = [f"file-{index}" for index in range(files)]
        shares = compute_file_sharding([plan.hosts] * files, plan.hosts)
    else:
        names = [file.name for file in plan.corpus.files] if plan.corpus else []
        shares = plan.reads()

    def bound(row: int) -> float:
        return row / plan.hosts if files else row

    return [
        {
            "host": host,
            "reads": [{"file": names[file], "start": bound(start), "stop": bound(stop)} for file, start, stop in share],
        }
        for host, share in enumerate(shares)
    ]


def print_row_plan(console: Console, plan: Plan, files: int | None) -> None:
    if files:
        source = f"{plural(files, 'file')} of equal size"
    elif plan.corpus:
        source = f"{plural(plan.corpus.rows, 'row')} in {plural(len(plan.corpus.files), plan.corpus.format + ' file')}"
    else:
        source = "random tokens"
    rows = make_table(
        f"Row plan: {source}, {plural(plan.hosts, 'host')}", "host", "share" if files else "rows", "reads"
    )
    hosts = host_reads(plan, files)
    for host in hosts if len(hosts) <= SHOWN_HOSTS else [*hosts[: SHOWN_HOSTS - 1], hosts[-1]]:
        if host["host"] >= SHOWN_HOSTS:
            rows.add_row("...", "", f"{plural(len(hosts) - SHOWN_HOSTS, 'more host')}; shard-plan --json lists all")
        total = sum(read["stop"] - read["start"] for read in host["reads"])
        reads = [
            f"{Path(read['file']).name} [{_number(read['start'])}, {_number(read['stop'])})" for read in host["reads"]
        ]
        if len(reads) > SHOWN_READS:
            reads[1:-1] = [f"{len(reads) - 2:,} more files"]
        rows.add_row(str(host["host"]), _number(total), printable("; ".join(reads)) or "nothing")
    console.print(rows)
    for note in plan.notes:
        say(console, note, "yellow")


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


def print_job(console: Console, trainer: "Trainer") -> None:
    from llmtrain.trainer.cost import active_parameters

    model, train, optimizer = trainer.config.model, trainer.config.train, trainer.config.optimizer
    total = sum(math.prod(param.shape) for param in trainer.params.values())
    active = f" ({active_parameters(model, trainer.params):,} a token)" if model.moe else ""
    say(console, f"Model: {model.name}, {total:,} parameters{active}, vocabulary {model.vocab_size:,}")
    say(
        console,
        f"Training: {plural(train.steps, 'step')} of {train.batch_size:,} x {train.seq_len:,} tokens in {train.dtype}; "
        f"learning rate {optimizer.learning_rate:g}, {optimizer.warmup_steps:,} warm-up steps, {optimizer.schedule}",
    )
