"""Text and JSONL: one row a line. Blank lines are not rows."""

import io
import zlib
from array import array
from collections.abc import Iterator
from itertools import filterfalse, islice
from typing import Any

import numpy as np
from pydantic_core import from_json

from llmtrain.data.files import DataFile
from llmtrain.data.index import RowIndex
from llmtrain.data.readers.base import COMPRESSED_ADVICE, BadRow, Reader, Value, no_such_column, wrong_kind


class TextReader(Reader):
    format = "text"

    def __init__(self, file: DataFile, column: str, cache_dir: str | None) -> None:
        self.file, self.name, self.column = file, file.name, column
        self.index = RowIndex(cache_dir, file, f"{self.format} column {column}", self._scan)
        self.rows, self.row_bytes, self.checksum = self.index.rows, self.index.row_bytes, self.index.checksum
        if file.codec:
            self.seek_points, self.seek_advice = [0], COMPRESSED_ADVICE

    def values(self, start: int, stop: int) -> Iterator[Value]:
        self.file.check_unchanged()
        return map(self._value, islice(filterfalse(_is_blank, self._lines(self.index.offset(start))), stop - start))

    def _scan(self) -> Iterator[tuple[int, int, int]]:
        """Parses every line now: mending one in mid-run would change the data under the run's checkpoints."""
        offset = checksum = row = 0
        number = 1
        try:
            for line in self._lines(0):
                if not _is_blank(line):
                    value = self._value(line)
                    content = (value.tobytes() if isinstance(value, np.ndarray) else (value or "").encode()) + b"\n"
                    checksum = zlib.crc32(content, checksum)
                    yield offset, len(content), checksum
                    row += 1
                offset, number = offset + len(line), number + 1
        except (BadRow, OSError) as error:
            raise self.fault(f"line {number} (row {row})", error) from None

    def _lines(self, offset: int) -> Iterator[str]:
        # Latin-1 maps bytes to characters one to one, so lines of any ending can be measured before they are decoded.
        with self.file.open(offset, self.file.codec) as stream:
            yield from io.TextIOWrapper(stream, encoding="latin-1", newline="")

    def _value(self, line: str) -> Value:
        return _decode(line)


class JsonlReader(TextReader):
    format = "jsonl"

    def columns(self) -> list[str]:
        return list(_parse(next(filterfalse(_is_blank, self._lines(0)), "{}")))

    def _value(self, line: str) -> Value:
        record = _parse(line)
        if self.column not in record:
            raise no_such_column(self.column, record)
        value = record[self.column]
        if isinstance(value, str | None):
            return value
        if not isinstance(value, list):
            raise wrong_kind(self.column, type(value).__name__)
        try:
            return np.frombuffer(array("q", value), np.int64)  # unlike NumPy, array refuses to round a float
        except (TypeError, OverflowError):
            raise BadRow("holds a list with something that is not a token id. Mend the row.") from None


def _is_blank(line: str) -> bool:
    return not line.removeprefix("\xef\xbb\xbf").strip(" \t\r\n")


def _decode(line: str) -> str:
    try:
        return line.rstrip("\r\n").encode("latin-1").decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadRow("is not valid UTF-8. Save the file as UTF-8.") from None


def _parse(line: str) -> dict[str, Any]:
    text = _decode(line)
    try:
        record = from_json(text)  # faster than json on lists of ids, and bounded in depth
    except ValueError as error:
        raise BadRow(f"is not JSON ({str(error).replace('line 1 ', '')}). Write one valid object a line.") from None
    if not isinstance(record, dict):
        raise BadRow('is not a JSON object. Write one a line, such as {"text": "..."}.')
    return record
