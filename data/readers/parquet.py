"""Parquet, with a column of text or of lists of token ids."""

import functools
import zlib
from collections.abc import Iterator

import pyarrow.parquet as pq

from llmtrain.data.files import LARGE_REQUEST, DataFile, RangeStream
from llmtrain.data.readers.arrow import DAMAGE, batch_rows, rows_of_batch, wanted_columns
from llmtrain.data.readers.base import Extent, Reader, Row, runs

COLUMN_BUFFER = 4 << 20  # one row group can be larger than memory
TRAILER_BYTES = 8  # the footer's length and "PAR1", which end the file


@functools.lru_cache(maxsize=16)  # a footer can be megabytes, and every extent needs it
def _read_footer(file: DataFile) -> pq.FileMetaData:
    return pq.read_metadata(RangeStream(file))


def _uncompressed_size(row_group: pq.RowGroupMetaData, leaves: list[int]) -> int:
    return max(sum(row_group.column(leaf).total_uncompressed_size for leaf in leaves), 1)


class ParquetReader(Reader):
    """An extent's start and stop count row groups."""

    format = "parquet"

    def extents(self, size: int) -> list[Extent]:
        if not self.file.size:
            return []
        with self._reading(lambda: "as Parquet,", *DAMAGE):
            footer = _read_footer(self.file)
            row_groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
            leaves = self._leaves(footer)
            sizes = [_uncompressed_size(row_group, leaves) for row_group in row_groups]
        extents = []
        for start, stop in runs(sizes, size):
            rows = sum(row_group.num_rows for row_group in row_groups[start:stop])
            if rows:
                extents.append(Extent(start, stop, sum(sizes[start:stop]), rows))
        return extents

    def rows(self, extent: Extent) -> Iterator[Row]:
        footer, row_groups, done = self._footer(), range(extent.start, extent.stop), 0
        rows = sum(footer.row_group(index).num_rows for index in row_groups)
        with self._reading(lambda: self.place(extent, done), *DAMAGE), self._open(footer, row_groups) as stream:
            parquet = pq.ParquetFile(
                stream, metadata=footer, buffer_size=COLUMN_BUFFER, pre_buffer=False, page_checksum_verification=True
            )
            wanted = self._wanted(footer)
            for batch in parquet.iter_batches(batch_rows(rows, extent.size), row_groups, wanted, use_threads=False):
                yield from rows_of_batch(batch.select(wanted), self.options)
                done += len(batch)
            if done != rows:
                raise OSError("its row group and the footer differ in their numbers of rows")

    def place(self, extent: Extent, index: int) -> str:
        footer = self._footer()
        return f"row {sum(footer.row_group(number).num_rows for number in range(extent.start)) + index}"

    def columns(self) -> list[str]:
        with self._reading(lambda: "as Parquet,", *DAMAGE):
            return _read_footer(self.file).schema.to_arrow_schema().names if self.file.size else []

    def checksum(self) -> int:
        """The checksum of the footer, which holds the size and statistics of every column chunk."""
        size = self.file.size
        if not size:
            return 0
        footer_start = size - TRAILER_BYTES - self._footer().serialized_size
        return zlib.crc32(self.file.read_bytes(footer_start, size))

    def _footer(self) -> pq.FileMetaData:
        with self._reading(lambda: "as Parquet,", *DAMAGE):
            return _read_footer(self.file)

    def _wanted(self, footer: pq.FileMetaData) -> list[str]:
        return wanted_columns(self.name, footer.schema.to_arrow_schema(), self.options)

    def _leaves(self, footer: pq.FileMetaData) -> list[int]:
        """The indexes of the wanted columns' chunks in a row group.

        A list's chunk has a path like "ids.list.element".
        """
        wanted = tuple(f"{name}." for name in self._wanted(footer))
        return [leaf for leaf in range(footer.num_columns) if f"{footer.schema.column(leaf).path}.".startswith(wanted)]

    def _open(self, footer: pq.FileMetaData, row_groups: range) -> RangeStream:
        """A stream that fetches small column chunks that lie close together in one request, and others one by one."""
        leaves = self._leaves(footer)
        chunks = [footer.row_group(number).column(leaf) for number in row_groups for leaf in leaves]
        sizes = [chunk.total_compressed_size for chunk in chunks]
        starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        start, stop = min(starts), max(start + size for start, size in zip(starts, sizes, strict=True))
        if stop - start <= min(2 * sum(sizes), LARGE_REQUEST):
            return RangeStream(self.file, start, stop)
        return RangeStream(self.file)
