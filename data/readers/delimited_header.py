"""Finds the header of a CSV or TSV file, and with it the separator."""

import csv
import re
from typing import NamedTuple

from llmtrain.data.readers.base import BadRow
from llmtrain.data.readers.columns import no_such_column
from llmtrain.data.readers.text import NOT_UTF8, has_surrogate

HEAD_LINES = 50
IDENTIFIER = re.compile(r"[^\W\d]\w*")
NOTE = re.compile(r'#|"?sep=', re.IGNORECASE)  # a comment, or Excel's line that names the separator


class Header(NamedTuple):
    line: int  # counted from 1
    delimiter: str
    names: list[str]
    column: int  # the index of data.column in `names`
    named_width: int  # without the unnamed columns that a spreadsheet may add at the end
    quoted: bool  # the header's line has a double quote
    spaced: bool  # a space follows each separator

    def is_repeated_by(self, fields: list[str]) -> bool:
        """Whether a row repeats the header, as happens in files that were joined end to end."""
        if len(fields) == 1 or len(fields) != len(self.names):
            return False
        return all(field.strip('\ufeff" ') == name for field, name in zip(fields, self.names, strict=True))


def find_header(head: list[str], delimiters: list[str], column: str) -> Header | None:
    """Finds the first line of `head` that names `column`. Returns None if the file is blank."""
    for index, line in enumerate(head):
        fitting = [delimiter for delimiter in delimiters if column in _cells(line, delimiter)]
        if not fitting or (line.startswith("#") and len(_cells(line, fitting[0])) < 2):
            continue
        delimiter = max(fitting, key=lambda each: len(_cells(line, each)))
        names = _cells(line, delimiter)
        if names.count(column) > 1:
            raise BadRow(f"has several columns named {column!r}. Rename all but one.")
        if (other := _other_header(head[:index], delimiter, names)) is not None:
            raise BadRow(
                f"has {column!r} on line {index + 1}, but line {other} looks like the header. "
                "Remove the lines above the header, or set data.column to a name in it."
            )
        named_width = max(place for place, name in enumerate(names, 1) if name)
        spaced = delimiter != "\t" and 0 < line.count(delimiter) == line.count(f"{delimiter} ")
        return Header(index + 1, delimiter, names, names.index(column), named_width, '"' in line, spaced)
    names = likely_names(head, delimiters)
    if not names and len(head) < HEAD_LINES:
        return None
    if any(has_surrogate(name) or "\0" in name for name in names):
        raise BadRow(NOT_UTF8)
    if len(names) == 1 and column in re.split(r"\W+", names[0]):
        raise BadRow(f"has the header {names[0]!r}. Set data.delimiter to the character between its names.")
    if not all(map(_is_name, names)):
        raise BadRow(f"has no header that names column {column!r}. Add one as its first line, or set data.column.")
    raise no_such_column(column, names)


def likely_names(head: list[str], delimiters: list[str]) -> list[str]:
    """The cells of the first of the top three rows that holds only identifiers, or else those of the top row."""
    rows = []
    for line in head:
        if not NOTE.match(line):
            cells = max((_nonempty_cells(line, delimiter) for delimiter in delimiters), key=len)
            if cells:
                rows.append(cells)
    for cells in rows[:3]:
        if all(IDENTIFIER.fullmatch(cell) for cell in cells):
            return cells
    return rows[0] if rows else []


def _other_header(above: list[str], delimiter: str, names: list[str]) -> int | None:
    """The line number of a likelier header `above` the supposed one, or None.

    If a table of the same width runs down to the supposed header, then that line is only a row that happens to hold the
    column's name.
    """
    width, found = sum(map(bool, names)), None
    for number, line in enumerate(above, 1):
        filled = len(_nonempty_cells(line, delimiter))
        if not filled:
            found = None
        elif found is None and filled >= width and not NOTE.match(line):
            found = number
    is_title = width == 1 and found is not None and len(above) - found < 2
    return None if is_title else found


def _is_name(cell: str) -> bool:
    return len(cell) <= 40 and not cell.isdecimal()


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "), [])
    return [cell.strip() for cell in cells]


def _nonempty_cells(line: str, delimiter: str) -> list[str]:
    return [cell for cell in _cells(line, delimiter) if cell]
