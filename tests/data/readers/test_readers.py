import gzip
import struct
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from formats import FORMATS, as_ids, example, tfrecord, write
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import documents, read, reader, rows, skipping

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import ReadOptions, Row
from llmtrain.data.readers.formats import file_kind, open_reader
from llmtrain.data.readers.memory import MemoryReader
from llmtrain.presets.errors import UserError

TEXTS = [f"r\u00f6w {index} \u2028\x85\u6587\U0001f600" for index in range(200)]
RECORD_FORMATS = ["a.parquet", "a.jsonl", "a.json", "a.arrow", "a.feather", "a.tfrecord", "a.array_record"]


def as_stored(name, texts):
    return as_ids(texts) if name.endswith((".bin", ".ds", ".idx", ".index")) else texts


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_what_was_written_at_any_extent_size(name):
    alphabet = 'ab ,;|"\\{[\u00f6\U0001f600' + {"a.txt": "\t", "a.tsv": "\n"}.get(name, "\t\n")

    @settings(max_examples=25)
    @given(st.lists(st.text(alphabet, max_size=30).filter(str.strip), max_size=20), st.integers(1, 300))
    def check(texts, size):
        assert read(write(name, texts), size=size, text_rows="line") == as_stored(name, texts)

    check()


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_reads_from_a_url_and_leaves_the_folder_alone(name, tmp_path):
    write(f"my data/{name}", TEXTS)
    store = fsspec.filesystem("memory")
    store.put("my data", str(tmp_path), recursive=True)
    before = store.find(str(tmp_path))
    assert read(f"memory://{tmp_path}/{name}", size=500, text_rows="line") == as_stored(name, TEXTS)
    assert store.find(str(tmp_path)) == before


@pytest.mark.parametrize("name", [*FORMATS, "a.npy", "a.md"])
def test_opening_touches_no_file_and_an_empty_one_has_no_extent(name):
    open_reader(DataFile(name, 9, "", name, fs=None), ReadOptions())
    assert reader(name, b"").extents(40) == reader(name).columns() == []


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.txt", "a.array_record", "a.bin", "a.ds"])
def test_formats_that_can_seek_have_extents_of_about_the_size_asked_for(name):
    sizes = [extent.size for extent in reader(write(name, TEXTS * 5)).extents(2000)]
    assert len(sizes) > 3 and all(1000 <= size <= 3000 for size in sizes[:-1])


def test_files_that_may_share_a_folder_are_of_one_kind():
    assert file_kind("a.txt") == file_kind("B.MD") == file_kind("c.markdown.gz") != file_kind("d.csv")
    assert file_kind("a.json") == file_kind("b.jsonl.zst")
    assert file_kind("a.idx") is file_kind("a.ds.index") is file_kind("a.pdf") is None


@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_columns_of_token_ids_and_nulls(name):
    ids = [[0, 70_000, 3], [], None, [5]]
    assert read(write(name, ids)) == ids
    assert read(write(f"b{name}", ["a", None, ""])) == ["a", None, ""]
    assert "text" in reader(name, column="Text").columns()
    with pytest.raises(UserError, match=rf"{name}.* has no column 'Text'.* Did you mean text\?"):
        read(name, column="Text")


@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_padding_is_dropped_and_masked_labels_are_not_scored(name):
    right = {"text": [1, 2, 3, 0], "attention_mask": [1, 1, 1, 0], "labels": [-100, -100, 3, -100]}
    left = {"text": [0, 0, 4, 5], "attention_mask": [0, 0, 1, 1], "labels": [0, 0, 4, 5]}
    first, second = rows(reader(write(name, [right, left])))
    assert (first.value.tolist(), first.scored.tolist()) == ([1, 2, 3], [False, False, True])
    assert (second.value.tolist(), second.scored) == ([4, 5], None)
    assert read(name, use_masks=False) == [right["text"], left["text"]]


@pytest.mark.parametrize("name", RECORD_FORMATS)
def test_a_class_label_and_masks_beside_text_are_ignored(name):
    assert read(write(name, [{"text": [4, 5], "labels": 1}, {"text": [6], "labels": 0}])) == [[4, 5], [6]]
    assert read(write(f"b{name}", [{"text": "ab", "attention_mask": [0], "labels": [7, 7, 7]}])) == ["ab"]


@pytest.mark.parametrize("name", RECORD_FORMATS)
@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        ({"labels": [2, 3, -100]}, "already shifted"),
        ({"labels": [0, 0, 1]}, "neither its ids nor -100"),
        ({"labels": [1, 2]}, "3 ids but 2 values in labels"),
        ({"attention_mask": [1, 1, 2]}, "other than 0 and 1"),
    ],
)
def test_masks_that_do_not_fit_name_the_cause_and_the_way_out(name, masks, cause):
    write(name, [{"text": [1, 2, 3], **masks}])
    with pytest.raises(UserError, match=rf"(row 0|line 1) has .*{cause}.* data.use_masks=false"):
        read(name)
    assert read(name, use_masks=False) == [[1, 2, 3]]


TWO_RECORDS = tfrecord([example("first"), example("second")])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1 cut short", "a.parquet, as Parquet, cannot be read"),
        ("a.parquet.gz", b"", "needs to seek. Decompress it"),
        ("a.arrow", b"not one", "a.arrow, as Arrow, cannot be read"),
        ("a.feather", b"FEA1....", "first version"),
        ("a.array_record", b"not one", "a.array_record, as ArrayRecord, cannot be read"),
        ("a.tfrecord", TWO_RECORDS[:-3], "a.tfrecord, row 1 .* truncated"),
        ("a.tfrecord", TWO_RECORDS.replace(b"second", b"sEcond"), "a.tfrecord, row 1 .* fails its checksum"),
        ("a.tfrecord", tfrecord([b"\xff"]), "row 0 is not a tf.train.Example"),
        ("a.xlsx", b"text", "not in a known format"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_bad_files_are_named_with_their_row(name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_a_tfrecord_file_may_be_gzipped_under_its_plain_name():
    assert read("a.tfrecord", gzip.compress(TWO_RECORDS)) == ["first", "second"]
    assert reader("a.tfrecord").codec == "gzip"


@pytest.mark.parametrize("name", ["a.tfrecord", "a.array_record"])
@pytest.mark.parametrize("stated", [0, 2, 4])
def test_a_row_count_from_the_data_set_must_be_true(name, stated):
    file = replace(reader(write(name, TEXTS[:3])).file, known_rows=stated)
    with pytest.raises(UserError, match=f"has 3 rows, but dataset_info.json says {stated}"):
        rows(open_reader(file, ReadOptions()))


def save_table(name, columns):
    table = pa.table(columns)
    if name == "a.parquet":
        pq.write_table(table, name, row_group_size=2)
    else:
        pyarrow.feather.write_feather(table, name, compression="zstd", chunksize=2)


@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
def test_every_way_that_arrow_stores_text_and_ids(name):
    texts, ids = ["ab", None, "\u00f6"], [[1, 2], [3, 4], [5, 6]]
    text_types = [pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary(2)]
    id_types = [pa.large_list(pa.uint16()), pa.list_(pa.int32(), 2), pa.list_(pa.uint64())]
    columns = {f"text {kind}": pa.array(texts, kind) for kind in text_types}
    columns |= {"text coded": pa.array(texts).dictionary_encode()}
    columns |= {f"ids {number}": pa.array(ids, kind) for number, kind in enumerate(id_types)}
    save_table(name, columns)
    for column in columns:
        assert read(name, size=1, column=column) == (texts if column.startswith("text") else ids), column


@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
def test_arrow_columns_of_other_kinds(name):
    bad = {"words": [["a"]] * 4, "number": [1] * 4, "holes": [[1], [2], [1, None], [3]]}
    save_table(name, bad | {"bytes": [b"a", b"b", b"\xff", b"c"]})
    for column, message in {"words": "not text", "number": "not text", "holes": "row 2 holds a null"}.items():
        with pytest.raises(UserError, match=message):
            read(name, size=1, column=column)
    assert skipping(name, column="bytes") == ["a", "b", "row 2", "c"]


def test_a_zstd_file_may_have_a_long_window_but_not_be_cut_short():
    line = b'{"text": "a"}\n'
    frame = bytes.fromhex("28b52ffd00a8") + struct.pack("<I", len(line) << 3 | 1)[:3] + line  # as zstd --long=31
    assert read("a.jsonl.zst", frame * 2) == ["a", "a"]
    with pytest.raises(UserError, match="cannot be read: Compressed file ended"):
        read("a.jsonl.zst", (frame * 2)[:-1])


@pytest.mark.parametrize("name", [*FORMATS, "a.idx", "a.ds.index"])
def test_damaged_files_are_refused_or_read_whole_and_never_crash(name, fuzz_rounds):
    rng = np.random.default_rng(0)
    data = write(name.replace(".idx", ".bin").removesuffix(".index"), TEXTS[:12])
    whole, refused = np.fromfile(name, np.uint8), 0
    for attempt in range(fuzz_rounds):
        damaged = whole[: rng.integers(len(whole))] if attempt % 4 == 0 else whole.copy()
        if attempt % 4:
            places = rng.choice(np.flatnonzero(whole) if "array" in name else len(whole), attempt % 4)
            damaged[places] = rng.choice([0, 255, *rng.integers(256, size=2)], len(places))
        damaged.tofile(name)
        try:
            values = read(data, size=100)
        except UserError as error:
            assert "a." in str(error)
            refused += 1
        else:
            if "record" in name or ".gz" in name:  # checksummed, though a cut between two records cannot show
                assert values == TEXTS[: len(values)]
    assert refused


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_changes_has_another_checksum(name):
    before = reader(write(name, TEXTS)).checksum()
    assert reader(write(name, [*TEXTS[:-1], "changed"])).checksum() != before


def test_rows_in_memory_behave_like_a_file():
    values = ["one", None, np.array([1, 2]), Row("a b", ends=False), Row("b c", overlap=1)]
    file = MemoryReader("built-in", values)
    assert documents(rows(file, 4)) == ["one", None, [1, 2], "a b c"] and len(file.extents(4)) > 2
    assert file.file.now() == file.file == MemoryReader("built-in", values).file
    assert MemoryReader("built-in", ["on", "e"]).checksum() != MemoryReader("built-in", ["o", "ne"]).checksum()
    assert file.file.basename == "built-in" and not list(Path().iterdir())
