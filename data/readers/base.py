"""What every reader offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from llmtrain.data.files import DataFile, ReadFailure
from llmtrain.presets.errors import UserError

COMPRESSION_RATIO = 4  # a guess for text


class BadRow(ValueError):
    """Its message completes "<file>, row <n> ...". A reader yields it as a row's value, and goes on."""


Value = str | np.ndarray | BadRow | None  # text, token ids, a fault, or a null


class Row(NamedTuple):
    """A document. A file that is one long document comes as several fragments, each a Row."""

    value: Value
    scored: np.ndarray | None = None  # for each id, whether predicting it counts in the loss; None if all do
    overlap: int = 0  # the characters, or the one id, that a later fragment repeats from the one before
    ends: bool = True  # False if another fragment follows


class Extent(NamedTuple):
    """A run of a file's rows that can be read without the others. It is plain numbers, so hosts can exchange it."""

    start: int  # in the reader's own unit, such as bytes or row groups
    stop: int
    size: int  # roughly its bytes, decompressed
    rows: int | None = None  # where the file states them
    tokens: int | None = None  # likewise: its ids, less one for each row that has any


class ReadOptions(NamedTuple):
    """The `data` settings that decide what a file's rows are."""

    column: str = "text"
    text_rows: str = "file"
    delimiter: str | None = None
    token_dtype: str | None = None
    use_masks: bool = True


class Reader(ABC):
    """Making one touches no file, because every host makes one for every file. Threads may share it."""

    format: str

    def __init__(self, file: DataFile, options: ReadOptions, cache_dir: str | None = None) -> None:
        self.file, self.name, self.options, self.cache_dir = file, file.name, options, cache_dir

    @abstractmethod
    def extents(self, size: int) -> list[Extent]:
        """The whole file in order, in extents of about `size` bytes where the format can seek. Reads only metadata."""

    @abstractmethod
    def rows(self, extent: Extent) -> Iterator[Row]:
        """In one pass and bounded memory. Damage that no row can be read past raises a UserError."""

    @abstractmethod
    def place(self, extent: Extent, index: int) -> str:
        """Where the `index`th Row of `extent` is in the file, such as "row 7". It may be slow: only errors need it."""

    def columns(self) -> list[str]:
        return []

    def companions(self) -> list[DataFile]:
        """Other files that the rows depend on, such as an index."""
        return []

    def checksum(self) -> int:
        """From a few reads, for a file that is too large to read before training."""
        return self.file.sampled_checksum()

    def fault(self, place: str, error: Exception) -> UserError:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or "it is damaged"
        problem = error if isinstance(error, BadRow) else f"cannot be read: {reason}. Copy or write the file again."
        return UserError(f"{self.name}, {place} {problem}")

    @contextmanager
    def _reading(self, place: Callable[[], str], *damage: type[Exception]) -> Iterator[None]:
        """Tells damage as such, and lets a failure of the store through."""
        faults: tuple[type[Exception], ...] = (BadRow, OSError, *damage)
        try:
            yield
        except ReadFailure:
            raise
        except faults as error:
            raise self.fault(place(), error) from None


def ranges(count: int, step: int) -> Iterator[tuple[int, int]]:
    step = max(step, 1)
    return ((start, min(start + step, count)) for start in range(0, count, step))


def decompressed_size(file: DataFile) -> int:
    return file.size * (COMPRESSION_RATIO if file.codec else 1)


def whole_file(file: DataFile) -> list[Extent]:
    return [Extent(0, file.size, decompressed_size(file))] if file.size else []


def byte_extents(file: DataFile, size: int) -> list[Extent]:
    if file.codec:
        return whole_file(file)
    return [Extent(start, stop, stop - start) for start, stop in ranges(file.size, size)]


def runs(sizes: Sequence[int] | np.ndarray, size: int) -> Iterator[tuple[int, int]]:
    """Cuts items of the given sizes into runs, each of which ends as soon as it reaches `size`."""
    before = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
    start = 0
    while start < len(sizes):
        stop = min(int(np.searchsorted(before, before[start] + max(size, 1))), len(sizes))
        yield start, stop
        start = stop
