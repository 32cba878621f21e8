"""Which reader a file's name calls for."""

import importlib
import re
from typing import NamedTuple

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import Reader, ReadOptions
from llmtrain.presets.errors import UserError


class Format(NamedTuple):
    kind: str  # files of one kind may share a folder
    endings: str
    reader: str  # named, not imported, so that a command loads only the libraries of the format that it reads
    may_be_compressed: bool = False


FORMATS = [
    Format("parquet", "parquet", "parquet.ParquetReader"),
    Format("arrow", "arrow|feather", "arrow.ArrowReader"),
    Format("json", "jsonl|ndjson", "jsonl.JsonlReader", may_be_compressed=True),
    Format("json", "json", "json_file.JsonReader", may_be_compressed=True),
    Format("csv", "csv", "delimited.CsvReader", may_be_compressed=True),
    Format("csv", "tsv", "delimited.TsvReader", may_be_compressed=True),
    Format("text", "txt|text|md|markdown", "text.TextReader", may_be_compressed=True),
    Format("tfrecord", "tfrecords?|tfrec", "records.TFRecordReader", may_be_compressed=True),
    Format("arrayrecord", "array_?record", "records.ArrayRecordReader"),
    Format("bin", "bin", "indexed.BinReader"),
    Format("datatrove", "ds", "indexed.DatatroveReader"),
    Format("npy", "npy", "flat.FlatReader"),
]
AFTER_THE_ENDING = r"([-.]\d+(-of-\d+)?)?(\.(gz|gzip|zst|zstd))?"


def _format_of(filename: str) -> Format | None:
    return next(
        (each for each in FORMATS if re.search(rf"\.({each.endings}){AFTER_THE_ENDING}$", filename, re.I)), None
    )


def reader_name(filename: str) -> str | None:
    """The kind of file, such as "text" for both .txt and .md."""
    found = _format_of(filename)
    return found.kind if found else None


def open_reader(file: DataFile, options: ReadOptions, cache_dir: str | None = None) -> Reader:
    if (found := _format_of(file.basename)) is None:
        raise UserError(
            f"{file.name} is not in a known format. Use .parquet, .arrow, .jsonl, .json, .csv, .tsv, .txt, .md, "
            ".tfrecord, .array_record, .bin, .npy or .ds files."
        )
    if file.codec and not found.may_be_compressed:
        raise UserError(f"{file.name} is compressed, and this format needs to seek. Decompress it.")
    by_line = found.kind == "text" and options.text_rows == "line"
    module, reader = ("lines.LineReader" if by_line else found.reader).split(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), reader)(file, options, cache_dir)
