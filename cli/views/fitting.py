"""Fits text to a screen's width: short numbers, and lines that break only between their fields."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from llmtrain.cli.output import printable, say

GAP = "  "


def reading_width(console: Console) -> int:
    """The terminal's width. A log is read in a terminal too, so it gets $COLUMNS, or else 80."""
    return console.width if console.is_terminal else shutil.get_terminal_size().columns


def fit_fields(fields: Iterable[str], width: int, indent: str = "") -> list[str]:
    """The lines after the first are indented further. Only a field that is wider than a line breaks, at its spaces."""
    lines: list[str] = []
    for field in map(printable, filter(None, fields)):
        if lines and cell_len(lines[-1] + GAP + field) <= width:
            lines[-1] += GAP + field
        else:
            lines += _wrap(field, width, indent + GAP if lines else indent, indent + GAP)
    return lines


def say_fields(console: Console, fields: Iterable[str], style: str = "", indent: str = "") -> None:
    for line in fit_fields(fields, reading_width(console), indent):
        say(console, line, style)


def say_columns(console: Console, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A table whose first column can be copied. If that is too wide for the rest, each name gets a line to itself."""
    table = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    padded = [list(map(set_cell_size, row, widths)) for row in table]
    lines, width = [GAP.join(row).rstrip() for row in padded], reading_width(console)
    fits = max(map(cell_len, lines)) <= width
    for number, (line, cells) in enumerate(zip(lines, padded, strict=True)):
        say(console, line if fits else _with_name_above(cells, width), "bold" if number == 0 else "")


def _with_name_above(row: Sequence[str], width: int) -> str:
    """The first cell on a line of its own. The other cells stay aligned if they fit on one line."""
    name, *cells = row
    aligned = GAP + GAP.join(cells).rstrip()
    rest = [aligned] if cell_len(aligned) <= width else fit_fields(map(str.strip, cells), width, GAP)
    return "\n".join([name.rstrip(), *rest])


def say_prose(console: Console, message: str, style: str = "") -> None:
    """Breaks between words on a terminal. A log keeps the message on one line, where a search finds it."""
    for line in printable(message).splitlines():
        indent = line.removesuffix(line.lstrip())
        wrapped = _wrap(line.lstrip(), console.width, indent, indent + GAP) if console.is_terminal else [line]
        say(console, "\n".join(wrapped), style)


def _wrap(text: str, width: int, first_indent: str, indent: str) -> list[str]:
    """A word, which may be a path to copy, is never broken."""
    wrapper = textwrap.TextWrapper(width, first_indent, indent, break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(text)


def short_count(count: float) -> str:
    """Three digits, as in 512, 65.5k and 1.20B."""
    rounded = float(f"{count:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            scaled = rounded / size
            if scaled < 10:
                return f"{scaled:.2f}{suffix}"
            return f"{scaled:.1f}{suffix}" if scaled < 100 else f"{scaled:.0f}{suffix}"
    return f"{rounded:g}"


def short_duration(seconds: float) -> str:
    """The two largest units, as in 42s, 2m05s and 3d04h."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def short_loss(loss: float | None) -> str:
    if loss is None:
        return "nan"
    return f"{loss:.4f}" if abs(loss) < 1e4 else f"{loss:.2e}"
