"""TFRecord and ArrayRecord files of tf.train.Example records, read without TensorFlow."""

import errno
import functools
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from llmtrain.data.files import DataFile, ReadFailure
from llmtrain.data.readers.base import COMPRESSION_RATIO, BadRow, Extent, Reader, ReadOptions, Row, ranges
from llmtrain.data.readers.columns import MASK_COLUMNS, NOT_SCORED, no_such_column, record_row
from llmtrain.data.readers.local_copy import local_copy
from llmtrain.presets.errors import UserError, first_line

if TYPE_CHECKING:
    from array_record.python import array_record_module

Feature = Any  # a tf.train.Feature message, whose class is built at run time

HEADER = struct.Struct("<QI")  # a record's length and its checksum; the data and its checksum follow
LENGTH_BYTES = 8
MAX_RECORD_BYTES = 2**31  # protobuf's own limit


@functools.cache
def _example_class() -> Any:
    """Builds the message class of tf.train.Example. Its map is declared as a list of entries, as on the wire."""
    kinds = descriptor_pb2.FieldDescriptorProto
    one, many = kinds.LABEL_OPTIONAL, kinds.LABEL_REPEATED
    layout: dict[str, list[tuple[str, Any, Any]]] = {
        "Example": [("features", one, "Features")],
        "Features": [("entries", many, "Entry")],
        "Entry": [("name", one, kinds.TYPE_STRING), ("feature", one, "Feature")],
        "Feature": [("texts", one, "Texts"), ("floats", one, "Floats"), ("ids", one, "Ids")],
        "Texts": [("values", many, kinds.TYPE_BYTES)],
        "Floats": [("values", many, kinds.TYPE_FLOAT)],
        "Ids": [("values", many, kinds.TYPE_INT64)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in layout.items():
        described = file.message_type.add(name=name)
        for number, (field, label, kind) in enumerate(fields, 1):
            typed = {"type": kinds.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
            described.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _features(record: bytes) -> dict[str, Feature]:
    try:
        return {entry.name: entry.feature for entry in _example_class().FromString(record).features.entries}
    except message.DecodeError:
        raise BadRow("is not a tf.train.Example. Write the records as those.") from None


def _feature_value(feature: Feature) -> np.ndarray | list[bytes] | bytes | None:
    if feature.HasField("ids"):
        return np.array(feature.ids.values, np.int64)
    if feature.HasField("floats"):
        return np.array(feature.floats.values, np.float32)
    texts = feature.texts.values
    return list(texts) if len(texts) > 1 else next(iter(texts), None)


def _example_row(record: bytes, options: ReadOptions) -> Row:
    try:
        features = _features(record)
    except BadRow as error:
        return Row(BadRow(*error.args))
    if options.column not in features:
        return Row(no_such_column(options.column, features))
    values = {name: _feature_value(features[name]) for name in (options.column, *MASK_COLUMNS) if name in features}
    labels = values.get("labels")
    if options.column != "labels" and isinstance(labels, np.ndarray) and len(labels) == 1 and labels[0] != NOT_SCORED:
        del values["labels"]  # one class for the whole row, which this format stores as a list of one
    return record_row(values, options)


def _feature_names(record: bytes | None) -> list[str]:
    try:
        return sorted(_features(record or b""))
    except BadRow:
        return []


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def read_frames(stream: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Yields each record of a TFRecord stream with its stored checksum, after verifying both checksums."""
    while header := stream.read(HEADER.size):
        length, crc = HEADER.unpack(header.ljust(HEADER.size))
        if crc != _masked_crc(header[:LENGTH_BYTES]) or length > MAX_RECORD_BYTES:
            raise OSError("its length is cut short, or fails its checksum")
        record, stored = stream.read(length), stream.read(4)
        if stored != _masked_crc(record).to_bytes(4, "little"):
            raise OSError("it fails its checksum" if len(stored) == 4 else "the file is truncated")
        yield record, stored


class TFRecordReader(Reader):
    format = "tfrecord"

    @functools.cached_property
    def codec(self) -> str | None:
        """TensorFlow's writers compress without changing the name. A plain file starts with a valid header."""
        head = self.file.read_bytes(0, HEADER.size).ljust(HEADER.size)
        _, length_crc = HEADER.unpack(head)
        is_gzipped = head.startswith(b"\x1f\x8b") and length_crc != _masked_crc(head[:LENGTH_BYTES])
        return "gzip" if is_gzipped else self.file.codec

    def extents(self, size: int) -> list[Extent]:
        file = self.file
        if not file.size:
            _check_known_rows(file, 0)
            return []
        return [Extent(0, file.size, file.size * (COMPRESSION_RATIO if self.codec else 1), file.known_rows)]

    def rows(self, extent: Extent) -> Iterator[Row]:
        return (_example_row(record, self.options) for record in self._records())

    def place(self, extent: Extent, index: int) -> str:
        return f"row {index}"

    def columns(self) -> list[str]:
        return _feature_names(next(self._records(stop=0), None))

    def _records(self, stop: int | None = None) -> Iterator[bytes]:
        done = 0
        with self._reading(lambda: f"row {done}"), self.file.open(0, self.codec, stop) as stream:
            for record, _ in read_frames(stream):
                yield record
                done += 1
        _check_known_rows(self.file, done)


class ArrayRecordReader(Reader):
    format = "arrayrecord"

    def extents(self, size: int) -> list[Extent]:
        rows, total_bytes = self._count_rows(), COMPRESSION_RATIO * self.file.size
        rows_per_extent = size * rows // max(total_bytes, 1)
        return [
            Extent(start, stop, size=max(total_bytes * (stop - start) // rows, 1), rows=stop - start)
            for start, stop in ranges(rows, rows_per_extent)
        ]

    def rows(self, extent: Extent) -> Iterator[Row]:
        return (_example_row(record, self.options) for record in self._records(extent.start, extent.stop))

    def place(self, extent: Extent, index: int) -> str:
        return f"row {extent.start + index}"

    def columns(self) -> list[str]:
        return _feature_names(next(self._records(0, 1))) if self._count_rows() else []

    def _count_rows(self) -> int:
        if not self.file.size:
            _check_known_rows(self.file, 0)
            return 0
        if self.file.known_rows:  # checked when the file is read
            return self.file.known_rows
        with self._reading(lambda: "as ArrayRecord,"), self._open() as records:
            return records.num_records()

    def _records(self, start: int, stop: int) -> Iterator[bytes]:
        row = start
        with self._reading(lambda: f"row {row}"), self._open() as records:
            records.seek(start)
            while row < stop:
                yield records.read()
                row += 1

    @contextmanager
    def _open(self) -> Iterator["array_record_module.ArrayRecordReader"]:
        from array_record.python.array_record_module import ArrayRecordReader as Library

        in_bucket = self.name.startswith("gs://")  # the only kind of URL that the library opens itself
        path = self.name if self.file.is_local or in_bucket else str(local_copy(self.file, self.cache_dir))
        readahead = "4M" if in_bucket else "256k"
        try:
            with closing(Library(path, f"readahead_buffer_size:{readahead},max_parallelism:1")) as records:
                _check_known_rows(self.file, records.num_records())
                yield records
        except (RuntimeError, ValueError) as error:
            if in_bucket:  # the library raises the same errors for damage and for a failed request
                raise ReadFailure(errno.EIO, first_line(error), self.name) from None
            raise OSError(error) from None


def _check_known_rows(file: DataFile, rows: int) -> None:
    if file.known_rows not in (None, rows):
        raise UserError(f"{file.name} has {rows} rows, but dataset_info.json says {file.known_rows}. Copy both again.")
