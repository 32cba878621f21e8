"""The table of file formats, which picks a file's reader by its name.

To add a format, write a subclass of `Reader` in a new module of this package, and add one entry to `FORMATS`.
"""

import importlib
import re
from typing import NamedTuple

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import Reader, ReadOptions
from llmtrain.presets.errors import UserError


class Format(NamedTuple):
    kind: str  # a folder of data must hold files of only one kind
    endings: list[str]  # as the error for an unknown format lists them
    reader: str  # "module.Class", imported on first use, so that a command loads only the libraries that it needs
    other_endings: tuple[str, ...] = ()  # less common spellings, which are accepted but not listed
    may_be_compressed: bool = False  # with gzip or Zstandard, so that the reader cannot seek
    line_reader: str | None = None  # replaces `reader` when data.text_rows=line


FORMATS = [
    Format("parquet", ["parquet"], "parquet.ParquetReader"),
    Format("arrow", ["arrow"], "arrow.ArrowReader", other_endings=("feather",)),
    Format("json", ["jsonl"], "jsonl.JsonlReader", other_endings=("ndjson",), may_be_compressed=True),
    Format("json", ["json"], "json_file.JsonReader", may_be_compressed=True),
    Format("csv", ["csv"], "delimited.CsvReader", may_be_compressed=True),
    Format("csv", ["tsv"], "delimited.TsvReader", may_be_compressed=True),
    Format(
        "text",
        ["txt", "md"],
        "text.TextReader",
        other_endings=("text", "markdown"),
        may_be_compressed=True,
        line_reader="lines.LineReader",
    ),
    Format(
        "tfrecord", ["tfrecord"], "records.TFRecordReader", other_endings=("tfrecords", "tfrec"), may_be_compressed=True
    ),
    Format("arrayrecord", ["array_record"], "records.ArrayRecordReader", other_endings=("arrayrecord",)),
    Format("bin", ["bin"], "indexed.BinReader"),
    Format("npy", ["npy"], "flat.FlatReader"),
    Format("datatrove", ["ds"], "indexed.DatatroveReader"),
]
SHARD_NUMBER = r"[-.]\d+(-of-\d+)?"  # as in data.tfrecord-00001-of-00008
COMPRESSION = r"\.(gz|gzip|zst|zstd)"


def _format_of(filename: str) -> Format | None:
    for file_format in FORMATS:
        endings = "|".join([*file_format.endings, *file_format.other_endings])
        if re.search(rf"\.({endings})({SHARD_NUMBER})?({COMPRESSION})?$", filename, re.IGNORECASE):
            return file_format
    return None


def file_kind(filename: str) -> str | None:
    """The kind of file, such as "text" for both .txt and .md. None if the format is unknown."""
    file_format = _format_of(filename)
    return file_format.kind if file_format else None


def open_reader(file: DataFile, options: ReadOptions, cache_dir: str | None = None) -> Reader:
    file_format = _format_of(file.basename)
    if file_format is None:
        *endings, last = (f".{ending}" for known in FORMATS for ending in known.endings)
        raise UserError(f"{file.name} is not in a known format. Use {', '.join(endings)} or {last} files.")
    if file.codec and not file_format.may_be_compressed:
        raise UserError(f"{file.name} is compressed, and this format needs to seek. Decompress it.")
    reader = file_format.reader
    if file_format.line_reader and options.text_rows == "line":
        reader = file_format.line_reader
    module_name, class_name = reader.split(".")
    reader_class = getattr(importlib.import_module(f"{__package__}.{module_name}"), class_name)
    return reader_class(file, options, cache_dir)
