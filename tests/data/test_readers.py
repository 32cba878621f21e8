import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import plan_for, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from llmtrain.data.corpus import builtin_corpora, find_files, open_corpus
from llmtrain.data.sharding import compute_file_sharding
from llmtrain.presets.errors import UserError

TEXTS = [f"r\u00f6w {index} \u2028\x85\U0001f600" for index in range(200)]


def reader(name, column="text"):
    return open_corpus([Path(name)], column).files[0]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.txt"])
def test_any_range_reads_the_same_in_every_format(name):
    pq.write_table(pa.table({"id": range(200), "text": TEXTS}), "a.parquet", row_group_size=90)
    write_jsonl("a.jsonl", TEXTS)
    Path("a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    file = reader(name)
    assert file.rows == 200

    @given(st.integers(0, 199), st.integers(1, 200))
    def check(start, count):
        assert file.read(start, min(start + count, 200)) == TEXTS[start : start + count]

    check()


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
@pytest.mark.parametrize(("start", "between"), [("\ufeff", "\r\n"), ("\ufeff\n", "\n \n"), ("", "\r")])
def test_files_as_people_save_them_equal_clean_ones(suffix, start, between):
    lines = TEXTS if suffix == ".txt" else [json.dumps({"text": text}) for text in TEXTS]
    Path(f"clean{suffix}").write_bytes("\n".join(lines).encode())
    Path(f"SAVED{suffix.upper()}").write_bytes((start + between.join(lines) + between).encode())
    clean, saved = reader(f"clean{suffix}"), reader(f"SAVED{suffix.upper()}")
    assert saved.read(0, saved.rows) == TEXTS
    assert saved.read(7, 9) == TEXTS[7:9]
    assert (saved.checksum, saved.text_bytes) == (clean.checksum, clean.text_bytes)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", b'{"Text": "a"}', "line 1 has no column 'text'.*Did you mean Text"),
        ("a.jsonl", b'{"text": 3}', "holds int"),
        ("a.jsonl", b'{"text": "\\ud800"}', "half of a surrogate pair"),
        ("a.json", b'[{"text": "a"}]', "not a JSON object"),
        pytest.param("a.jsonl", b"[" * 1_000_000, "nests too deeply", id="nested"),
        ("a.txt", "caf\u00e9".encode("utf-16"), "line 1 is not valid UTF-8"),
        ("a.txt", b"\n\n", "no rows"),
        ("a.parquet", b"PAR1 cut short", "a.parquet cannot be read as Parquet"),
        ("a.csv", b"text", "not in a known format"),
    ],
)
def test_bad_files_are_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        reader(name)


def test_parquet_columns_are_checked_and_null_is_empty_text():
    columns = {"body": ["a", None], "ids": [[1], [2]], "words": [["a"], []]}
    pq.write_table(pa.table(columns | {"coded": pa.array(["x", "x"]).dictionary_encode()}), "a.parquet")
    assert reader("a.parquet", "body").read(0, 2) == ["a", ""]
    assert reader("a.parquet", "coded").read(0, 2) == ["x", "x"]
    for column, message in {"text": "Choose from: body, ids", "ids": "not text", "words": "not text"}.items():
        with pytest.raises(UserError, match=message):
            reader("a.parquet", column)


def test_files_folders_globs_and_lists():
    Path("set[1]/.cache").mkdir(parents=True)
    Path("set[1]/run").mkdir()
    for name in ("b.jsonl", "a.jsonl", "dataset_info.json", "README.txt", ".cache/c.jsonl", "run/run.json"):
        Path("set[1]", name).touch()
    both = [Path("set[1]/a.jsonl"), Path("set[1]/b.jsonl")]
    assert find_files("set[1]") == find_files("*/*.jsonl") == find_files(["set[1]/a.jsonl", "set[1]"]) == both
    with pytest.raises(UserError, match="No data file at"):
        find_files("*.parquet")
    Path("set[1]/c.jsonl.gz").touch()
    with pytest.raises(UserError, match="Pick with a glob"):
        find_files("set[1]")


def test_a_glob_works_in_a_folder_whose_name_looks_like_one(monkeypatch):
    Path("set[1]").mkdir()
    monkeypatch.chdir("set[1]")
    write_jsonl("a.jsonl", ["a"])
    assert plan_for("data.path=['*.jsonl', '../set[1]/a.jsonl']").corpus.rows == 1


def test_a_parquet_file_that_is_replaced_is_not_read():
    pq.write_table(pa.table({"text": TEXTS}), "a.parquet")
    file = reader("a.parquet")
    pq.write_table(pa.table({"text": TEXTS[:20]}), "a.parquet")
    with pytest.raises(UserError, match="changed while"):
        file.read(0, 1)


def test_validation_data_is_kept_out_of_training():
    write_jsonl("train.jsonl", ["a"])
    write_jsonl("valid.jsonl", ["b"])
    plan = plan_for("data.path=.", "data.eval_path=valid.jsonl")
    assert [Path(file.name).name for file in plan.corpus.files] == ["train.jsonl"]
    assert "not trained on" in plan.notes[0]

    train, validation = (set("".join(part.files[0].texts).split("\n\n")) for part in builtin_corpora())
    assert len(validation) > 50
    assert {paragraph for paragraph in train & validation if paragraph.strip()} == set()


@given(st.lists(st.sampled_from([0, 1, 10, 37, 1000]), max_size=8), st.integers(1, 40), st.integers(1, 4))
def test_shares_are_complete_balanced_and_made_of_whole_lanes(row_counts, hosts, lanes_per_host):
    def rows(shares):
        return [[(file, row) for file, start, stop in share for row in range(start, stop)] for share in shares]

    by_host = rows(compute_file_sharding(row_counts, hosts))
    every_row = [(file, row) for file, count in enumerate(row_counts) for row in range(count)]
    assert [row for share in by_host for row in share] == every_row
    assert max(map(len, by_host)) - min(map(len, by_host)) <= 1
    by_lane = rows(compute_file_sharding(row_counts, hosts * lanes_per_host))
    for host, share in enumerate(by_host):
        assert share == [row for lane in by_lane[host * lanes_per_host :][:lanes_per_host] for row in lane]
