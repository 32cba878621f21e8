"""A .json file: an array of objects, indented objects one after another, or JSONL."""

import functools
import io
import json
import re
from collections.abc import Iterator
from typing import TextIO

from pydantic_core import from_json

from llmtrain.data.readers.base import BadRow, Extent, Row, whole_file
from llmtrain.data.readers.columns import record_row
from llmtrain.data.readers.jsonl import JsonlReader
from llmtrain.data.readers.text import NOT_UTF8, SURROGATE, has_surrogate
from llmtrain.presets.errors import UserError

HEAD_BYTES = READ_CHARACTERS = 1 << 20
# No JSON token but a string is longer than this, so an error this near the buffer's end may only need more text.
LONGEST_TOKEN = 16
# The start of an array, or of an object that goes on over the next line.
MULTILINE_START = re.compile(r"\[|\{(.*[,:\[{])?[ \t]*[\r\n]+[ \t]*[\"\]}]|\{[ \t]*[\r\n]")
NOT_SPACE = re.compile(r"[^ \t\n\r]")


class JsonReader(JsonlReader):
    format = "json"

    def extents(self, size: int) -> list[Extent]:
        self._refuse_wrapper()
        return super().extents(size) if self._holds_lines else whole_file(self.file)

    def rows(self, extent: Extent) -> Iterator[Row]:
        if extent.start or self._holds_lines:
            return super().rows(extent)
        return map(self._row, self._elements())

    def place(self, extent: Extent, index: int) -> str:
        return super().place(extent, index) if self._holds_lines else f"row {index}"

    def columns(self) -> list[str]:
        if self._holds_lines:
            return super().columns()
        first = next(self._elements(stop=0), None)
        return list(first) if isinstance(first, dict) else []

    def _row(self, element: object) -> Row:
        record = {self.options.column: element} if isinstance(element, str) else element
        if not isinstance(record, dict):
            return Row(BadRow('is not a JSON object. Write each row as one, such as {"text": "..."}.'))
        row = record_row(record, self.options)
        if isinstance(row.value, str) and has_surrogate(row.value):
            return Row(SURROGATE.sub("\ufffd", row.value))
        return row

    def _elements(self, stop: int | None = None) -> Iterator[object]:
        done = 0
        with self._reading(lambda: f"row {done}"), self.file.open(0, self.file.codec, stop) as stream:
            try:
                for element in Scanner(io.TextIOWrapper(stream, "utf-8-sig")).elements():
                    yield element
                    done += 1
            except UnicodeDecodeError:
                raise UserError(f"{self.name} {NOT_UTF8}") from None

    def _head(self, size: int) -> str:
        with self._reading(lambda: "as JSON,"), self.file.open(0, self.file.codec, stop=0) as stream:
            return stream.read(size).decode("utf-8-sig", "replace").lstrip()

    @functools.cached_property
    def _holds_lines(self) -> bool:
        """Whether the file is really JSONL."""
        return not MULTILINE_START.match(self._head(1 << 15))

    def _refuse_wrapper(self) -> None:
        """Refuses a single object that wraps all the rows: it would have to be loaded whole, and its layout guessed."""
        head, column = self._head(HEAD_BYTES), self.options.column
        if not head.startswith("{") or _has_second_value(head):
            return
        try:
            record = from_json(head, allow_partial="trailing-strings")
        except ValueError:
            return
        if isinstance(record.get(column), dict):
            raise UserError(f'{self.name} is one object of columns. Write rows, as pandas does with orient="records".')
        for key, value in record.items():
            if column not in record and isinstance(value, list) and value and isinstance(value[0], dict):
                raise UserError(
                    f"{self.name} is one object, with its rows under {key!r}. "
                    f"Save that array alone: jq '.[{json.dumps(key)}]' {self.file.basename} > rows.json"
                )


def _has_second_value(text: str) -> bool:
    try:
        _, first_value_end = json.JSONDecoder().raw_decode(text)
        return bool(text[first_value_end:].strip())
    except (ValueError, RecursionError):
        return False


class Scanner:
    """Parses one element at a time from a buffer, which grows only to hold a large one."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.buffer = ""
        self.at = 0  # the next character to parse in the buffer
        self.lines_dropped = 0  # the line breaks before the buffer
        self.decoder = json.JSONDecoder()

    def elements(self) -> Iterator[object]:
        """Yields each top-level value, or the elements of that value if it is an array."""
        while self._peek():
            if not self._skip("["):
                yield self._value()
            elif not self._skip("]"):
                yield self._value()
                while self._skip(","):
                    yield self._value()
                if not self._skip("]"):
                    raise self._not_json("Expecting ',' or ']'", self.at)

    def _value(self) -> object:
        self._peek()
        while True:
            try:
                value, stop = self.decoder.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                may_be_incomplete = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - LONGEST_TOKEN
                if not (may_be_incomplete and self._read_more()):
                    raise self._not_json(error.msg.removesuffix(" at").removesuffix(" starting"), error.pos) from None
            except (ValueError, RecursionError):
                raise self._not_json("A value is nested too deeply, or a number is too long", self.at) from None
            else:
                number_may_go_on = isinstance(value, int | float) and stop > len(self.buffer) - LONGEST_TOKEN
                if not (number_may_go_on and self._read_more()):
                    self.at = stop
                    return value

    def _peek(self) -> str:
        """The next character after white space; empty at the end."""
        while not (found := NOT_SPACE.search(self.buffer, self.at)):
            self.at = len(self.buffer)
            if not self._read_more():
                return ""
        self.at = found.start()
        return found[0]

    def _skip(self, character: str) -> bool:
        found = self._peek() == character
        if found:
            self.at += 1
        return found

    def _read_more(self) -> bool:
        more = self.stream.read(max(READ_CHARACTERS, len(self.buffer) - self.at))
        if more:
            self.lines_dropped += self.buffer.count("\n", 0, self.at)
            self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)

    def _not_json(self, reason: str, at: int) -> BadRow:
        if not self.buffer[at:].strip():
            return BadRow("is cut off by the end of the file. Copy or write the file again.")
        line = self.lines_dropped + self.buffer.count("\n", 0, at) + 1
        return BadRow(f"is not JSON ({reason}, on line {line}, at {self.buffer[at : at + 20]!r}). Mend it.")
