"""What every reader offers."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from llmtrain.presets.errors import UserError, suggest

Value = str | np.ndarray | None  # text, token ids, or a null


class Row(NamedTuple):
    file: str
    number: int
    value: Value


class BadRow(ValueError):
    """Its message completes "<file>, row <n> ..."."""


class Reader(ABC):
    format: str
    name: str
    rows: int
    row_bytes: int  # roughly the size of all rows, decompressed
    checksum: int
    seek_points: Sequence[int] | None = None  # the only rows at which reading can start; None for any row
    seek_advice = ""

    @abstractmethod
    def values(self, start: int, stop: int) -> Iterator[Value]: ...

    def columns(self) -> list[str]:
        return []

    def stream(self, start: int, stop: int) -> Generator[Row, None, None]:
        """Exactly the rows from `start` to `stop`, or an error that names the one that is wrong."""
        number = start
        try:
            for value in self.values(start, stop):
                yield Row(self.name, number, value)
                number += 1
            if number != stop:
                raise BadRow("is missing, as the file ends early. Copy or write it again.")
        except (BadRow, OSError) as error:
            raise self.fault(f"row {number}", error) from None

    def fault(self, place: str, error: Exception) -> UserError:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or "it is damaged"
        problem = error if isinstance(error, BadRow) else f"cannot be read: {reason}. Copy or write the file again."
        return UserError(f"{self.name}, {place} {problem}")


class MemoryReader(Reader):
    format = "built-in"

    def __init__(self, name: str, texts: Sequence[str]) -> None:
        self.name, self.texts = name, texts
        whole = "".join(texts).encode()
        self.rows, self.row_bytes, self.checksum = len(texts), len(whole), zlib.crc32(whole)

    def values(self, start: int, stop: int) -> Iterator[Value]:
        return iter(self.texts[start:stop])


def no_such_column(column: str, columns: Any) -> BadRow:
    return BadRow(f"has no column {column!r}; set data.column. {suggest(column, sorted(columns))}")


def wrong_kind(column: str, kind: object) -> BadRow:
    return BadRow(f"holds {kind} in column {column!r}, not text or a list of token ids. Set data.column to another.")


COMPRESSED_ADVICE = "a compressed file can only be read from its start. Decompress it, or split it into more files"
