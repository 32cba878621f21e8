"""llmtrain inspect-data"""

import json
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from rich.console import Console

from llmtrain.cli.commands.options import DryRun, Json, PlannedHosts, Presets, print_config, show_plan
from llmtrain.cli.output import make_console, make_table, printable
from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.readers.base import BadRow, Row
from llmtrain.data.survey import measure_throughput, survey
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import local_path
from llmtrain.presets.schema import SYNTHETIC
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.plan.host_rows import batch_parts, host_lanes
from llmtrain.trainer.plan.lineage import past_of_parent
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.positions import first_progress

SHOWN_PIECES = 4  # of each sample row

Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[PATH] [KEY=VALUE]...", help="A file, folder or glob, then settings.")
]
Dump = Annotated[bool, typer.Option("--dump", help="Print every row that each host reads, as JSON lines.")]
Batches = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Print the first N batches as train gets them, as JSON lines.")
]
Throughput = Annotated[bool, typer.Option("--throughput", help="Time host 0's training iterator.")]


class _NumberedRow(NamedTuple):
    row: Row
    file: str
    in_file: int
    in_source: int


def inspect_data(
    arguments: Arguments = None,
    presets: Presets = None,
    hosts: PlannedHosts = 1,
    dump: Dump = False,
    batches: Batches = None,
    throughput: Throughput = False,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Show what a data set holds, and how it would be read."""
    console = make_console(stderr=as_json or dump or bool(batches))
    if batches and (dump or throughput):
        raise UserError("--batches prints the batches alone. Leave out --dump and --throughput.")
    plan = show_plan(
        console, presets, _with_path_as_override(arguments or []), devices=None, hosts=hosts, imagined=True
    )
    if dry_run:
        return print_config(console, plan, as_json)
    if batches:
        return _print_batches(plan, batches)
    if (corpus := plan.corpus) is None:
        raise UserError("data.path=synthetic is random tokens, with no rows to inspect. Give a file, folder or glob.")
    if dump:
        return _dump(plan, corpus)

    report = survey(plan.config, corpus, plan.cuts, plan.tokenizer)
    if throughput:
        report |= _time_first_host(plan)
    if as_json:
        print(json.dumps(report))
    else:
        _print_report(console, report)


def _with_path_as_override(arguments: list[str]) -> list[str]:
    """A path may hold "=" too, as in lang=en/part-0.parquet; a key has no "/" before it."""

    def is_path(argument: str) -> bool:
        key, equals, _ = argument.partition("=")
        return not equals or "/" in key or ("." not in key and local_path(argument).exists())

    paths = [argument for argument in arguments if is_path(argument)]
    overrides = [argument for argument in arguments if not is_path(argument)]
    if paths == [SYNTHETIC]:
        return [*overrides, f"data.path={SYNTHETIC}"]
    return [*overrides, f"data.path={json.dumps(paths, ensure_ascii=False)}"] if paths else overrides


def _print_batches(plan: Plan, wanted: int) -> None:
    from llmtrain.data.loader import training_batches

    if plan.config.run.parent:  # shows the phase's first batches, even if it has trained since
        plan = replace(plan, past=past_of_parent(plan.config, plan.corpus))
    first = plan.past.step + 1 if plan.past.handover else 1
    rows = range(plan.config.train.rows)
    with training_batches(plan.config, plan.corpus, plan.cuts, rows) as batches:
        batches.set_state(first_progress(plan, rows, Hosts()).lanes)
        for step, batch in zip(range(first, plan.length.last_step + 1)[:wanted], batches, strict=False):
            if not batch.real.any():
                break
            fields = {name: getattr(batch, name).astype(int) for name in ("inputs", "targets", "positions", "scored")}
            for row in range(len(batch.real)):
                values = {name: array[row].tolist() for name, array in fields.items()}
                print(json.dumps({"step": step, "row": row} | values))


def _dump(plan: Plan, corpus: Corpus) -> None:
    """A row goes to the hosts in whose share it begins."""
    parts, held = batch_parts(plan.layout, plan.hosts)
    holders: list[list[int]] = [[] for _ in range(parts)]
    for host, own in enumerate(held):
        for part in own:
            holders[part].append(host)
    for source, cuts in zip(corpus.sources, plan.cuts, strict=True):
        lanes_per_part = plan.config.train.rows // parts
        lane_starts = cuts[:-1]
        first_rows = [source.rows_before(token) for token in lane_starts[::lanes_per_part]]  # of each part
        for row, file, in_file, in_source in _numbered_rows(source):
            if not isinstance(row.value, BadRow):
                for host in holders[bisect_right(first_rows, in_source) - 1]:
                    print(json.dumps({"host": host, "file": file, "row": in_file, **_content(row)}))


def _numbered_rows(source: Source) -> Iterator[_NumberedRow]:
    """All the fragments of a long row get the same numbers."""
    in_source, in_file, last_file = -1, -1, None
    for file, reader, extent in chain.from_iterable(part.extents for part in source.parts):
        if file != last_file:
            in_file, last_file = -1, file
        for row in reader.rows(extent):
            if not row.overlap:
                in_source, in_file = in_source + 1, in_file + 1
            yield _NumberedRow(row, reader.name, in_file, in_source)


def _content(row: Row) -> dict[str, Any]:
    if not isinstance(row.value, np.ndarray):
        return {"text": row.value[row.overlap :] if isinstance(row.value, str) else None}
    scored = {} if row.scored is None else {"scored": row.scored.astype(int).tolist()}
    return {"text": None, "ids": row.value[row.overlap :].tolist(), **scored}


def _time_first_host(plan: Plan) -> dict[str, float]:
    from llmtrain.data.loader import training_batches

    lanes = list(chain.from_iterable(host_lanes(plan.layout, plan.hosts, plan.config.train.rows)[0]))
    with training_batches(plan.config, plan.corpus, plan.cuts, lanes) as batches:
        return measure_throughput(batches)


def _print_report(console: Console, report: dict[str, Any]) -> None:
    if len(report["sources"]) > 1:
        for source in report["sources"]:
            _print_figures(console, f"Source: {source['name']}", source)
    _print_figures(console, "Data", report)


def _print_figures(console: Console, title: str, figures: dict[str, Any]) -> None:
    table = make_table(printable(title))
    for name, value in figures.items():
        if name not in ("name", "exact", "sources"):
            label = "tokens" if name == "estimated_tokens" and figures["exact"] else name.replace("_", " ")
            table.add_row(label, printable(_describe(name, value)))
    console.print(table)


def _describe(name: str, value: Any) -> str:
    if name == "samples":
        return "\n".join(map(_describe_sample, value))
    if name == "histogram":
        most = max(value.values())
        return "\n".join(
            f"up to {limit:>9,} {'█' * ceil_div(30 * rows, most)} {rows:,}" for limit, rows in value.items()
        )
    if name == "weight":
        return f"{value:g}"
    if isinstance(value, dict):
        return ", ".join(f"{key} {number:,}" for key, number in value.items())
    if isinstance(value, list):
        return ", ".join(value)
    if isinstance(value, str):
        return value
    if name.endswith("fill"):
        return f"{value:.1%}"
    if name.endswith("entropy"):
        return f"{value:.3f}"
    return f"{value:,.0f}"


def _describe_sample(pieces: list[str]) -> str:
    shown = [repr(_shortened(piece)) for piece in pieces[:SHOWN_PIECES]]
    if len(pieces) > SHOWN_PIECES:
        shown.append("...")
    return " ┃ ".join(shown)


def _shortened(text: str) -> str:
    """Keeps both ends of a long text, since they show where documents meet."""
    return text if len(text) <= 60 else f"{text[:35]} ... {text[-20:]}"
