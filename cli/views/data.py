"""Shows a plan's data: the counting, each host's share, and how much of each source the run takes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from time import monotonic
from typing import Any

from rich.console import Console
from rich.table import Table

from llmtrain.cli.output import make_table, plural, printable, say
from llmtrain.cli.views.fitting import say_prose
from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.index import Alone, Indexing, Progress, Team
from llmtrain.data.sharding import compute_file_sharding, joined
from llmtrain.trainer.plan.host_rows import batch_parts, host_lanes
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.run_length import planned_tokens

SHOWN_HOSTS = 16
SHOWN_READS = 3
PICTURE_WIDTH, NARROW_PICTURE_WIDTH = 32, 16
WIDE_CONSOLE = 110
SECONDS_BEFORE_PROGRESS, SECONDS_BETWEEN_LINES = 1.0, 5.0


@contextmanager
def shown_indexing(console: Console, team: Team | None = None) -> Iterator[Indexing]:
    """Counting that takes over a second shows how far it is: on one line of a terminal, or a line now and then."""
    team, status = team or Alone(), console.status("")
    due = monotonic() + SECONDS_BEFORE_PROGRESS

    def report(progress: Progress) -> None:
        nonlocal due
        if monotonic() < due:
            return
        where = f" on this host, 1 of {team.count:,}" if team.count > 1 else ""
        done = f"{progress.done_parts:,} of {progress.parts:,} parts done"
        line = f"Counting tokens: {progress.tokens:,} so far, {done}{where}"
        if console.is_terminal:
            status.update(line)
            status.start()
        else:
            say(console, line)
            due = monotonic() + SECONDS_BETWEEN_LINES

    try:
        yield Indexing(team, report)
    finally:
        status.stop()


def host_reads(plan: Plan, files: int | None = None, hosts: Sequence[int] | None = None) -> list[dict[str, Any]]:
    """What each of `hosts`, or every host, reads in the first epoch. Imagined `files` are read in fractions."""
    hosts = range(plan.hosts) if hosts is None else hosts
    if files:
        return _imagined_reads(plan, files, hosts)
    lanes = host_lanes(plan.layout, plan.hosts, plan.config.train.rows)
    sources = plan.corpus.sources if plan.corpus else ()
    shares = []
    for host in hosts:
        reads = []
        for source, cuts in zip(sources, plan.cuts, strict=True):
            token_ranges = joined((cuts[own.start], cuts[own.stop]) for own in lanes[host])
            for start, stop in token_ranges:
                reads += [read._asdict() for read in source.reads(start, stop)]
        shares.append({"host": host, "tokens": sum(read["tokens"] for read in reads), "reads": reads})
    return shares


def _imagined_reads(plan: Plan, files: int, hosts: Sequence[int]) -> list[dict[str, Any]]:
    parts, held = batch_parts(plan.layout, plan.hosts)
    by_part, shares = compute_file_sharding([parts] * files, parts), []
    for host in hosts:
        by_file: dict[int, list[tuple[int, int]]] = {}
        for part in held[host]:
            for file, start, stop in by_part[part]:
                by_file.setdefault(file, []).append((start, stop))
        reads = [
            {"file": f"file-{file}", "start": start / parts, "stop": stop / parts}
            for file, ranges in by_file.items()
            for start, stop in joined(ranges)
        ]
        shares.append({"host": host, "reads": reads})
    return shares


def print_data_briefly(console: Console, plan: Plan) -> None:
    """A lone host reads everything, which needs no table."""
    if plan.hosts > 1:
        return print_row_plan(console, plan, None)
    say_prose(console, f"Row plan: {_origin(plan.corpus)}, 1 host")
    _print_sources(console, plan)
    _print_notes(console, plan)


def print_row_plan(console: Console, plan: Plan, files: int | None) -> None:
    if console.quiet:  # finding a row may mean tokenizing another host's data
        return
    console.print(_row_plan_table(plan, files, console.width))
    if not files:
        _print_sources(console, plan)
    _print_notes(console, plan)


def _row_plan_table(plan: Plan, files: int | None, console_width: int) -> Table:
    if files:
        origin, amount_columns = f"{plural(files, 'file')} of equal size", ["share"]
    elif plan.corpus:
        origin, amount_columns = _origin(plan.corpus), ["rows", "tokens"]
    else:
        origin, amount_columns = _origin(None), ["rows"]
    title = f"Row plan: {origin}, {plural(plan.hosts, 'host')}"
    table = make_table(title, "host", *amount_columns, "place in the data", "reads")
    width = PICTURE_WIDTH if console_width >= WIDE_CONSOLE else NARROW_PICTURE_WIDTH
    *_, picture_column, _reads_column = table.columns
    picture_column.no_wrap = console_width >= 4 * width  # the files beside it can wrap

    sizes = _file_sizes(plan, files)
    shown = range(plan.hosts) if plan.hosts <= SHOWN_HOSTS else [*range(SHOWN_HOSTS - 1), plan.hosts - 1]
    for host in host_reads(plan, files, shown):
        if host["host"] >= SHOWN_HOSTS:  # the last host, after some that are left out
            more = f"{plural(plan.hosts - SHOWN_HOSTS, 'more host')}; shard-plan --json lists all"
            table.add_row("...", *("" for _ in amount_columns), "", more)
        reads = host["reads"]
        amounts = [sum(read["stop"] - read["start"] for read in reads)]
        if "tokens" in amount_columns:
            amounts.append(host["tokens"])
        table.add_row(str(host["host"]), *map(_number, amounts), _picture(reads, sizes, width), _describe_all(reads))
    return table


def _file_sizes(plan: Plan, files: int | None) -> dict[str, int]:
    """The tokens in each file. An imagined file has size 1."""
    if files:
        return {f"file-{index}": 1 for index in range(files)}
    sizes: dict[str, int] = {}
    if plan.corpus:
        for source in plan.corpus.sources:
            sizes |= {file.name: counts.tokens for file, counts in zip(source.files, source.file_counts, strict=True)}
    return sizes


def _origin(corpus: Corpus | None) -> str:
    if not corpus:
        return "random tokens"
    about = "" if all(source.counted for source in corpus.sources) else "about "
    return f"{about}{plural(corpus.rows, 'row')} in {plural(len(corpus.files), corpus.format + ' file')}"


def _print_notes(console: Console, plan: Plan) -> None:
    for note in plan.notes:
        say_prose(console, note, "yellow")


def _describe_all(reads: list[dict[str, Any]]) -> str:
    described = [_describe(read) for read in reads]
    if len(described) > SHOWN_READS:
        first, *between, last = described
        described = [first, f"{len(between):,} more files", last]
    return printable("; ".join(described)) or "nothing"


def _describe(read: dict[str, Any]) -> str:
    if read["start"] == read["stop"]:
        return f"{Path(read['file']).name}, part of row {max(read['start'] - 1, 0):,}"
    return f"{Path(read['file']).name} [{_number(read['start'])}, {_number(read['stop'])})"


def _picture(reads: list[dict[str, Any]], sizes: dict[str, int], width: int) -> str:
    """All files end to end, with a block wherever the host reads and a tick where a file begins."""
    starts = dict(zip(sizes, accumulate(sizes.values(), initial=0.0), strict=False))
    scale = width / (sum(sizes.values()) or 1)
    cells = ["·"] * width
    if len(starts) <= width // 4:  # more ticks would crowd the picture
        for start in list(starts.values())[1:]:
            cells[min(int(start * scale), width - 1)] = "|"
    for read in reads:  # an imagined file has no tokens, so its fractions stand in for them
        begin = starts[read["file"]] + read.get("first_token", read["start"])
        end = begin + read.get("tokens", read["stop"] - read["start"])
        first, last = min(round(begin * scale), width - 1), min(round(end * scale), width)
        cells[first : max(last, first + 1)] = "█" * max(last - first, 1)
    return "".join(cells) if sizes else ""


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"


def data_report(plan: Plan) -> dict[str, Any]:
    """The run's length, and its passes over each source."""
    sources = []
    if corpus := plan.corpus:
        for source, planned in zip(corpus.sources, planned_tokens(plan.config, corpus, plan.past.origin), strict=True):
            sizes = {"rows": source.rows, "tokens": source.tokens, "exact": source.exact}
            sources.append({"name": source.name, **sizes, "passes": planned / source.tokens})
    return {"steps": plan.length.steps, "tokens": corpus.tokens if corpus else None, "sources": sources}


def _print_sources(console: Console, plan: Plan) -> None:
    if corpus := plan.corpus:
        _print_training_data(console, plan, corpus)
    if validation := plan.validation:
        budget = plan.config.train.eval_sequences * plan.config.train.seq_len
        read = "all of them" if validation.tokens <= budget else f"an even sample of up to {budget:,}"
        names = ", ".join(source.name for source in validation.sources)
        say_prose(console, f"Validation: {_tokens(validation)} in {names}. Each validation reads {read}.")


def _print_training_data(console: Console, plan: Plan, corpus: Corpus) -> None:
    planned = planned_tokens(plan.config, corpus, plan.past.origin)
    scored = sum(source.counts.scored for source in corpus.sources)
    of_them = f", {scored:,} of them scored" if corpus.exact and scored < corpus.tokens * 0.999 else ""
    steps = plural(min(plan.length.steps, plan.length.epoch_steps or plan.length.steps), "step")
    amount = _amount(corpus, planned, plan.config.data.epochs if plan.length.ends_with_data else None)
    say_prose(console, f"Data: {_tokens(corpus)}{of_them}. In {steps}, the run takes {amount}.")
    if len(planned) > 1:
        for source, tokens in zip(corpus.sources, planned, strict=True):
            fraction, passes = tokens / sum(planned), _passes(source, tokens, "it")
            say_prose(console, f"  {fraction:.1%} of them from {source.name}, which has {_tokens(source)}: {passes}")
    if not corpus.exact:
        say_prose(console, "Tokens beyond data.count_limit are estimated from samples.", "dim")


def trained_line(corpus: Corpus, tokens: list[int], finished_epochs: int | None) -> str:
    """Says how much a run has trained on. `tokens` has a count for each source."""
    line = f"Trained on {_amount(corpus, tokens, finished_epochs)}"
    if len(tokens) == 1:
        return f"{line}."
    by_source = zip(corpus.sources, tokens, strict=True)
    return f"{line}: {', '.join(_passes(source, count, source.name, finished_epochs) for source, count in by_source)}."


def _amount(corpus: Corpus, tokens: list[int], finished_epochs: int | None) -> str:
    """Such as "2,048 tokens: 12.5% of the data"."""
    passes = f": {_passes(corpus.sources[0], tokens[0], 'the data', finished_epochs)}" if len(tokens) == 1 else ""
    return plural(sum(tokens), "token") + passes


def _tokens(data: Corpus | Source) -> str:
    return ("" if data.exact else "about ") + plural(data.tokens, "token")


def _passes(source: Source, tokens: int, name: str, finished_epochs: int | None = None) -> str:
    about = "" if source.exact else "about "
    if finished_epochs and not source.exact:  # the number of passes is exact, though the tokens in one are not
        tokens, about = finished_epochs * source.tokens, ""
    if tokens < source.tokens:  # 100% is never shown for less
        return f"{about}{min(100 * tokens / source.tokens, 99.9):.3g}% of {name}"
    passes = f"{tokens / source.tokens:,.2f}" if tokens % source.tokens else f"{tokens // source.tokens:,}"
    return f"{about}{passes} {'pass' if passes == '1' else 'passes'} over {name}"
