import os
import time
import zlib
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fake_bucket import Handler, fake_bucket
from formats import FORMATS, write
from fsspec.implementations.memory import MemoryFileSystem
from reading import reader, rows

from llmtrain.data.files import DataFile, ReadFailure
from llmtrain.data.readers.base import ReadOptions
from llmtrain.data.readers.formats import open_reader

TEXTS = [np.random.default_rng(index).bytes(500).hex() for index in range(1600)]


class Store(MemoryFileSystem):
    """Notes the size of each read, and fails once it has served `limit` of them."""

    cachable, limit = False, None

    def __init__(self, folder):
        super().__init__()
        self.store, self.pseudo_dirs, self.reads = {}, [""], []
        for path in Path(folder).glob("a.*"):
            self.pipe(f"/{path.name}", path.read_bytes())

    def cat_file(self, path, start=None, end=None):
        if len(self.reads) == self.limit:
            raise RuntimeError("503 Service Unavailable")
        self.reads.append(end - start)
        return super().cat_file(path, start, end)

    def reader(self, name, **options):
        return open_reader(DataFile.at(self, f"/{name}"), ReadOptions(**options))


@pytest.mark.parametrize(
    ("name", "requests"), [("a.parquet", 1), ("a.jsonl", 1), ("a.txt", 1), ("a.ds", 2), ("a.bin", 4)]
)
def test_an_extent_takes_few_requests_for_little_more_than_its_own_bytes(name, requests):
    write(name, TEXTS, row_group_size=25)
    store = Store(".")
    file = store.reader(name)
    extent = file.extents(400_000)[1]
    store.reads.clear()
    assert list(file.rows(extent))
    assert len(store.reads) == requests and sum(store.reads) < 1.25 * extent.size


def test_other_parquet_columns_are_not_fetched():
    pq.write_table(pa.table({"text": [text[:50] for text in TEXTS], "html": TEXTS}), "a.parquet", row_group_size=400)
    store = Store(".")
    assert len(rows(store.reader("a.parquet"))) == 1600
    assert len(store.reads) == 1 + 4 and sum(store.reads) < Path("a.parquet").stat().st_size / 8


@pytest.mark.parametrize("name", FORMATS)
def test_a_store_that_fails_is_not_taken_for_damage(name):
    write(name, TEXTS[:100])
    for limit in range(20):
        store = Store(".")
        store.limit = limit
        try:
            assert rows(store.reader(name))
            break
        except ReadFailure as error:
            assert "503" in str(error) and "/a." in error.filename
    assert 0 < limit < 19


def test_a_bucket_is_read_in_one_request_an_extent(monkeypatch):

    requests, answer = [], Handler.answer
    monkeypatch.setattr(Handler, "answer", lambda self, *request: requests.append(request) or answer(self, *request))
    with fake_bucket() as (objects, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        gcsfs = pytest.importorskip("gcsfs")  # which reads the variables
        objects["a.jsonl"] = 1, Path(write("a.jsonl", TEXTS * 6)).read_bytes()
        fs = gcsfs.core.GCSFileSystem(token="anon", endpoint_url=variables["STORAGE_EMULATOR_HOST"])
        [info] = fs.ls("bucket", detail=True)
        requests.clear()
        file = open_reader(DataFile.listed(fs, info), ReadOptions())
        assert [row.value for row in rows(file)] == TEXTS * 6
        assert len(requests) == len(file.extents(4 << 20)) == 3
        assert file.checksum() == reader("a.jsonl").checksum()
        assert file.file.now() == file.file
        objects["a.jsonl"] = 2, objects["a.jsonl"][1]
        assert file.file.now() != file.file


def test_the_sampled_checksum_is_the_one_that_runs_have_stored():
    content = np.random.default_rng(0).bytes(1_000_000)
    samples = b"".join(content[(1_000_000 - 16384) * index // 15 :][:16384] for index in range(16))
    assert reader("a.bin", content).file.sampled_checksum() == zlib.crc32(samples, 1_000_000)
    assert reader("a.bin", content[:999]).file.sampled_checksum() == zlib.crc32(content[:999])


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_a_listed_file_equals_the_file_itself(protocol, tmp_path):
    fs = fsspec.filesystem(protocol)
    fs.pipe(f"{tmp_path}/a.txt", b"one")
    [info] = fs.ls(str(tmp_path), detail=True)
    file = DataFile.listed(fs, info)
    assert file == file.now() and file.stamp
    fs.rm(file.path)
    with pytest.raises(FileNotFoundError):
        file.now()


def test_an_edit_that_keeps_the_size_and_the_time_changes_the_stamp():
    os.utime(write("a.txt", ["aaa"]), (0, 0))
    file = reader("a.txt").file
    time.sleep(0.02)  # past the file system's clock tick
    os.utime(write("a.txt", ["bbb"]), (0, 0))
    assert file.now() != file
