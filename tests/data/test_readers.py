import gzip
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats import FORMATS, example, tfrecord, write
from fsspec.implementations.local import LocalFileOpener
from hypothesis import given
from hypothesis import strategies as st

from llmtrain.data.corpus import open_source
from llmtrain.data.discovery import find_files
from llmtrain.data.readers.lines import JsonlReader
from llmtrain.presets.errors import UserError

TEXTS = [f"r\u00f6w {index} \u2028\x85\u6587\U0001f600" for index in range(200)]


def reader(name, column="text"):
    return open_source(find_files(name, "train"), column, None).files[0]


def read(file, start=0, stop=None):
    """Token ids come back as lists, or from Megatron files as the text whose bytes they are."""
    rows = list(file.stream(start, stop or file.rows))
    assert [row.number for row in rows] == list(range(start, stop or file.rows))
    values = [row.value.tolist() if isinstance(row.value, np.ndarray) else row.value for row in rows]
    return (
        ["".join(map(chr, ids)).encode("latin-1", "replace").decode(errors="replace") for ids in values]
        if file.format == "megatron"
        else values
    )


@pytest.mark.parametrize("remote", [False, True], ids=["local", "url"])
@pytest.mark.parametrize("name", FORMATS)
def test_any_range_reads_the_same_in_every_format(name, remote, tmp_path):
    write(f"my data/{name}", TEXTS)
    before = sorted(Path("my data").iterdir())
    if remote:
        fsspec.filesystem("memory").put("my data", str(tmp_path), recursive=True)
    file = reader(f"memory://{tmp_path}" if remote else "my data")
    assert file.rows == 200 and file.name.startswith("memory://") == remote

    @given(st.integers(0, 199), st.integers(1, 200))
    def check(start, count):
        assert read(file, start, min(start + count, 200)) == TEXTS[start : start + count]

    check()
    assert sorted(Path("my data").iterdir()) == before


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.tfrecord", "a.array_record"])
def test_columns_of_token_ids_and_nulls(name):
    ids = [[0, 70_000, 3], [], None, [5]]
    assert read(reader(write(name, ids))) == ids
    assert read(reader(write(f"b{name}", ["a", None, ""]))) == ["a", None, ""]
    assert "text" in reader(name).columns()
    with pytest.raises(UserError, match=rf"{name}.* has no column 'Text'.* Did you mean text\?"):
        read(reader(name, "Text"))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.txt", "a.tfrecord", "a.bin"])
def test_a_host_reads_little_more_than_its_own_bytes(name, monkeypatch):
    rng = np.random.default_rng(0)
    file = reader(write(name, [rng.bytes(500).hex() for _ in range(1600)], row_group_size=25))
    lowest, highest, opened = [], [], LocalFileOpener.__getattr__

    def watching(self, attribute):
        if attribute.startswith("read") and self.path.endswith(name):
            lowest.append(self.f.tell())
            highest.append(os.lseek(self.f.fileno(), 0, os.SEEK_CUR))
        return opened(self, attribute)

    monkeypatch.setattr(LocalFileOpener, "__getattr__", watching)
    monkeypatch.setattr(LocalFileOpener, "read", lambda self, *size: watching(self, "read")(*size))
    read(file, 700, 800)
    size = Path(name).stat().st_size
    assert min(lowest) / size > 6 / 16
    assert (max(highest) - min(lowest)) / size < 1.2 / 16


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
@pytest.mark.parametrize(("start", "between"), [("\ufeff", "\r\n"), ("\ufeff\n", "\n \n"), ("", "\r")])
def test_files_as_people_save_them_equal_clean_ones(suffix, start, between):
    lines = TEXTS if suffix == ".txt" else [json.dumps({"text": text}) for text in TEXTS]
    Path(f"clean{suffix}").write_bytes("\n".join(lines).encode())
    Path(f"SAVED{suffix.upper()}").write_bytes((start + between.join(lines) + between).encode())
    clean, saved = reader(f"clean{suffix}"), reader(f"SAVED{suffix.upper()}")
    assert read(saved) == read(clean) == TEXTS
    assert read(saved, 7, 9) == TEXTS[7:9]
    assert (saved.checksum, saved.row_bytes) == (clean.checksum, clean.row_bytes)


TWO_RECORDS = tfrecord([example("first"), example("second")])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', r"a.jsonl, line 3 \(row 1\) is not JSON"),
        ("a.jsonl", b'{"text": 3}', "holds int"),
        ("a.jsonl", b'{"text": [1, 2.5]}', "not a token id"),
        ("a.jsonl", b'{"text": [99999999999999999999]}', "not a token id"),
        ("a.jsonl", b'{"text": "\\ud800"}', "not JSON .*escape"),
        ("a.json", b'[{"text": "a"}]', "not a JSON object"),
        ("a.jsonl", b"[" * 1_000_000, "recursion limit"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], r"a.jsonl.gz, line \d+ .* cannot be read"),
        ("a.txt", "caf\u00e9".encode("utf-16"), "line 1 .* is not valid UTF-8"),
        ("a.txt", b"\n\n", "no rows"),
        ("a.parquet", b"PAR1 cut short", "a.parquet, as Parquet, cannot be read"),
        ("a.array_record", b"not one", "a.array_record, as ArrayRecord, cannot be read"),
        ("a.tfrecord", TWO_RECORDS[:-3], "a.tfrecord, row 1 .* truncated"),
        ("a.tfrecord", TWO_RECORDS.replace(b"second", b"sEcond"), "a.tfrecord, row 1 .* fails its checksum"),
        ("a.tfrecord", tfrecord([b"\xff"]), "row 0 is not a tf.train.Example"),
        ("a.bin", b"\1\2", "no .idx file"),
        ("a.csv", b"text", "not in a known format"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_bad_files_are_named_with_their_row(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(reader(name))


def test_a_tfrecord_file_may_be_gzipped_under_its_plain_name():
    Path("a.tfrecord").write_bytes(gzip.compress(TWO_RECORDS))
    assert read(reader("a.tfrecord")) == ["first", "second"]


def test_parquet_columns_of_other_kinds():
    columns = {"words": [["a"]], "number": [1], "holes": [[1, None]], "coded": pa.array(["x"]).dictionary_encode()}
    pq.write_table(pa.table(columns), "a.parquet")
    assert read(reader("a.parquet", "coded")) == ["x"]
    for column, message in {"words": "not text", "number": "not text", "holes": "row 0 holds a null"}.items():
        with pytest.raises(UserError, match=message):
            read(reader("a.parquet", column))


@pytest.mark.parametrize("name", [*FORMATS, "a.idx"])
def test_damaged_files_are_refused_or_read_whole_and_never_crash(name, fuzz_rounds):
    rng = np.random.default_rng(0)
    write(name.replace(".idx", ".bin"), TEXTS[:12])
    whole, refused = np.fromfile(name, np.uint8), 0
    for attempt in range(fuzz_rounds):
        damaged = whole[: rng.integers(len(whole))] if attempt % 4 == 0 else whole.copy()
        if attempt % 4:
            places = rng.choice(np.flatnonzero(whole) if "array" in name else len(whole), attempt % 4)
            damaged[places] = rng.choice([0, 255, *rng.integers(256, size=2)], len(places))
        damaged.tofile(name)
        os.utime(name, (attempt, attempt))
        try:
            values = read(reader(name))
        except UserError as error:
            assert "a." in str(error)
            refused += 1
        else:
            if "record" in name or ".gz" in name:  # checksummed, though a cut between two records cannot show
                assert values == TEXTS[: len(values)]
    assert refused


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_changes_is_noticed_during_a_run_and_by_its_checksum(name):
    before = reader(write(name, TEXTS))
    write(name, [*TEXTS[:-1], "changed"])
    with pytest.raises(UserError, match="changed while"):
        read(before, 0, 1)
    assert reader(name).checksum != before.checksum


def test_an_index_is_not_reused_for_other_text_of_the_same_size_and_time():
    for texts in (["aaaaaaa", "bbbbbbb"], ["ccc", "ddd", "eee", "fff"]):
        os.utime(write("a.txt", texts), (0, 0))
        assert read(reader("a.txt")) == texts


def test_a_megatron_index_must_end_where_its_tokens_do():
    write("a.bin", TEXTS[:50])
    write("b.bin", TEXTS[:3])
    Path("b.idx").replace("a.idx")
    with pytest.raises(UserError, match="its index ends row 2 at"):
        reader("a.bin")


def test_an_index_is_built_once_and_again_only_if_it_is_lost(monkeypatch):
    scans, scan = [], JsonlReader._scan
    monkeypatch.setattr(JsonlReader, "_scan", lambda self: scans.append(self.name) or scan(self))
    write("a.jsonl", TEXTS)
    with ThreadPoolExecutor(8) as hosts:
        files = list(hosts.map(reader, ["a.jsonl"] * 16))
    assert len(scans) == 1
    shutil.rmtree(".cache")
    assert read(files[0], 5, 6) == TEXTS[5:6]
