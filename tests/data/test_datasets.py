"""From settings and files to the plan's shares and the batches, through the commands."""

import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from commands import invoke
from corpora import corpus_of, in_miniature, pairs_in, pairs_of, take
from formats import FORMATS, write, write_tfds
from helpers import plan_for
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llmtrain.data.datasets import builtin_text
from llmtrain.data.documents import Encoder
from llmtrain.data.sharding import compute_file_sharding, cut_into_shares
from llmtrain.data.tokenization.tokenizer import ByteTokenizer
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError


def output(*words):
    return [json.loads(line) for line in invoke(*words).stdout.splitlines()]


def scored_targets(*settings):
    rows = output("inspect-data", *settings, "--batches", 1000, "data.epochs=1")
    return Counter(target for row in rows for target in itertools.compress(row["targets"], row["scored"]))


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def byte_tokenizer_files(folder="tokenizer"):
    Path(folder).mkdir()
    for name, content in ByteTokenizer().files.items():
        Path(folder, name).write_bytes(content)
    return folder


def assert_read_as_planned(path, hosts, texts):
    job = "--hosts", hosts, f"data.path={path}", "data.text_rows=line", "train.seq_len=4"
    plan = output("shard-plan", "--json", *job)[0]["hosts"]
    planned = [
        (host["host"], read["file"], row)
        for host in plan
        for read in host["reads"]
        for row in range(read["start"], read["stop"])
    ]
    dumped = output("inspect-data", "--dump", *job)
    assert [(row["host"], row["file"], row["row"]) for row in dumped] == planned
    assert [row["text"] or bytes(row["ids"]).decode() for row in dumped] == texts
    tokens = [host["tokens"] for host in plan]
    assert sum(tokens) == sum(len(row["text"]) + 1 if row["text"] else len(row["ids"]) - 1 for row in dumped)
    assert max(tokens) - min(tokens) <= 2 * 4


@pytest.mark.parametrize("name", FORMATS)
def test_every_row_is_read_once_by_the_planned_host_through_the_real_readers(name):
    folders = map(str, itertools.count())

    @settings(max_examples=3)
    @given(st.lists(st.integers(0, 40), min_size=1, max_size=6).filter(any), st.integers(1, 20))
    @example([200], 16)
    @example([25] * 8, 32)
    @example([0, 10, 300], 4)
    def check(sizes, hosts):
        folder = next(folders)
        files = [[f"{file}:{row}" + "x" * (row % 7) ** 2 for row in range(size)] for file, size in enumerate(sizes)]
        for index, texts in enumerate(files):
            write(f"{folder}/{index}{name}", texts)
        with in_miniature():
            assert_read_as_planned(folder, hosts, [text for texts in files for text in texts])

    check()


@settings(max_examples=500)
@given(
    st.lists(st.integers(1, 10**12) | st.integers(1, 900), min_size=1, max_size=30),
    st.integers(1, 300),
    st.integers(1, 9000),
)
def test_shares_are_complete_whole_rows_and_equal_over_all_sources(tokens, lanes, length):
    cuts = np.array(cut_into_shares(tokens, lanes, length))
    assert (np.diff(cuts).max(1) <= np.array(tokens) / lanes + (len(tokens) + 1) * length).all()
    assert (cuts[:, 0] == 0).all() and (cuts[:, -1] == tokens).all() and (np.diff(cuts) >= 0).all()
    assert ((cuts % length == 0) | (cuts == cuts[:, -1:])).all()
    ahead = cuts.sum(0) * lanes - sum(tokens) * np.arange(lanes + 1)
    assert 0 <= ahead.min() <= ahead.max() < length * lanes


@given(st.integers(1, 50), st.integers(1, 300), st.integers(1, 200))
def test_equal_files_have_few_readers(files, rows, hosts):
    readers = Counter(read.file for share in compute_file_sharding([rows] * files, hosts) for read in share)
    assert max(readers.values()) <= ceil_div(hosts, files) + 1


def test_hosts_share_one_document():
    Path("book.txt").write_text("word " * 2000)
    hosts = output("shard-plan", "--json", "--hosts", 4, "data.path=book.txt")[0]["hosts"]
    reads = [tuple(read.values())[1:] for host in hosts for read in host["reads"]]
    assert reads == [(0, 1, 0, 2560), (1, 1, 2560, 2560), (1, 1, 5120, 2432), (1, 1, 7552, 2449)]
    assert "book.txt, part of row 0" in invoke("shard-plan", "--hosts", 4, "data.path=book.txt").stdout


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_a_tfds_directory_gives_its_splits(file_format):
    train = [[f"{shard}:{row}" for row in range(9)] for shard in range(8)]
    write_tfds("set/1.0.0", {"train": train, "validation": [["v"]], "test": [["t", "u"]]}, file_format)
    assert_read_as_planned("set", 32, [text for shard in train for text in shard])
    assert plan_for("data.path=set/1.0.0").validation.rows == 1

    write(f"set/1.0.0/set-test.{file_format}-00000-of-00001", ["t"])
    with pytest.raises(UserError, match=r"has 1 rows, but dataset_info\.json says 2"):
        plan_for("data.path=set", "data.split=test")


def test_split_folders_are_trained_on_validated_on_and_left_out_as_the_plan_says():
    for split in ("train", "validation", "test"):
        write(f"corpus/{split}/chunk1/0.jsonl.zst", [f"{split} {row}" for row in range(4)])
    assert [row["text"] for row in output("inspect-data", "corpus", "--dump")] == [f"train {row}" for row in range(4)]
    shown = invoke("train", "data.path=corpus", "--dry-run").stdout
    assert "Validation: 52 tokens" in shown and "as test data: 1 file" in shown


def test_a_glob_works_in_a_folder_whose_name_looks_like_one(monkeypatch):
    write("set[1]/a.jsonl", ["a"])
    monkeypatch.chdir("set[1]")
    assert plan_for("data.path=['*.jsonl', '../set[1]/a.jsonl']").corpus.rows == 1


def test_the_built_in_validation_text_shares_no_paragraph_with_training():
    train, validation = (
        {part for extent in text.extents(1 << 30) for row in text.rows(extent) for part in row.value.split("\n\n")}
        for text in builtin_text()
    )
    assert len(validation) > 50
    assert {paragraph for paragraph in train & validation if paragraph.strip()} == set()


def test_a_mixture_has_a_source_a_path_and_statistics_for_each():
    Path("b.jsonl").write_text('{"body": "bbb"}\n' * 6)
    mixture = f"data.path=[{write('a.parquet', ['a'] * 4)}, b.jsonl]", "data.weights=[3, 1]"
    job = *mixture, "data.column=[text, body]", "train.seq_len=2", "train.batch_size=2", "train.steps=12"
    (plan,) = output("shard-plan", "--json", "--hosts", 2, *job)
    reads = [[(read["start"], read["stop"]) for read in host["reads"]] for host in plan["hosts"]]
    assert reads == [[(0, 2), (0, 3)], [(2, 4), (3, 6)]]
    assert [(source["tokens"], source["passes"]) for source in plan["data"]["sources"]] == [(8, 4.5), (24, 0.5)]
    (report,) = output("inspect-data", "--json", *job)
    by_source = [(each["name"], each["rows"], each["tokens_per_row"]["max"]) for each in report["sources"]]
    assert by_source == [("a.parquet", 4, 2), ("b.jsonl", 6, 4)] and report["estimated_tokens"] == 32
    assert "Source: b.jsonl" in (shown := invoke("inspect-data", *job).stdout) and "4.50 passes" in shown
    with pytest.raises(UserError, match="one number for each of 2 paths"):
        plan_for(mixture[0], "data.weights=[1]")
    with pytest.raises(UserError, match="some is token ids"):
        plan_for(f"data.path=[a.parquet, {write('c.bin', ['ab'])}]", mixture[1])


def test_a_model_preset_is_not_trained_on_bytes_unless_that_is_asked_for():
    with pytest.raises(UserError, match=r"most of the model's 49,152 will never occur.* set data\.tokenizer=bytes"):
        plan_for(presets=["smollm2-135m"])
    assert "will never occur" in plan_for("data.tokenizer=bytes", presets=["smollm2-135m"]).notes[0]
    assert "will never occur" in invoke("shard-plan", "--preset", "smollm2-135m", "--hosts", 2).stdout
    assert plan_for("data.path=synthetic", presets=["smollm2-135m"]).notes == ()


@pytest.mark.parametrize("tokenizer", ["bytes", "tokenizer"])
def test_text_is_marked_once_and_ids_are_trained_as_stored(tokenizer):
    job = f"data.tokenizer={tokenizer}", "train.batch_size=1", "train.seq_len=3"
    byte_tokenizer_files()
    assert scored_targets(write("a.jsonl", ["\0é", "", None]), *job) == Counter([0, 0xC3, 0xA9, 257, 257, 257])
    assert scored_targets(write("b.jsonl", [None, [7, 0, 8], [9], []]), *job) == Counter([0, 8])


def test_marks_are_never_doubled_and_ids_can_ask_for_them():
    job = f"data.tokenizer={byte_tokenizer_files()}", "data.mark_ids=true", "train.batch_size=1"
    texts, ids = ["<|bos|>ab<|eos|>", "ab<|eos|>"], [[97, 98], [256, 97, 98, 257]]
    for path in (write("a.jsonl", texts), write("b.jsonl", ids)):
        (row,) = output("inspect-data", path, *job, "--batches", 1, "train.seq_len=6")
        assert (row["inputs"], row["targets"]) == ([256, 97, 98] * 2, [97, 98, 257] * 2)


def test_padding_is_told_by_length_when_the_marks_are_id_zero():
    class ZeroMarks(ByteTokenizer):
        bos = eos = 0
        fingerprint = "zero"

    (batch,) = take(None, corpus_of(["a\0b"], encoder=Encoder(ZeroMarks())), 1, 6, epochs=1)
    assert batch.inputs.tolist() == [[0, 97, 0, 98, 0, 0]]
    assert batch.targets.tolist() == [[97, 0, 98, 0, 0, 0]]
    assert batch.positions.tolist() == [[0, 1, 2, 3, 0, 0]]
    assert batch.real.tolist() == batch.scored.tolist() == [[True] * 4 + [False] * 2]


def test_padding_is_dropped_and_masked_targets_are_real_but_not_scored():
    row = {
        "input_ids": [9, 1, 0, 3, 4, 9],
        "attention_mask": [0, 1, 1, 1, 1, 0],
        "labels": [-100, -100, -100, 3, 4, -100],
    }
    job = f"data.path={write_lines('a.jsonl', [row])}", "data.column=input_ids"
    (batch,) = take(None, plan_for(*job).corpus, 1, 4, epochs=1)
    assert [each.tolist() for each in batch] == [
        [[1, 0, 3, 0]],
        [[0, 3, 4, 0]],
        [[0, 1, 2, 0]],
        [[1, 1, 1, 0]],
        [[0, 1, 1, 0]],
    ]
    assert scored_targets(*job, "data.use_masks=false") == Counter([1, 0, 3, 4, 9])
    write_lines("a.jsonl", [row | {"labels": [-100] * 6}])
    with pytest.raises(UserError, match="nothing is scored"):
        plan_for(*job)


@pytest.mark.parametrize("tokenizer", ["bytes", "tokenizer"])
def test_notes_are_running_text_however_they_are_cut_into_parts(tokenizer):
    texts = {"play.txt": "PILOT:\nThe tide is löw,\n\nso we wait.\n" * 90, "test plan.md": "# Plan\n\n- one\n"}
    for name, text in texts.items():
        Path("notes").mkdir(exist_ok=True)
        Path("notes", name).write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    byte_tokenizer_files()
    with in_miniature():
        corpus = plan_for("data.path=notes", f"data.tokenizer={tokenizer}").corpus
        assert len(corpus.sources[0].parts) > 5 and corpus.rows == 2
        assert pairs_in(take(None, corpus, 3, 16, epochs=1)) == pairs_of(texts.values())
        assert "".join(row["text"] for row in output("inspect-data", "notes", "--dump")) == "".join(texts.values())


@pytest.mark.parametrize("largest", [60_000, 70_000])
def test_a_flat_file_is_one_stream_of_ids(largest):
    ids = np.random.default_rng(0).permutation(np.arange(largest - 3000, largest))
    ids[:2000] %= 50_000  # so that the cache has to widen what it has written
    np.save("ids.npy", ids.astype(np.uint32))
    with in_miniature(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmtrain.data.documents.CHUNK_SIZE", 50)
        for limit in (0, 10**9):
            corpus = plan_for("data.path=ids.npy", "model.vocab_size=70000", f"data.count_limit={limit}").corpus
            assert (corpus.exact, corpus.tokens) == (True, 2999)
            assert pairs_in(take(None, corpus, 3, 16, epochs=1)) == pairs_of([ids])
        rows = [ids[at : at + 30].tolist() for at in range(0, 3000, 30)]
        corpus = plan_for(f"data.path={write('rows.jsonl.gz', rows)}", "model.vocab_size=70000").corpus
        assert pairs_in(take(None, corpus, 3, 16, epochs=1)) == pairs_of(rows)


def test_a_bad_id_is_found_before_training_and_each_advice_works():
    path = f"data.path={write('a.parquet', [[1, 2]] * 1536 + [[1, 320], [3, 400]])}"
    with pytest.raises(
        UserError, match=r"a.parquet, row 1537 holds the id 400, .* of 320.* to 401 or more.\n.*skip_bad_rows"
    ):
        plan_for(path)
    assert "model.vocab_size to 401 or more" in invoke("shard-plan", path, "--hosts", 2).stdout
    assert scored_targets(path, "data.skip_bad_rows=true") == {2: 1536}
    assert plan_for(path, "model.vocab_size=401").corpus.tokens == 1538
    with pytest.raises(UserError, match="holds the id 400"):
        plan_for(path, "model.vocab_size=400")
    plan = plan_for(path, "data.skip_bad_rows=true")
    assert (plan.corpus.tokens, plan.notes) == (1536, ("Bad rows that are left out of a.parquet: 2.",))
    for bad in (-1, 2**32):
        with pytest.raises(UserError, match=f"b.jsonl, line 2.* holds {bad}, which is not a token id"):
            plan_for(f"data.path={write('b.jsonl', [[1, 2], [1, bad]])}")


def test_a_vocabulary_that_the_tokenizer_exceeds_is_refused():
    assert plan_for("model.vocab_size=258").config.model.vocab_size == 258
    with pytest.raises(UserError, match=r"ids up to 257, but model\.vocab_size=257"):
        plan_for("model.vocab_size=257")
    ids = f"data.path={write('a.jsonl', [[1, 2]])}", f"data.tokenizer={byte_tokenizer_files()}", "model.vocab_size=8"
    assert plan_for(*ids).corpus.tokens == 1
    with pytest.raises(UserError, match="ids up to 257"):
        plan_for(*ids, "data.mark_ids=true")


def test_counting_shows_its_progress(monkeypatch):
    monkeypatch.setattr("llmtrain.cli.views.data.SECONDS_BEFORE_PROGRESS", 0)
    shown = invoke("inspect-data", write("a.jsonl", ["abc"] * 500), "--json").stderr
    assert "Counting tokens: 2,000 so far, 0 of 1 parts done" in shown


def test_data_with_nothing_to_predict_is_refused():
    with pytest.raises(UserError, match="has two tokens"):
        plan_for(f"data.path={write('a.jsonl', [[1], [2], []])}")
    Path("b.txt").write_text("\n\n")
    with pytest.raises(UserError, match="no rows"):
        plan_for("data.path=b.txt")
