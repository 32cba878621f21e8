"""Writes small files in each format, by hand where the product has a parser of its own."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from array_record.python.array_record_module import ArrayRecordWriter

FORMATS = [
    *(f"a.{ending}" for ending in ("parquet", "jsonl", "jsonl.gz", "jsonl.zst", "txt", "array_record", "bin")),
    "a.tfrecord-00000-of-00001",
    "a.tfrecord.gz",
]


def _crc32c_table():
    for crc in range(256):
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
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


def example(value):
    if isinstance(value, list):
        feature = field(3, field(1, b"".join(map(varint, value))))
    else:
        feature = b"" if value is None else field(1, field(1, value.encode()))
    features = {b"score": field(2, field(1, struct.pack("<f", 1))), b"text": feature}
    return field(1, b"".join(field(1, field(1, name) + field(2, content)) for name, content in features.items()))


def tfrecord(records):
    lengths = [struct.pack("<Q", len(record)) for record in records]
    return b"".join(part + masked_crc(part) for pair in zip(lengths, records, strict=True) for part in pair)


def write_megatron(path, values):
    """Text becomes its bytes. Each document is split into two sequences."""
    documents = [list(value.encode()) if isinstance(value, str) else value for value in values]
    sequences = [part for ids in documents for part in (ids[:2], ids[2:])]
    lengths = np.array([len(part) for part in sequences], "<i4")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sequences), len(documents) + 1)
    tables = lengths, 2 * (np.cumsum(lengths) - lengths).astype("<i8"), np.arange(0, len(sequences) + 1, 2, "<i8")
    path.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    path.write_bytes(np.array([token for ids in documents for token in ids], "<u2").tobytes())


def write(name, values, row_group_size=7):
    """Writes texts or lists of ids in the format that `name` calls for, and returns the name."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".parquet" in name:
        table = pa.table({"id": pa.array(range(len(values)), pa.int32()), "text": values or pa.array([], pa.string())})
        pq.write_table(table, path, row_group_size=row_group_size, write_page_checksum=True)
    elif ".array_record" in name:
        writer = ArrayRecordWriter(name, "group_size:5")
        for value in values:
            writer.write(example(value))
        writer.close()
    elif ".bin" in name:
        write_megatron(path, values)
    else:
        if ".tfrecord" in name:
            content = tfrecord([example(value) for value in values])
        else:
            content = "".join(
                (text if ".txt" in name else json.dumps({"text": text})) + "\n" for text in values
            ).encode()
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
