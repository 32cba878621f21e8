"""Consoles that print users' text as it is, and the form in which errors reach them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from llmtrain.presets.failures import explain


def make_console(stderr: bool = False) -> Console:
    # mpirun gives its ranks a terminal, wherever its own output goes.
    terminal = False if "OMPI_COMM_WORLD_SIZE" in os.environ else None
    console = Console(stderr=stderr, force_terminal=terminal, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 160)
    return console


def say(console: Console, message: str, style: str = "") -> None:
    """Prints unwrapped, so that paths and commands can be copied."""
    console.print(Text(printable(message), style=style), soft_wrap=True)


def warn(console: Console, message: str) -> None:
    say(console, message, "yellow")


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def make_table(title: str, *columns: str) -> Table:
    table = Table(
        title=title,
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        show_header=bool(columns),
        min_width=len(title) + 2,
    )
    for column in columns:
        table.add_column(column, overflow="fold")
    return table


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # typer ends quietly when the reader of a pipe has left
    except Exception as error:
        if not (explained := explain(error)):
            raise
        fail(*explained)


def fail(message: str, code: int) -> None:
    with suppress(OSError):  # the output may be a file on the disk that filled, and the exit code still tells
        say(make_console(stderr=True), f"Error: {message}", "red")
    raise typer.Exit(code)
