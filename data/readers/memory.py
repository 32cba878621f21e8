"""Rows that are held in memory, such as the built-in text."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import Extent, Reader, ReadOptions, Row, Value, runs


class MemoryReader(Reader):
    format = "built-in"

    def __init__(self, name: str, texts: Sequence[Value | Row]) -> None:
        self._rows = [text if isinstance(text, Row) else Row(text) for text in texts]
        self._sizes = []
        digest = hashlib.sha256()
        for row in self._rows:
            content = row.value.tobytes() if isinstance(row.value, np.ndarray) else str(row.value or "").encode()
            kind = getattr(row.value, "dtype", type(row.value))
            scored = None if row.scored is None else row.scored.tobytes()
            digest.update(repr((kind, len(content), scored, row.overlap, row.ends)).encode() + content)
            self._sizes.append(len(content) + 1)
        super().__init__(_Unchanging(name, sum(self._sizes), digest.hexdigest(), name, None), ReadOptions())

    def extents(self, size: int) -> list[Extent]:
        return [Extent(start, stop, sum(self._sizes[start:stop])) for start, stop in runs(self._sizes, size)]

    def rows(self, extent: Extent) -> Iterator[Row]:
        return iter(self._rows[extent.start : extent.stop])

    def place(self, extent: Extent, index: int) -> str:
        return f"row {sum(row.ends for row in self._rows[: extent.start + index])}"


class _Unchanging(DataFile):
    """Stands in for the file of a MemoryReader. Its stamp is a digest of the rows."""

    @property
    def is_local(self) -> bool:
        return True

    def now(self) -> DataFile:
        return self

    def sampled_checksum(self) -> int:
        return int(self.stamp[:8], 16)
