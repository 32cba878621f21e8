"""Which reader a file's name calls for."""

import importlib
import re

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import Reader
from llmtrain.presets.errors import UserError

# Named, not imported, so that a command loads only the libraries of the format that it reads.
READERS = {
    "parquet": "parquet.ParquetReader",
    "jsonl|ndjson|json": "lines.JsonlReader",
    "txt": "lines.TextReader",
    "tfrecords?|tfrec": "records.TFRecordReader",
    "array_?record": "records.ArrayRecordReader",
    "bin": "megatron.MegatronReader",
}
AFTER_THE_ENDING = r"([-.]\d+(-of-\d+)?)?(\.(gz|gzip|zst|zstd))?"


def reader_name(filename: str) -> str | None:
    matches = (
        name for ending, name in READERS.items() if re.search(rf"\.({ending}){AFTER_THE_ENDING}$", filename, re.I)
    )
    return next(matches, None)


def open_reader(file: DataFile, column: str, cache_dir: str | None) -> Reader:
    if (name := reader_name(file.basename)) is None:
        raise UserError(
            f"{file.name} is not in a known format. Use .parquet, .jsonl, .txt, .tfrecord, .array_record or .bin files."
        )
    if file.codec and not name.endswith(("JsonlReader", "TextReader", "TFRecordReader")):
        raise UserError(f"{file.name} is compressed, and this format needs to seek. Decompress it.")
    module, reader = name.split(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), reader)(file, column, cache_dir)
