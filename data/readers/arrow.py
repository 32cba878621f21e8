"""Arrow's stream and file formats, and the rows of a record batch from any source."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from llmtrain.data.files import RangeStream
from llmtrain.data.readers.base import Extent, Reader, ReadOptions, Row, ranges, whole_file
from llmtrain.data.readers.columns import MASK_COLUMNS, no_such_column, record_row, wrong_kind
from llmtrain.presets.errors import UserError

DAMAGE = (pa.ArrowException, UnicodeError)
BATCH_ROWS, BATCH_BYTES = 1024, 1 << 20
TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


class ArrowReader(Reader):
    format = "arrow"

    def extents(self, size: int) -> list[Extent]:
        if self.file.size:
            wanted_columns(self.name, self._schema, self.options)
        return whole_file(self.file)

    def rows(self, extent: Extent) -> Iterator[Row]:
        done = 0
        with self._reading(lambda: f"row {done}", *DAMAGE), self._open(extent.stop) as (schema, batches):
            wanted = wanted_columns(self.name, schema, self.options)
            for batch in batches:
                batch = batch.select(wanted)
                batch.validate(full=True)  # the format has no checksum, and Arrow trusts the offsets in it
                for start, stop in ranges(len(batch), batch_rows(len(batch), batch.nbytes)):
                    yield from rows_of_batch(batch[start:stop], self.options)
                done += len(batch)

    def place(self, extent: Extent, index: int) -> str:
        return f"row {index}"

    def columns(self) -> list[str]:
        return self._schema.names if self.file.size else []

    @functools.cached_property
    def _schema(self) -> pa.Schema:
        with self._reading(lambda: "as Arrow,", *DAMAGE), self._open(stop=0) as (schema, _):
            return pa.schema(list(zip(schema.names, schema.types, strict=True)))

    @contextmanager
    def _open(self, stop: int) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with RangeStream(self.file, 0, stop) as stream:
            magic = stream.read(6)
            stream.seek(0)
            if magic.startswith(b"FEA1"):
                raise UserError(f"{self.name} is in Feather's first version. Write it again with version=2.")
            if magic == b"ARROW1":
                file = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
                yield file.schema, map(file.get_batch, range(file.num_record_batches))
            else:
                batches = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
                yield batches.schema, batches


def wanted_columns(name: str, schema: pa.Schema, options: ReadOptions) -> list[str]:
    """Checks the type of data.column, and returns its name followed by those of the mask columns to read."""
    column = options.column
    if schema.names.count(column) > 1:
        raise UserError(f"{name} has several columns named {column!r}. Write it again with one.")
    if column not in schema.names:
        raise UserError(f"{name} {no_such_column(column, schema.names)}")
    kind = schema.field(column).type
    if _holds_text(kind):
        return [column]
    if not isinstance(kind, LIST_TYPES) or not (pa.types.is_integer(kind.value_type) or kind.value_type == pa.null()):
        raise UserError(f"{name} {wrong_kind(column, kind)}")
    masks = [mask for mask in MASK_COLUMNS if options.use_masks and mask != column and schema.names.count(mask) == 1]
    return [column, *(mask for mask in masks if isinstance(schema.field(mask).type, LIST_TYPES))]


def batch_rows(rows: int, size: int) -> int:
    """How many of `rows`, which take `size` bytes, to convert at a time."""
    return min(max(BATCH_BYTES * rows // max(size, 1), 1), BATCH_ROWS)


def rows_of_batch(batch: pa.RecordBatch, options: ReadOptions) -> Iterator[Row]:
    names = batch.schema.names
    for values in zip(*map(_values, batch.columns), strict=True):
        yield record_row(dict(zip(names, values, strict=True)), options)


def _holds_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _holds_text(kind.value_type)
    return kind in TEXT_TYPES or pa.types.is_fixed_size_binary(kind) or pa.types.is_null(kind)


def _values(column: pa.Array) -> Sequence[object]:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column.type, LIST_TYPES):
        return [_numbers(row.values) for row in column]
    try:
        return column.to_pylist()
    except UnicodeDecodeError:  # as bytes, each row is decoded by itself, so only the bad row is lost
        return column.cast(pa.large_binary()).to_pylist()


def _numbers(values: pa.Array | None) -> np.ndarray | list[object] | None:
    """One row's list. Anything but clean integers becomes a Python list, which `record_row` then checks."""
    if values is None:
        return None
    return values.to_numpy() if pa.types.is_integer(values.type) and not values.null_count else values.to_pylist()
