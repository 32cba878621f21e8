import json
from collections import Counter
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from llmtrain.data.selection import select_files
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import DataConfig

AS_RELEASED = {"find_splits": False, "text_rows": "line"}


def touch(folder, names):
    """No data file is opened, so any content will do."""
    for name in names.split() if isinstance(names, str) else names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text("data")


def select(path, **settings):
    return select_files(DataConfig(path=path, **settings))


def names(sources, below="set"):
    return " ".join(str(Path(file.name).relative_to(Path.cwd() / below)) for part in sources for file in part.files)


def chosen(path, **settings):
    selection = select(path, **settings)
    return names(selection.train), names(selection.validation)


def shard(split, ending="parquet"):
    return f"data/{split}-00000-of-00001.{ending}"


def write_tfds(folder, *splits):
    touch(folder, [f"set-{split}.tfrecord-0000{index}-of-00002" for split in splits for index in range(2)])
    listed = [{"name": split, "shardLengths": ["3", "4"]} for split in splits]
    Path(folder, "dataset_info.json").write_text(json.dumps({"name": "set", "splits": listed}))


def write_saved(folder):
    touch(folder, "data-00000-of-00001.arrow cache-0123.arrow")
    Path(folder, "state.json").write_text('{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    Path(folder, "dataset_info.json").write_text('{"features": {}}')


@pytest.mark.parametrize(
    ("train", "validation", "left_out"),
    [
        (shard("train"), shard("validation"), f"{shard('test')} {shard('train_sft')} train.parquet"),
        (shard("train"), shard("dev"), ""),
        ("train/a/0.jsonl train/test_1.jsonl", "validation/a/0.jsonl", "test/a/0.jsonl other/train.jsonl"),
        ("en/Training-1/a.csv", "en/my_VAL/a.csv", "en/eval.2/a.csv"),
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz", "extra.json.gz"),
        ("1train2.jsonl", "dev.jsonl valid_0.jsonl", "testing.jsonl evaluation.jsonl"),
        ("contest.jsonl device.jsonl restrain.jsonl", "", ""),
        ("books.jsonl web.jsonl", "val.jsonl", "test.jsonl"),
        ("train/00.jsonl.zst", "val.jsonl.zst", "test.jsonl.zst"),
        ("training_data/train.jsonl", "", "training_data/test.jsonl"),
        ("train_test_split/train/a.jsonl", "", "train_test_split/test/a.jsonl"),
        ("train.jsonl", "", "train_and_test.jsonl"),
        (f"{shard('part')} more/a.parquet", "", ""),
        ("test-0.parquet test-1.parquet", "", ""),
        ("valid/a.parquet", "", ""),
        ("train.txt", "valid.txt", "test.txt"),
        ("dev/a.md ideas.md test-plan.md train-times.txt", "", ""),
    ],
)
def test_names_give_the_splits(train, validation, left_out):
    everything = " ".join(sorted(f"{train} {validation} {left_out}".split()))
    touch("set", everything)
    for path in ("set", "set/**"):
        assert chosen(path) == (train, validation)
        assert any("Left out" in note for note in select(path).notes) == bool(left_out)
    assert chosen("set", find_splits=False) == (everything, "")


def test_the_notes_say_what_became_of_every_file():
    touch("set", "train.jsonl val-0.jsonl val-1.jsonl test.jsonl extra.jsonl README.md card.md load.py")
    assert select("set").notes == (
        "Validating on the validation split of set: 2 files (such as val-0.jsonl). "
        "To use other data, set data.eval_split or data.eval_path.",
        "Left out of set, as in no split: 1 file (extra.jsonl). To use every file, set data.find_splits=false.",
        "Left out of set, as test data: 1 file (test.jsonl). To validate on it, set data.eval_split=test.",
        "Passed over in set, as Markdown beside data of another format: 1 file (card.md). "
        "To use Markdown, name it with a glob that ends in *.md.",
        "Passed over in set, as of no known format: 1 file (load.py).",
    )
    assert chosen("set/*.md") == ("card.md", "")


@pytest.mark.parametrize(("setting", "name"), [("path", "dog-training.jsonl"), ("eval_path", "dev.to.jsonl")])
def test_a_chance_name_does_not_put_most_of_a_folder_out_of_use(setting, name):
    Path("set").mkdir()
    for each in ("web.jsonl", "books.jsonl", name):
        Path("set", each).write_text("{}")
    with pytest.raises(UserError, match=r"most of set is in no split.*data\.find_splits=false"):
        select_files(DataConfig(**{setting: "set"}))
    train, validation, _ = select_files(DataConfig(**{setting: "set"}, find_splits=False))
    assert len((train + validation)[0].files) == 3


def test_the_settings_pick_other_splits():
    touch("set", "train.jsonl dev.jsonl test.jsonl")
    touch("plain", "a.jsonl")
    assert chosen("set", split="test") == ("test.jsonl", "dev.jsonl")
    assert chosen("set", split="dev") == ("dev.jsonl", "")
    assert chosen("set", eval_split="test") == ("train.jsonl", "test.jsonl")
    for setting in ("split", "eval_split"):
        with pytest.raises(UserError, match=rf"no split 'tran'. Set data.{setting} .*: test, train, validation\."):
            select("set", **{setting: "tran"})
        with pytest.raises(UserError, match=f"has no splits. Leave data.{setting} out"):
            select("plain", **{setting: "test"})
        with pytest.raises(UserError, match="TFDS and DatasetDict folders only"):
            select("set", find_splits=False, **{setting: "test"})


def test_splits_of_other_names_must_be_chosen():
    touch("set", [shard("train_sft"), shard("test_sft")])
    with pytest.raises(UserError, match=r"no split 'train'.*: test_sft, train_sft\. .*find_splits=false"):
        select("set")
    assert chosen("set", split="train_sft", eval_split="test_sft") == (shard("train_sft"), shard("test_sft"))


def test_only_the_part_of_a_path_that_was_not_spelt_out_is_judged():
    touch("set", ["test [1]/a.jsonl", "test [1]/val.jsonl", "train/a.jsonl"])
    for path in ("set/test [1]", "set/test [[]1]/*.jsonl"):
        assert chosen(path) == ("test [1]/a.jsonl", "test [1]/val.jsonl")


def test_a_file_named_outright_is_taken_and_pointed_out():
    touch("set", "train.jsonl test.jsonl README.md")
    assert chosen("set/README.md", **AS_RELEASED) == ("README.md", "")
    assert select("set/test.jsonl").notes == ()
    for selection in (select(("set/test.jsonl", "set/train.jsonl")), select("set", **AS_RELEASED)):
        assert len(selection.train[0].files) == 2
        assert selection.notes == ("test.jsonl is trained on too. To hold it out, name it in data.eval_path.",)


def test_an_eval_path_gives_its_validation_split_or_all_that_it_has():
    touch("set", "a/train.jsonl a/val.jsonl b/train.jsonl b/val.jsonl b/test.jsonl c/1.jsonl d/test.jsonl")
    selection = select("set/a", eval_path=("set/b", "set/c", "set/d", "set/c/1.jsonl"))
    assert (names(selection.train), names(selection.validation)) == (
        "a/train.jsonl",
        "b/val.jsonl c/1.jsonl d/test.jsonl",
    )
    assert [source.name for source in selection.validation] == ["b", "c", "d"]
    assert any(
        "1 file (val.jsonl). To validate on it, add its files to data.eval_path" in note for note in selection.notes
    )
    assert chosen("set/a", eval_path="set/b", eval_split="test")[1] == "b/test.jsonl"
    with pytest.raises(UserError, match=r"no split 'validation'. Set data.eval_split .*: test, train"):
        select("set/a", eval_path="set/b/t*")
    for path in (None, "synthetic"):
        assert chosen(path, eval_path="set/b") == ("", "b/val.jsonl")


@pytest.mark.parametrize("settings", [{}, AS_RELEASED])
def test_validation_data_is_kept_out_of_training(settings):
    touch("set", "a.jsonl b.jsonl")
    Path("link.jsonl").symlink_to("set/b.jsonl")
    selection = select("set", eval_path="link.jsonl", **settings)
    assert names(selection.train) == "a.jsonl"
    assert "not trained on" in selection.notes[0]
    assert "not held out" in select("set", eval_path="set", **settings).notes[0]
    with pytest.raises(UserError, match="both a source of the mixture and validation data"):
        select(("set/a.jsonl", "set/b.jsonl"), weights=(1, 1), eval_path="link.jsonl", **settings)


def test_sources_have_their_columns_and_the_same_names_and_order_on_each_host():
    def summary(sources):
        return [(part.name, part.column, part.weight, [file.basename for file in part.files]) for part in sources]

    for web, code in (("a", "z"), ("y/y", "b")):
        touch(web, "web/train.jsonl en/text/1.jsonl")
        touch(code, "fr/text/train.jsonl fr/text/val.jsonl")
        paths = (f"{web}/web/**/*.jsonl", f"{web}/en/text", f"{code}/fr/text/")
        mixture = {"weights": (3, 2, 1), "column": ("x", "y", "z")}
        selection = select(paths, **mixture)
        assert summary(selection.train) == [
            ("web", "x", 3, ["train.jsonl"]),
            ("en/text", "y", 2, ["1.jsonl"]),
            ("fr/text", "z", 1, ["train.jsonl"]),
        ]
        assert summary(selection.validation) == [("fr/text", "z", 1, ["val.jsonl"])]
        assert [part.column for part in select(paths[2], eval_path=paths[:2], column="x").validation] == ["x", "x"]
        assert summary(select(paths[1:]).train) == [("en/text+1", "text", 1, ["1.jsonl", "train.jsonl"])]
    touch("held", "1.jsonl 2.jsonl 3.jsonl")
    held_out = ("held/1.jsonl", "held/2.jsonl", "held/3.jsonl")
    assert [part.column for part in select(paths, eval_path=held_out, **mixture).validation] == ["x", "y", "z"]
    assert [part.column for part in select(paths, eval_path=held_out[:2], **mixture).validation] == ["x", "x"]
    assert [part.name for part in select(("held", "held"), weights=(1, 1)).train] == ["held", "held#2"]


@pytest.mark.parametrize("settings", [{}, AS_RELEASED])
def test_a_tfds_directory_gives_its_splits(settings):
    def shards(split):
        return f"1.0.0/set-{split}.tfrecord-00000-of-00002 1.0.0/set-{split}.tfrecord-00001-of-00002"

    write_tfds("set/1.0.0", "train", "validation", "test")
    for path in ("set", "set/1.0.0", "set/*"):
        assert chosen(path, **settings) == (shards("train"), shards("validation"))
    assert [file.known_rows for file in select("set", **settings).train[0].files] == [3, 4]
    assert chosen("set", eval_split="test", **settings)[1] == shards("test")
    assert chosen("set", split="test", eval_path="set", **settings) == (shards("test"), shards("validation"))
    with pytest.raises(UserError, match=r"no split 'tran'.*test, train, validation"):
        select("set", split="tran", **settings)

    Path("set/1.0.0/set-test.tfrecord-00001-of-00002").unlink()
    assert chosen("set", **settings)[0] == shards("train")
    with pytest.raises(UserError, match="00001-of-00002 is missing"):
        select("set", split="test", **settings)
    Path("set/1.0.0/dataset_info.json").write_text("{")
    with pytest.raises(UserError, match=r"dataset_info\.json is damaged"):
        select("set", **settings)


def test_a_saved_data_set_gives_the_files_that_its_state_lists():
    data = "data-00000-of-00001.arrow"
    for split in ("train", "valid", "unsupervised"):
        write_saved(f"set/{split}")
    Path("set/dataset_dict.json").write_text('{"splits": ["train", "valid", "unsupervised", "deleted"]}')
    for path in ("set", "set/*", "set/**", "set/*/*.arrow"):
        assert chosen(path) == (f"train/{data}", f"valid/{data}")
    assert chosen("set", split="unsupervised")[0] == f"unsupervised/{data}"
    for path in ("set/valid", "set/valid/*"):
        assert chosen(path) == (f"valid/{data}", "")
    Path("set/train", data).unlink()
    with pytest.raises(UserError, match=f"{data} is missing"):
        select("set")
    Path("set/train/state.json").write_text('{"_data_files": [1]}')
    with pytest.raises(UserError, match=r"state\.json is damaged"):
        select("set")


@pytest.mark.parametrize(
    ("data", "companions"),
    [
        ("_a.bin", "_a.idx"),
        ("0.ds", "0.ds.index 0.ds.metadata 0.ds.loss"),
        ("part-0.npy", "part-0.csv.gz"),
        ("a.md b.txt", "README.md LICENSE readme.txt"),
        ("b.jsonl license.jsonl", "._b.jsonl _SUCCESS .cache/c.jsonl features.json"),
    ],
)
def test_companions_are_passed_over_without_a_word(data, companions):
    touch("set", f"{data} {companions}")
    for path in ("set", "set/*"):
        assert chosen(path) == (data, "")
        assert select(path).notes == ()


def test_token_files_of_megatron_and_nanogpt():
    touch("set", "a.bin a.idx")
    for path in ("set/a", "set/a.idx", "set/*.idx"):
        assert chosen(path) == ("a.bin", "")
    touch("set/nano", "train.bin val.bin meta.pkl input.txt prepare.py readme.md")
    assert chosen("set/nano") == ("nano/train.bin", "nano/val.bin")


def test_markdown_is_passed_over_when_a_row_is_a_line():
    touch("set", "a.txt b.md c.md/d.txt")
    for path in ("set", "set/**"):
        assert chosen(path, **AS_RELEASED) == ("a.txt", "")
    with pytest.raises(UserError, match=r"No data file.*set data\.text_rows=file"):
        select("set/b*", **AS_RELEASED)


@pytest.mark.parametrize(
    "data", ["a.parquet b.parquet", "a.jsonl.gz x/b.jsonl", "a.tfrecord-00000-of-00002 a.tfrecord-00001-of-00002"]
)
def test_a_folder_of_two_kinds_is_refused_with_a_glob_that_works(data):
    touch("set[1]", f"{data} table.csv")
    with pytest.raises(UserError, match="several kinds") as error:
        select("set[1]")
    assert names(select(str(error.value).split("'")[1]).train, "set[1]") == data


def test_notes_beside_a_stray_table_are_not_passed_over():
    for name in ("a.md", "b.md", "budget.csv"):
        Path("notes").mkdir(exist_ok=True)
        Path("notes", name).write_text("text\nrow\n")
    with pytest.raises(UserError, match=r"several kinds.*notes/\*\.md"):
        select_files(DataConfig(path="notes"))


def test_paths_that_give_nothing():
    touch("set", "README.md run/run.json run/metrics.jsonl")
    for path in ("set", "*.parquet", "set/README.md/x"):
        with pytest.raises(UserError, match="No data file at"):
            select(path)
    with pytest.raises(UserError, match=r"Cannot list.*not known"):
        select("nowhere://a.parquet")


def test_links_are_followed_but_not_in_circles():
    touch(".", "set/b.jsonl elsewhere.jsonl more/c.jsonl")
    Path("elsewhere.jsonl").write_text("longer data")
    links = {"set/a.jsonl": "../elsewhere.jsonl", "set/more": "../more", "set/up": "..", "more/back": "../set"}
    for link, target in links.items():
        Path(link).symlink_to(target)
    assert chosen(("set", "set/b.jsonl")) == ("a.jsonl b.jsonl more/c.jsonl", "")
    assert select("set").train[0].files[0].size == len("longer data")
    for target in ("gone.jsonl", "d.jsonl"):
        Path("set/d.jsonl").symlink_to(target)
        with pytest.raises(UserError, match=r"d\.jsonl is a link that leads to no file"):
            select("set")
        Path("set/d.jsonl").unlink()


class CountingFileSystem(MemoryFileSystem):
    protocol = "counting"
    store, pseudo_dirs, requests = {}, [""], Counter()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("counting://", "memory://"))

    def ls(self, path, *arguments, **options):
        self.requests["ls"] += 1
        return super().ls(path, *arguments, **options)

    def info(self, path, **options):
        self.requests["other"] += 1
        return super().info(path, **options)

    def exists(self, path, **options):
        self.requests["other"] += 1
        return super().exists(path, **options)


@pytest.mark.parametrize("path", ["set", "set/*/*", "set/*/*.idx", "set/**"])
def test_remote_files_cost_no_request_each(path):
    fsspec.register_implementation("counting", CountingFileSystem, clobber=True)
    fs = CountingFileSystem()
    for split in ("train", "val"):
        fs.pipe({f"/set/{split}/{index}.{ending}": b"data" for index in range(50) for ending in ("bin", "idx")})
    fs.requests.clear()
    selection = select(f"counting://{path}")
    assert [len(source.files) for source in (*selection.train, *selection.validation)] == [50, 50]
    assert fs.requests["ls"] <= (3 if path == "set" else 6)
    assert fs.requests["other"] <= 6
