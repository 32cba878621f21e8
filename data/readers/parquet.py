"""Parquet, with a column of text or of lists of token ids."""

import functools
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import BadRow, Reader, Value, no_such_column, wrong_kind
from llmtrain.presets.errors import UserError

DAMAGE = (pa.ArrowException, OSError, UnicodeError)


@functools.lru_cache(maxsize=16)  # a footer can be megabytes, and lanes come back to it for every row group
def _metadata(file: DataFile) -> Any:
    with file.open() as stream:
        return pq.read_metadata(stream)


class ParquetReader(Reader):
    format = "parquet"
    seek_advice = "a row group can only be read from its start. Rewrite it with smaller groups (row_group_size=1000)"

    def __init__(self, file: DataFile, column: str, cache_dir: str | None) -> None:
        self.file, self.name, self.column = file, file.name, column
        try:
            metadata = _metadata(file)
            self._check_column(metadata.schema.to_arrow_schema())
        except BadRow as error:
            raise UserError(f"{self.name} {error}") from None
        except DAMAGE as error:
            raise self.fault("as Parquet,", error) from None
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        *starts, self.rows = accumulate((group.num_rows for group in groups), initial=0)
        self.seek_points = self.group_starts = starts
        self.row_bytes = sum(group.total_byte_size for group in groups)
        # The footer holds the size and statistics of every column chunk.
        self.checksum = zlib.crc32(file.read_bytes(file.size - metadata.serialized_size - 8, file.size))

    def columns(self) -> list[str]:
        return _metadata(self.file).schema.to_arrow_schema().names

    def values(self, start: int, stop: int) -> Iterator[Value]:
        self.file.check_unchanged()
        groups = range(bisect_right(self.group_starts, start) - 1, bisect_right(self.group_starts, stop - 1))
        row = self.group_starts[groups[0]]
        # In batches of about a megabyte, because one row group can be larger than memory.
        batch_rows = min(max((1 << 20) * self.rows // max(self.row_bytes, 1), 1), 1024)
        try:
            with self.file.open() as stream:
                options = {"buffer_size": 1 << 16, "pre_buffer": False, "page_checksum_verification": True}
                parquet = pq.ParquetFile(stream, metadata=_metadata(self.file), **options)
                for batch in parquet.iter_batches(batch_rows, groups, [self.column], use_threads=False):
                    yield from self._convert(batch.column(0)[max(start - row, 0) : stop - row])
                    row += len(batch)
                    if row >= stop:
                        return
        except DAMAGE as error:
            raise OSError(error) from None

    def _check_column(self, schema: Any) -> None:
        if schema.names.count(self.column) != 1:
            raise no_such_column(self.column, schema.names)
        kind = schema.field(self.column).type
        self.holds_ids = "list" in str(kind) and pa.types.is_integer(getattr(kind, "value_type", kind))
        if not self.holds_ids and ("string" not in str(kind) or kind.num_fields):
            raise wrong_kind(self.column, kind)

    def _convert(self, column: Any) -> Iterator[Value]:
        if not self.holds_ids:
            yield from column.to_pylist()
            return
        for row in column:
            if (ids := row.values) is not None and ids.null_count:
                raise BadRow("holds a null among its token ids. Mend the row.")
            yield None if ids is None else ids.to_numpy()
