"""JSONL: one JSON object on each line."""

import re
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from llmtrain.data.readers.base import BadRow, Extent, Row
from llmtrain.data.readers.columns import record_row
from llmtrain.data.readers.lines import LONG_LINE, Line, LineReader, checked_fragments
from llmtrain.data.readers.text import NOT_UTF8

SURROGATE_PAIR = rb"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
ESCAPE = re.compile(SURROGATE_PAIR + rb"|(?P<lone>\\u[dD][89a-fA-F][0-9a-fA-F]{2})|\\.")
STRING = re.compile(rb'"([^"\\]*+(?:\\.[^"\\]*+)*+)"?')
# Up to a megabyte of a string's content, in whole characters and whole escapes.
STRING_SEGMENT = re.compile(rb"(?:[^\\]{1,1024}+[\x80-\xbf]*+|" + SURROGATE_PAIR + rb"|\\u.{4}|\\.){1,1024}+")
LONG_STRING = 1 << 16


class JsonlReader(LineReader):
    format = "jsonl"

    def columns(self) -> list[str]:
        # Only the first row is needed, so `expected_stop` asks the store to read nothing ahead.
        for _, line in self._lines(Extent(0, self.file.size, self.file.size), expected_stop=0):
            try:
                outline, _ = _without_long_strings(line)
                return list(_record(outline))
            except BadRow:
                break
        return []

    def _rows_of(self, line: Line) -> Iterable[Row]:
        try:
            if len(line) > LONG_LINE:
                return self._rows_of_long(line)
            return [record_row(_record(line), self.options)]
        except BadRow as error:
            return [Row(BadRow(*error.args))]  # without the traceback, which would keep the line alive

    def _rows_of_long(self, line: Line) -> Iterable[Row]:
        """Parses the line without its long strings, then decodes the wanted string a segment at a time."""
        outline, long_strings = _without_long_strings(line)
        row = record_row(_record(outline), self.options)
        if not isinstance(row.value, str) or row.value not in long_strings:
            return [row]
        start, stop = long_strings[row.value]

        def segments() -> Iterator[str]:
            return (_parse(b'"%b"' % segment[0]) for segment in STRING_SEGMENT.finditer(line, start, stop))

        return checked_fragments(segments)


def _without_long_strings(line: Line) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """Replaces each long string with a unique name. Returns that line, and each name's range in the original."""
    chunks, long_strings, done = [], {}, 0
    for string in STRING.finditer(line):
        start, stop = string.span(1)
        if stop - start > LONG_STRING:
            name = uuid.uuid4().hex
            chunks += [line[done:start], name.encode()]
            long_strings[name], done = (start, stop), stop
    return b"".join([*chunks, line[done:]]), long_strings


def _record(line: Line) -> dict[str, Any]:
    record = _parse(line)
    if not isinstance(record, dict):
        raise BadRow(f'is not a JSON object. Write one a line, such as {{"text": "..."}}{_rename_advice(line)}.')
    return record


def _parse(line: Line) -> Any:
    try:
        return from_json(line)  # faster than json on lists of ids, and bounded in depth
    except ValueError:  # try again without a byte order mark, and with lone surrogates replaced
        mended = ESCAPE.sub(lambda escape: rb"\ufffd" if escape["lone"] else escape[0], line)
    try:
        return from_json(mended.decode("utf-8-sig").rstrip("\n"))
    except UnicodeDecodeError:
        raise BadRow(NOT_UTF8) from None
    except ValueError as error:
        reason = str(error).replace("line 1 ", "")
        raise BadRow(
            f"is not JSON by itself ({reason}). Write one valid object a line{_rename_advice(line)}."
        ) from None


def _rename_advice(line: Line) -> str:
    opens_more = re.match(rb"(\xef\xbb\xbf)?\s*(\[\s*(\{|$)|\{\s*$)", line)
    return ", or end the name in .json if the file is one array or is indented" if opens_more else ""
