"""TFRecord and ArrayRecord files of tf.train.Example records, read without TensorFlow."""

import functools
import struct
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from llmtrain.data.files import DataFile
from llmtrain.data.index import RowIndex, cache_entry
from llmtrain.data.readers.base import (
    COMPRESSED_ADVICE,
    BadRow,
    Reader,
    Value,
    no_such_column,
    wrong_kind,
)
from llmtrain.presets.errors import UserError

HEADER = struct.Struct("<QI")  # a record's length and its checksum; the data and its checksum follow
MAX_RECORD_BYTES = 2**31  # protobuf's own limit


@functools.cache
def _example_class() -> Any:
    """The wire layout of tf.train.Example, with its map written as the list of entries that it is."""
    kinds = descriptor_pb2.FieldDescriptorProto
    one, many = kinds.LABEL_OPTIONAL, kinds.LABEL_REPEATED
    layout: dict[str, list[tuple[str, Any, Any]]] = {
        "Example": [("features", one, "Features")],
        "Features": [("entries", many, "Entry")],
        "Entry": [("name", one, kinds.TYPE_STRING), ("feature", one, "Feature")],
        "Feature": [("texts", one, "Texts"), ("floats", one, kinds.TYPE_BYTES), ("ids", one, "Ids")],
        "Texts": [("values", many, kinds.TYPE_BYTES)],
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


def _features(record: bytes) -> dict[str, Any]:
    try:
        return {entry.name: entry.feature for entry in _example_class().FromString(record).features.entries}
    except message.DecodeError:
        raise BadRow("is not a tf.train.Example. Write the records as those.") from None


class _ExampleReader(Reader):
    file: DataFile
    column: str

    @abstractmethod
    def records(self, start: int, stop: int) -> Iterator[bytes]: ...

    def columns(self) -> list[str]:
        return sorted(name for record in self.records(0, min(self.rows, 1)) for name in _features(record))

    def values(self, start: int, stop: int) -> Iterator[Value]:
        self.file.check_unchanged()
        return map(self._value, self.records(start, stop))

    def _value(self, record: bytes) -> Value:
        features = _features(record)
        if (feature := features.get(self.column)) is None:
            raise no_such_column(self.column, features)
        if feature.HasField("ids"):
            return np.array(feature.ids.values, np.int64)
        if feature.floats or len(texts := feature.texts.values) > 1:
            raise wrong_kind(self.column, "floats" if feature.floats else "several strings")
        try:
            return texts[0].decode() if texts else None
        except UnicodeDecodeError:
            raise BadRow(
                f"holds bytes that are not UTF-8 in column {self.column!r}. Set data.column to text."
            ) from None


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _read_frames(stream: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Each record, once both of its checksums are verified, with the second of them."""
    while header := stream.read(HEADER.size):
        length, crc = HEADER.unpack(header.ljust(HEADER.size))
        if crc != _masked_crc(header[:8]) or length > MAX_RECORD_BYTES:
            raise OSError("its length is cut short, or fails its checksum")
        record, stored = stream.read(length), stream.read(4)
        if stored != _masked_crc(record).to_bytes(4, "little"):
            raise OSError("it fails its checksum" if len(stored) == 4 else "the file is truncated")
        yield record, stored


class TFRecordReader(_ExampleReader):
    format = "tfrecord"

    def __init__(self, file: DataFile, column: str, cache_dir: str | None) -> None:
        self.file, self.name, self.column, self.cache_dir = file, file.name, column, cache_dir
        # TensorFlow's writers compress without changing the name. A plain file has a valid header here.
        head = file.read_bytes(0, min(file.size, HEADER.size)).ljust(HEADER.size)
        gzipped = head.startswith(b"\x1f\x8b") and HEADER.unpack(head)[1] != _masked_crc(head[:8])
        self.codec = "gzip" if gzipped else file.codec
        if self.codec:
            self.seek_points, self.seek_advice = [0], COMPRESSED_ADVICE
        if file.known_rows is None:
            self.rows, self.row_bytes, self.checksum = self.index.rows, self.index.row_bytes, self.index.checksum
        else:  # no scan until a host reads this file
            self.rows, self.row_bytes, self.checksum = file.known_rows, file.size, file.sampled_checksum()

    @functools.cached_property
    def index(self) -> RowIndex:
        index = RowIndex(self.cache_dir, self.file, self.format, self._scan)
        _check_known_rows(self.file, index.rows)
        return index

    def records(self, start: int, stop: int) -> Iterator[bytes]:
        with self.file.open(self.index.offset(start), self.codec) as stream:
            yield from (record for record, _ in islice(_read_frames(stream), stop - start))

    def _scan(self) -> Iterator[tuple[int, int, int]]:
        offset = checksum = row = 0
        try:
            with self.file.open(0, self.codec) as stream:
                for record, crc in _read_frames(stream):
                    checksum = zlib.crc32(crc, checksum)
                    yield offset, len(record), checksum
                    offset, row = offset + HEADER.size + len(record) + len(crc), row + 1
        except OSError as error:
            raise self.fault(f"row {row}", error) from None


class ArrayRecordReader(_ExampleReader):
    format = "arrayrecord"

    def __init__(self, file: DataFile, column: str, cache_dir: str | None) -> None:
        self.file, self.name, self.column, self.cache_dir = file, file.name, column, cache_dir
        self.row_bytes, self.checksum = 3 * file.size, file.sampled_checksum()  # text compresses to about a third
        try:
            if file.known_rows is None:
                with closing(self._open()) as reader:
                    self.rows = reader.num_records()
            else:
                self.rows = file.known_rows
        except (RuntimeError, ValueError) as error:
            raise self.fault("as ArrayRecord,", error) from None

    def records(self, start: int, stop: int) -> Iterator[bytes]:
        try:
            with closing(self._open()) as reader:
                _check_known_rows(self.file, reader.num_records())
                reader.seek(start)
                for _ in range(start, stop):
                    yield reader.read()
        except (RuntimeError, ValueError) as error:
            raise OSError(error) from None

    def _open(self) -> Any:
        from array_record.python.array_record_module import ArrayRecordReader as Library

        file, path = self.file, self.file.name
        if not file.is_local and not path.startswith("gs://"):  # the library opens nothing else itself
            path = str(
                cache_entry(
                    self.cache_dir, file, f"copy {self.checksum}", lambda draft: file.fs.get_file(file.path, str(draft))
                )
            )
        return Library(path, "readahead_buffer_size:256k,max_parallelism:1")


def _check_known_rows(file: DataFile, rows: int) -> None:
    if file.known_rows not in (None, rows):
        raise UserError(f"{file.name} has {rows} rows, but dataset_info.json says {file.known_rows}. Copy both again.")
