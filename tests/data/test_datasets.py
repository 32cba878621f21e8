import itertools
import json
import math
from collections import Counter
from pathlib import Path

import pytest
from commands import invoke
from formats import FORMATS, write, write_tfds
from helpers import plan_for
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llmtrain.data.datasets import builtin_corpora
from llmtrain.data.discovery import find_files
from llmtrain.data.sharding import compute_file_sharding
from llmtrain.presets.errors import UserError


def names(files):
    return [str(Path(file.name).relative_to(Path.cwd())) for file in files]


def output(*words):
    return [json.loads(line) for line in invoke(*words).stdout.splitlines()]


def assert_read_as_planned(path, hosts, texts):
    plan = output("shard-plan", "--json", "--hosts", hosts, f"data.path={path}")[0]["hosts"]
    planned = [
        (host["host"], read["file"], row)
        for host in plan
        for read in host["reads"]
        for row in range(read["start"], read["stop"])
    ]
    dumped = sorted(output("inspect-data", path, "--dump", "--hosts", hosts), key=lambda row: (row["file"], row["row"]))
    assert [(row["host"], row["file"], row["row"]) for row in dumped] == planned
    assert [row["text"] or bytes(row["ids"]).decode() for row in dumped] == texts
    counts = Counter(row["host"] for row in dumped)
    assert max(counts.values()) - min(counts[host] for host in range(hosts)) <= 1


@pytest.mark.parametrize("name", FORMATS)
def test_every_row_is_read_once_by_the_planned_host_through_the_real_readers(name):
    folders = map(str, itertools.count())

    @settings(max_examples=4)
    @given(st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(any), st.integers(1, 20))
    @example([200], 16)
    @example([25] * 8, 32)
    @example([20] * 3, 8)
    @example([20] * 5, 3)
    @example([0, 10, 1000], 4)
    def check(sizes, hosts):
        folder, files = next(folders), [[f"{file}:{row}" for row in range(size)] for file, size in enumerate(sizes)]
        for index, texts in enumerate(files):
            write(f"{folder}/{index}{name}", texts)
        assert_read_as_planned(folder, hosts, [text for texts in files for text in texts])

    check()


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


@given(st.integers(1, 50), st.integers(1, 300), st.integers(1, 200))
def test_equal_files_have_few_readers(files, rows, hosts):
    readers = Counter(read.file for share in compute_file_sharding([rows] * files, hosts) for read in share)
    assert max(readers.values()) <= math.ceil(hosts / files) + 1


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_a_tfds_directory_gives_its_splits(file_format):
    train = [[f"{shard}:{row}" for row in range(9)] for shard in range(8)]
    write_tfds("set/1.0.0", {"train": train, "validation": [["v"]], "test": [["t", "u"]]}, file_format)
    assert_read_as_planned("set", 32, [text for shard in train for text in shard])
    assert plan_for("data.path=set/1.0.0").validation.rows == 1
    assert plan_for("data.path=set", "data.eval_split=test").validation.rows == 2
    assert plan_for("data.path=set", "data.split=test", "data.eval_path=set").corpus.rows == 2
    with pytest.raises(UserError, match=r"no split 'tran'.* Did you mean train\?"):
        plan_for("data.path=set", "data.split=tran")

    write(f"set/1.0.0/set-test.{file_format}-00000-of-00001", ["t"])
    with pytest.raises(UserError, match=r"has 1 rows, but dataset_info\.json says 2"):
        plan_for("data.path=set", "data.split=test")
    Path(f"set/1.0.0/set-train.{file_format}-00003-of-00008").unlink()
    with pytest.raises(UserError, match="00003-of-00008"):
        plan_for("data.path=set")


def test_files_folders_globs_links_and_prefixes():
    for name in (
        "b.jsonl",
        "._b.jsonl",
        "_SUCCESS",
        "README.txt",
        ".cache/c.jsonl",
        "run/run.json",
        "../elsewhere.jsonl",
    ):
        write(f"set[1]/{name}", ["a"])
    Path("set[1]/a.jsonl").symlink_to("../elsewhere.jsonl")
    Path("set[1]/dataset_info.json").write_text('{"splits": {"train": {}}}')
    for pattern in ("set[1]", "set*/**/*.jsonl"):
        files = find_files(pattern, "train")
        assert names(files) == ["set[1]/a.jsonl", "set[1]/b.jsonl"]
        assert files[0].size == files[1].size
    with pytest.raises(UserError, match="No data file at"):
        find_files("*.parquet", "train")
    with pytest.raises(UserError, match=r"Cannot list.*not known"):
        find_files("nowhere://a.parquet", "train")
    write("set[1]/c.csv", [])
    with pytest.raises(UserError, match="Pick with a glob"):
        find_files("set[1]", "train")

    write("tokens/_a.bin", ["ab"])
    for pattern in ("tokens", "tokens/_a", "tokens/_a.idx", "tokens/*"):
        assert names(plan_for(f"data.path={pattern}").corpus.files) == ["tokens/_a.bin"]


def test_a_glob_works_in_a_folder_whose_name_looks_like_one(monkeypatch):
    write("set[1]/a.jsonl", ["a"])
    monkeypatch.chdir("set[1]")
    assert plan_for("data.path=['*.jsonl', '../set[1]/a.jsonl']").corpus.rows == 1


def test_validation_data_is_kept_out_of_training():
    write("train.jsonl", ["a"])
    plan = plan_for("data.path=.", f"data.eval_path={write('valid.jsonl', ['b'])}")
    assert names(plan.corpus.files) == ["train.jsonl"]
    assert "not trained on" in plan.notes[0]

    train, validation = (set("".join(part.files[0].texts).split("\n\n")) for part in builtin_corpora())
    assert len(validation) > 50
    assert {paragraph for paragraph in train & validation if paragraph.strip()} == set()


def test_files_named_like_a_split_are_pointed_out_and_never_dropped():
    for name in ("train", "validation", "license"):
        write(f"set/{name}.jsonl", ["a"])
    plan = plan_for("data.path=set")
    assert plan.corpus.rows == 3
    assert plan.notes == ("validation.jsonl is trained on too. To hold it out, name it in data.eval_path.",)
    with pytest.raises(UserError, match="TFDS directories only"):
        plan_for("data.path=set", "data.split=validation")


def test_a_mixture_has_a_source_a_path_and_each_host_a_share_of_each():
    Path("b.jsonl").write_text('{"body": "b"}\n' * 6)
    mixture = f"data.path=[{write('a.parquet', ['a'] * 4)}, b.jsonl]", "data.weights=[3, 1]"
    corpus = plan_for(*mixture, "data.column=[text, body]").corpus
    assert [(source.weight, source.rows) for source in corpus.sources] == [(3, 4), (1, 6)]
    assert corpus.reads(2) == [[(0, 0, 2), (1, 0, 3)], [(0, 2, 4), (1, 3, 6)]]
    with pytest.raises(UserError, match="one number for each of 2 paths"):
        plan_for(mixture[0], "data.weights=[1]")
    with pytest.raises(UserError, match="both a source of the mixture and validation data"):
        plan_for(*mixture, "data.eval_path=a.parquet")
    with pytest.raises(UserError, match="some is token ids"):
        plan_for(f"data.path=[a.parquet, {write('c.bin', ['ab'])}]", mixture[1])


@pytest.mark.parametrize(
    ("name", "group", "advice"),
    [("a.parquet", 1000, "smaller groups"), ("a.jsonl.gz", 0, "Decompress"), ("a.parquet", 5, ""), ("a.jsonl", 0, "")],
)
def test_the_plan_says_when_a_layout_makes_sharing_a_file_slow(name, group, advice):
    path = f"data.path={write(name, ['a'] * 320, group)}"
    assert [advice in note for note in plan_for(path, devices=16, hosts=16).notes] == [True] * bool(advice)
    assert plan_for(path).notes == ()


def test_a_model_preset_without_its_tokenizer_gets_a_warning():
    (note,) = plan_for(presets=["llama3-8b"]).notes
    assert "most of the model's 128,256 will never occur" in note
    assert plan_for("data.path=synthetic", presets=["llama3-8b"]).notes == ()
