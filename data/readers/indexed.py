"""Token ids with an index of documents beside them: Megatron's .bin and .idx, and datatrove's .ds and .ds.index."""

import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import Extent, Row, ranges, runs
from llmtrain.data.readers.flat import FlatReader, documents_before, read_document
from llmtrain.presets.errors import UserError

# Magic, version, type code, sequences, documents + 1. Then the sequences' lengths (int32), their offsets in the
# .bin file (int64), and the first sequence of each document and of one past the last (int64).
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
DOCUMENTS_PER_READ = 1 << 20


class Documents(NamedTuple):
    """Each document is a run of sequences, and each sequence a range of bytes."""

    bounds: np.ndarray  # [documents + 1], the first sequence of each document, and one past the last
    starts: np.ndarray  # [sequences], in bytes
    stops: np.ndarray  # [sequences], in bytes


def _invalid_ranges(starts: np.ndarray, stops: np.ndarray, limit: int) -> np.ndarray:
    """For `starts` and `stops` of [n], whether each range is reversed or reaches outside 0 to `limit`."""
    return (starts < 0) | (starts > stops) | (stops > limit)


class Index(ABC):
    """The index `file` that says where the documents are in the file of `ids`."""

    dtype: np.dtype
    count: int  # of documents

    def __init__(self, file: DataFile, ids: DataFile) -> None:
        self.file, self.ids = file, ids

    @abstractmethod
    def documents(self, start: int, stop: int) -> Documents: ...

    def _read_table(self, table_at: int, start: int, stop: int, dtype: str = "<i8") -> np.ndarray:
        """Entries `start` to `stop` of the table of integers that begins at byte `table_at` of the index."""
        size = np.dtype(dtype).itemsize
        content = self.file.read_bytes(table_at + start * size, table_at + stop * size)
        if len(content) != (stop - start) * size:
            raise UserError(f"{self.file.name} is truncated. Copy or write it again.")
        return np.frombuffer(content, dtype).astype(np.int64)

    def _damaged(self, row: int) -> UserError:
        return UserError(f"{self.file.name} has a damaged entry for row {row}. Copy or write it again.")

    def _mismatch(self, end: str) -> UserError:
        return UserError(
            f"{self.ids.name} has {self.ids.size:,} bytes, but its index ends row {self.count - 1} at {end}. "
            "One is truncated or from another run. Copy or write both again."
        )


class MegatronIndex(Index):
    def __init__(self, file: DataFile, ids: DataFile) -> None:
        super().__init__(file, ids)
        size = MEGATRON_HEADER.size
        magic, version, code, sequences, bounds = MEGATRON_HEADER.unpack(file.read_bytes(0, size).ljust(size, b"\0"))
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in MEGATRON_DTYPES or not bounds:
            raise UserError(f"{file.name} is not a Megatron index of integer tokens. Write it again.")
        self.dtype, self.count, self.sequences = np.dtype(MEGATRON_DTYPES[code]), bounds - 1, sequences
        self.lengths_at, self.offsets_at, self.bounds_at = size, size + 4 * sequences, size + 12 * sequences
        if file.size < self.bounds_at + 8 * bounds:
            raise UserError(f"{file.name} is truncated. Copy or write it again.")
        if not self.count and ids.size:
            raise self._mismatch("0")

    def documents(self, start: int, stop: int) -> Documents:
        bounds = self._read_table(self.bounds_at, start, stop + 1)
        wrong = _invalid_ranges(bounds[:-1], bounds[1:], self.sequences)
        if wrong.any():
            raise self._damaged(start + int(wrong.argmax()))
        first, last = int(bounds[0]), int(bounds[-1])
        if (start == 0 and first != 0) or (stop == self.count and last != self.sequences):
            raise UserError(f"{self.file.name} has sequences outside every document. Write it again.")
        starts = self._read_table(self.offsets_at, first, last)
        stops = starts + self._read_table(self.lengths_at, first, last, "<i4") * self.dtype.itemsize
        if last == self.sequences and first < last and stops[-1] != self.ids.size:
            raise self._mismatch(f"{stops[-1]:,}")
        wrong = _invalid_ranges(starts, stops, self.ids.size)
        if wrong.any():
            row = start + int(np.searchsorted(bounds, first + wrong.argmax(), "right")) - 1
            raise UserError(
                f"{self.ids.name}, row {row} lies outside the file, which is truncated or has the wrong index. "
                "Copy or write both again."
            )
        return Documents(bounds - first, starts, stops)


class DatatroveIndex(Index):
    """This index holds the end of each document, counted in ids."""

    def __init__(self, file: DataFile, ids: DataFile) -> None:
        super().__init__(file, ids)
        if file.size % 8:
            raise UserError(f"{file.name} is truncated. Copy or write it again.")
        self.count = file.size // 8
        self.tokens = int(self._read_table(0, self.count - 1, self.count)[0]) if self.count else 0
        if ids.size not in (2 * self.tokens, 4 * self.tokens):
            raise self._mismatch(f"token {self.tokens:,}")
        self.dtype = np.dtype("<u2" if ids.size == 2 * self.tokens else "<u4")

    def documents(self, start: int, stop: int) -> Documents:
        ends = self._read_table(0, start - 1, stop) if start else np.concatenate([[0], self._read_table(0, 0, stop)])
        wrong = _invalid_ranges(ends[:-1], ends[1:], self.tokens)
        if wrong.any():
            raise self._damaged(start + int(wrong.argmax()))
        return Documents(np.arange(len(ends)), ends[:-1] * self.dtype.itemsize, ends[1:] * self.dtype.itemsize)


class IndexedReader(FlatReader):
    """An extent's start and stop count documents. Without its index, the file is read as a flat one."""

    index_type: type[Index]

    @abstractmethod
    def _index_path(self) -> str: ...

    def extents(self, size: int) -> list[Extent]:
        if (index := self._index) is None:
            return super().extents(size)
        extents = []
        for first, last in ranges(index.count, DOCUMENTS_PER_READ):
            bounds, starts, stops = index.documents(first, last)
            bytes_before_sequence = np.concatenate([[0], np.cumsum(stops - starts)])
            sizes = np.diff(bytes_before_sequence[bounds])  # [documents], in bytes
            tokens = np.maximum(sizes // index.dtype.itemsize - 1, 0)
            for start, stop in runs(sizes, size):
                total, predicted = int(sizes[start:stop].sum()), int(tokens[start:stop].sum())
                extents.append(Extent(first + start, first + stop, max(total, 1), stop - start, predicted))
        return extents

    def rows(self, extent: Extent) -> Iterator[Row]:
        if (index := self._index) is None:
            yield from super().rows(extent)
            return
        bounds, starts, stops = index.documents(extent.start, extent.stop)
        byte_ranges = list(zip(starts.tolist(), stops.tolist(), strict=True))
        with self._reading(lambda: "as token ids,"), self.file.open(stop=int(stops.max(initial=0))) as stream:
            for first, last in pairwise(bounds.tolist()):
                yield from read_document(stream, byte_ranges[first:last], index.dtype)

    def place(self, extent: Extent, index: int) -> str:
        if self._index is None:
            return super().place(extent, index)
        return f"row {extent.start + documents_before(self.rows(extent), index)}"

    def companions(self) -> list[DataFile]:
        return [self._index_file] if self._index_file else []

    def checksum(self) -> int:
        return self.file.sampled_checksum() ^ (self._index_file.sampled_checksum() if self._index_file else 0)

    @functools.cached_property
    def _index_file(self) -> DataFile | None:
        return self.file.sibling(self._index_path())

    @functools.cached_property
    def _index(self) -> Index | None:
        return self.index_type(self._index_file, self.file) if self._index_file else None


class BinReader(IndexedReader):
    format = "bin"
    index_type = MegatronIndex
    missing_index = " If it is Megatron data, put its .idx file beside it instead."

    def _index_path(self) -> str:
        stem = self.file.path[: -len("bin")]
        return stem + ("IDX" if self.file.path.endswith("BIN") else "idx")


class DatatroveReader(IndexedReader):
    format = "datatrove"
    index_type = DatatroveIndex
    missing_index = " Or put its .ds.index file beside it, which also marks its documents."

    def _index_path(self) -> str:
        return f"{self.file.path}.index"
