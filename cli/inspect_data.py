"""llmtrain inspect-data"""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from itertools import chain, product
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console

from llmtrain.cli.options import DryRun, Hosts, Json, Presets, print_config, show_plan
from llmtrain.cli.output import make_console, make_table, printable
from llmtrain.data.corpus import Corpus
from llmtrain.data.lanes import SharedSource
from llmtrain.data.survey import measure_throughput, survey
from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import local_path
from llmtrain.presets.schema import SYNTHETIC
from llmtrain.trainer.host_shares import batch_parts
from llmtrain.trainer.plan import Plan

Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[PATH] [KEY=VALUE]...", help="A file, folder or glob, then settings.")
]
Dump = Annotated[bool, typer.Option("--dump", help="Print every row that each host reads, as JSON lines.")]
Throughput = Annotated[bool, typer.Option("--throughput", help="Time host 0's training iterator.")]


def inspect_data(
    arguments: Arguments = None,
    presets: Presets = None,
    hosts: Hosts = 1,
    dump: Dump = False,
    throughput: Throughput = False,
    as_json: Json = False,
    dry_run: DryRun = False,
) -> None:
    """Show what a data set holds, and how it would be read."""
    console = make_console(stderr=as_json or dump)
    plan = show_plan(
        console, presets, _with_path_as_override(arguments or []), devices=None, hosts=hosts, imagined=True
    )
    if dry_run:
        return print_config(console, plan, as_json)
    if plan.corpus is None:
        raise UserError("data.path=synthetic is random tokens, with no rows to inspect. Give a file, folder or glob.")
    config = plan.config
    if "model.vocab_size" in plan.derived and not plan.tokenizer.marks_ids:  # no vocabulary is known to check ids by
        config = config.model_copy(update={"model": config.model.model_copy(update={"vocab_size": None})})
    corpus, plan = plan.corpus, replace(plan, config=config)
    if dump:
        return _dump(plan, corpus)

    report = {"format": corpus.format, "files": len(corpus.files), "rows": corpus.rows}
    report |= asdict(survey(config, corpus, plan.tokenizer))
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


def _rows_by_host(plan: Plan) -> Iterator[list[int]]:
    parts, held = batch_parts(plan.layout, plan.hosts)
    rows = plan.config.train.rows // parts
    return ([row for part in own for row in range(part * rows, (part + 1) * rows)] for own in held)


def _dump(plan: Plan, corpus: Corpus) -> None:
    sources = [SharedSource(plan.config, source, plan.tokenizer) for source in corpus.sources]
    for host, lanes in enumerate(_rows_by_host(plan)):
        for source, lane in product(sources, lanes):
            for file, row, value in chain.from_iterable(source.read_blocks(lane, epoch=0)):
                content = {"text": None, "ids": value.tolist()} if isinstance(value, np.ndarray) else {"text": value}
                print(json.dumps({"host": host, "file": file, "row": row, **content}))


def _time_first_host(plan: Plan) -> dict[str, float]:
    from llmtrain.data.loader import training_batches

    with closing(training_batches(plan.config, plan.corpus, plan.tokenizer, next(_rows_by_host(plan)))) as batches:
        return measure_throughput(batches)


def _print_report(console: Console, report: dict[str, Any]) -> None:
    table = make_table("Data")
    for name, value in report.items():
        table.add_row(name.replace("_", " "), printable(_describe(name, value)))
    console.print(table)


def _describe(name: str, value: Any) -> str:
    if name == "samples":
        return "\n".join(
            " ┃ ".join(repr(_shortened(piece)) for piece in row[:4]) + " ┃ ..." * (len(row) > 4) for row in value
        )
    if name == "histogram":
        most = max(value.values())
        return "\n".join(f"up to {limit:>9,} {'█' * -(-30 * rows // most)} {rows:,}" for limit, rows in value.items())
    if isinstance(value, dict):
        return ", ".join(f"{key} {number:,}" for key, number in value.items())
    if isinstance(value, list | str):
        return ", ".join(value) if isinstance(value, list) else value
    return f"{value:.1%}" if name.endswith("fill") else f"{value:.3f}" if name.endswith("entropy") else f"{value:,.0f}"


def _shortened(text: str) -> str:
    """Both ends, since those show where documents meet."""
    return text if len(text) <= 60 else f"{text[:35]} ... {text[-20:]}"
