"""The interface that the reader of every file format implements, and helpers for dividing a file into extents."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from llmtrain.data.files import DataFile, ReadFailure
from llmtrain.presets.errors import UserError

COMPRESSION_RATIO = 4  # a guess for text


class BadRow(ValueError):
    """A row that cannot be used. A reader yields it as the row's value and goes on.

    Its message must complete the sentence "<file>, row <n> ...", as in "is not a JSON object".
    """


Value = str | np.ndarray | BadRow | None  # text, token ids as [ids], a fault, or a null


class Row(NamedTuple):
    """A document. A file that is one long document comes as several fragments, each a Row."""

    value: Value
    scored: np.ndarray | None = None  # [ids], whether predicting each id counts in the loss; None if all do
    overlap: int = 0  # how many characters or ids repeat the end of the previous fragment; 0 if there is none
    ends: bool = True  # False if another fragment follows


class Extent(NamedTuple):
    """A range of a file that can be read by itself. It holds only numbers, so that hosts can exchange it."""

    start: int  # in the reader's own unit, such as bytes or row groups
    stop: int
    size: int  # roughly its bytes, decompressed
    rows: int | None = None  # if the file's metadata states it
    tokens: int | None = None  # if the metadata states it: the targets, of which a row of n ids has n - 1


class ReadOptions(NamedTuple):
    """The `data` settings that decide what a file's rows are."""

    column: str = "text"
    text_rows: str = "file"
    delimiter: str | None = None
    token_dtype: str | None = None
    use_masks: bool = True


class Reader(ABC):
    """Reads the rows of one file. A format implements `extents`, `rows` and `place`.

    The constructor must not touch the file, because every host makes a reader for every file. Several threads may use
    one reader at once.
    """

    format: str  # the format's name, as shown to the user

    def __init__(self, file: DataFile, options: ReadOptions, cache_dir: str | None = None) -> None:
        self.file, self.name, self.options, self.cache_dir = file, file.name, options, cache_dir

    @abstractmethod
    def extents(self, size: int) -> list[Extent]:
        """Divides the whole file, in order, into extents of about `size` bytes. Reads only metadata.

        A format that cannot seek returns `whole_file(self.file)`.
        """

    @abstractmethod
    def rows(self, extent: Extent) -> Iterator[Row]:
        """Yields the extent's rows, in one pass and bounded memory. Raises UserError for damage that stops reading."""

    @abstractmethod
    def place(self, extent: Extent, index: int) -> str:
        """Where the `index`th Row of `extent` is in the file, such as "row 7". It may be slow: only errors need it."""

    def columns(self) -> list[str]:
        """The names of the file's columns, if the format has any."""
        return []

    def companions(self) -> list[DataFile]:
        """Other files that the rows depend on, such as an index."""
        return []

    def checksum(self) -> int:
        """A checksum from a few reads, for a file that is too large to read before training."""
        return self.file.sampled_checksum()

    def fault(self, place: str, error: Exception) -> UserError:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or "it is damaged"
        problem = error if isinstance(error, BadRow) else f"cannot be read: {reason}. Copy or write the file again."
        return UserError(f"{self.name}, {place} {problem}")

    @contextmanager
    def _reading(self, place: Callable[[], str], *damage: type[Exception]) -> Iterator[None]:
        """Reports a BadRow, an OSError or one of the `damage` errors as a fault of the file at `place()`.

        `place()` completes "<file>, <place> cannot be read", as "row 7" and "as Parquet," do.
        A ReadFailure passes through, because it is the store's fault and not the file's.
        """
        faults: tuple[type[Exception], ...] = (BadRow, OSError, *damage)
        try:
            yield
        except ReadFailure:
            raise
        except faults as error:
            raise self.fault(place(), error) from None


def ranges(count: int, step: int) -> Iterator[tuple[int, int]]:
    """Divides range(count) into (start, stop) pairs of `step` items each."""
    step = max(step, 1)
    return ((start, min(start + step, count)) for start in range(0, count, step))


def decompressed_size(file: DataFile) -> int:
    return file.size * (COMPRESSION_RATIO if file.codec else 1)


def whole_file(file: DataFile) -> list[Extent]:
    return [Extent(0, file.size, decompressed_size(file))] if file.size else []


def byte_extents(file: DataFile, size: int) -> list[Extent]:
    """Extents of `size` bytes, or a single one if the file is compressed and so cannot seek."""
    if file.codec:
        return whole_file(file)
    return [Extent(start, stop, stop - start) for start, stop in ranges(file.size, size)]


def runs(sizes: Sequence[int] | np.ndarray, size: int) -> Iterator[tuple[int, int]]:
    """Divides items of these `sizes` [items] into (start, stop) runs, each ending as soon as it reaches `size`."""
    before = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
    start = 0
    while start < len(sizes):
        stop = min(int(np.searchsorted(before, before[start] + max(size, 1))), len(sizes))
        yield start, stop
        start = stop
