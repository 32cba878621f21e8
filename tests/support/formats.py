"""Writes small files in each format, by hand where the product has a parser of its own."""

import csv
import gzip
import io
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from array_record.python.array_record_module import ArrayRecordWriter

# A file name for each format that holds a list of documents. A .txt file holds one with text_rows="line".
FORMATS = [
    *(f"a.{ending}" for ending in ("parquet", "jsonl", "jsonl.gz", "jsonl.zst", "txt", "array_record", "bin")),
    "a.tfrecord-00000-of-00001",
    "a.tfrecord.gz",
    *(f"a.{ending}" for ending in ("json", "json.gz", "csv", "csv.zst", "tsv", "arrow", "feather", "ds")),
]


def _crc32c_table():
    for crc in range(256):
        for _ in range(8):
            crc = (crc >> 1) ^ 0x82F63B78 if crc & 1 else crc >> 1
        yield crc


TABLE = list(_crc32c_table())


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = TABLE[(crc ^ byte) & 255] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(value):
    if isinstance(value, list | int):
        numbers = value if isinstance(value, list) else [value]
        return field(3, field(1, b"".join(varint(number % 2**64) for number in numbers)))
    return b"" if value is None else field(1, field(1, value.encode()))


def record(value):
    return value if isinstance(value, dict) else {"text": value}


def example(value):
    features = {"score": field(2, field(1, struct.pack("<f", 1)))}
    features |= {name: feature(content) for name, content in record(value).items()}
    entries = (field(1, field(1, name.encode()) + field(2, content)) for name, content in features.items())
    return field(1, b"".join(entries))


def tfrecord(records):
    lengths = [struct.pack("<Q", len(record)) for record in records]
    return b"".join(part + masked_crc(part) for pair in zip(lengths, records, strict=True) for part in pair)


def as_ids(values):
    """Text becomes its bytes."""
    return [list(value.encode()) if isinstance(value, str) else value for value in values]


def write_megatron(path, values):
    """Each document is split into two sequences."""
    documents = as_ids(values)
    sequences = [part for ids in documents for part in (ids[:2], ids[2:])]
    lengths = np.array([len(part) for part in sequences], "<i4")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sequences), len(documents) + 1)
    tables = lengths, 2 * (np.cumsum(lengths) - lengths).astype("<i8"), np.arange(0, len(sequences) + 1, 2, "<i8")
    path.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    path.write_bytes(np.array([token for ids in documents for token in ids], "<u2").tobytes())


def write_datatrove(path, values, dtype="<u2"):
    documents = as_ids(values)
    np.array([token for ids in documents for token in ids], dtype).tofile(path)
    np.cumsum([len(ids) for ids in documents]).astype("<u8").tofile(f"{path}.index")


def write_llmc(path, ids, llama=False):
    header = np.zeros(256, "<i4")
    header[:3] = (20240801, 7, len(ids)) if llama else (20240520, 1, len(ids))
    Path(path).write_bytes(header.tobytes() + np.array(ids, "<u4" if llama else "<u2").tobytes())
    return path


def table(values):
    records = [record(value) for value in values]
    columns = {name: [each[name] for each in records] for name in records[0]} if records else {}
    return pa.table(
        {"id": pa.array(range(len(values)), pa.int32()), **(columns or {"text": pa.array([], pa.string())})}
    )


def content_of(path, values):
    if ".tfrecord" in path.name:
        return tfrecord([example(value) for value in values])
    if {".csv", ".tsv"} & set(path.suffixes):
        text = io.StringIO()
        csv.writer(text, "excel" if ".csv" in path.suffixes else "excel-tab").writerows(
            [("id", "text"), *enumerate(values)]
        )
        return text.getvalue().encode()
    if ".json" in path.suffixes:
        return json.dumps([record(value) for value in values], indent=1).encode()
    lines = values if {".txt", ".md"} & set(path.suffixes) else (json.dumps(record(value)) for value in values)
    return "".join(f"{line}\n" for line in lines).encode()


def write(name, values, row_group_size=7):
    """Writes texts, lists of ids or dicts of columns in the format that `name` calls for, and returns the name."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".parquet" in name:
        pq.write_table(table(values), path, row_group_size=row_group_size, write_page_checksum=True)
    elif path.suffix in (".arrow", ".feather"):
        content = table(values)
        with (pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file)(name, content.schema) as writer:
            writer.write_table(content, row_group_size)
    elif ".array_record" in name:
        writer = ArrayRecordWriter(name, "group_size:5")
        for value in values:
            writer.write(example(value))
        writer.close()
    elif ".bin" in name:
        write_megatron(path, values)
    elif path.suffix == ".ds":
        write_datatrove(path, values)
    else:
        content = content_of(path, values)
        compress = {".gz": gzip.compress, ".zst": lambda part: pa.compress(part, "zstd", asbytes=True)}.get(path.suffix)
        half = len(content) // 2  # two members, as `cat` makes of two files
        path.write_bytes(compress(content[:half]) + compress(content[half:]) if compress else content)
    return name


def write_tfds(folder, splits, file_format="tfrecord"):
    """`splits` maps a name to its shards, each a list of rows."""
    for split, shards in splits.items():
        for index, values in enumerate(shards):
            write(f"{folder}/set-{split}.{file_format}-{index:05}-of-{len(shards):05}", values)
    listed = [{"name": split, "shardLengths": [str(len(rows)) for rows in shards]} for split, shards in splits.items()]
    Path(folder, "dataset_info.json").write_text(
        json.dumps({"name": "set", "fileFormat": file_format, "splits": listed})
    )
    return folder
