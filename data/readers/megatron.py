"""Megatron's .bin and .idx pair. A row is a document, which is a run of sequences of token ids."""

import struct
from collections.abc import Iterator
from itertools import islice

import numpy as np

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import BadRow, Reader, Value
from llmtrain.presets.errors import UserError

# Magic, version, type code, sequences, documents + 1. Then the sequences' lengths (int32), their offsets in the
# .bin file (int64), and the first sequence of each document and of one past the last (int64).
HEADER = struct.Struct("<9sQBQQ")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
DOCUMENTS_A_READ = 256


class MegatronReader(Reader):
    format = "megatron"

    def __init__(self, file: DataFile, column: str, cache_dir: str | None) -> None:
        self.ids, self.name = file, file.name
        path = file.path[:-3] + ("IDX" if file.path.endswith("BIN") else "idx")
        if not file.fs.exists(path):
            raise UserError(f"{file.name} has no .idx file beside it. Megatron data needs both.")
        self.index = DataFile.at(file.fs, path)
        header = self.index.read_bytes(0, min(self.index.size, HEADER.size)).ljust(HEADER.size, b"\0")
        magic, version, code, self.sequences, boundaries = HEADER.unpack(header)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in DTYPES or not boundaries:
            raise UserError(f"{self.index.name} is not a Megatron index of integer tokens. Write it again.")
        self.dtype, self.rows = np.dtype(DTYPES[code]), boundaries - 1
        self.offsets_at, self.documents_at = HEADER.size + 4 * self.sequences, HEADER.size + 12 * self.sequences
        if self.index.size < self.documents_at + 8 * boundaries:
            raise UserError(f"{self.index.name} is truncated. Copy or write it again.")
        if [self._words(self.documents_at, row, row + 1)[0] for row in (0, self.rows)] != [0, self.sequences]:
            raise UserError(f"{self.index.name} has sequences outside every document. Write it again.")
        self.row_bytes, self.checksum = file.size, file.sampled_checksum() ^ self.index.sampled_checksum()
        last = max(self.sequences - 1, 0), self.sequences
        end = (
            sum(self._words(self.offsets_at, *last)) + sum(self._words(HEADER.size, *last, "<i4")) * self.dtype.itemsize
        )
        if end != file.size:
            raise UserError(
                f"{file.name} has {file.size:,} bytes, but its index ends row {self.rows - 1} at {end:,}. "
                "One is truncated or from another run. Copy or write both again."
            )

    def values(self, start: int, stop: int) -> Iterator[Value]:
        self.ids.check_unchanged()
        self.index.check_unchanged()
        with self.ids.open() as stream:
            for first in range(start, stop, DOCUMENTS_A_READ):
                bounds = self._words(self.documents_at, first, min(first + DOCUMENTS_A_READ, stop) + 1)
                if bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > self.sequences:
                    raise BadRow("or one soon after it has a damaged index entry. Write the .idx file again.")
                lengths = self._words(HEADER.size, bounds[0], bounds[-1], "<i4")
                offsets = self._words(self.offsets_at, bounds[0], bounds[-1])
                sequences = zip(offsets, lengths, strict=True)
                for count in np.diff(bounds).tolist():
                    parts = []
                    for offset, length in islice(sequences, count):
                        size = length * self.dtype.itemsize
                        if min(offset, size) < 0 or offset + size > self.ids.size:
                            raise BadRow("lies outside the file, which is truncated or has the wrong index.")
                        stream.seek(offset)
                        parts.append(stream.read(size))
                    yield np.frombuffer(b"".join(parts), self.dtype)

    def _words(self, table_at: int, start: int, stop: int, dtype: str = "<i8") -> list[int]:
        size = np.dtype(dtype).itemsize
        return np.frombuffer(self.index.read_bytes(table_at + start * size, table_at + stop * size), dtype).tolist()
