"""Runs that the release of format 1 wrote; see tests/support/write_version_1.py."""

import json
import tarfile
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from corpora import pairs_in, pairs_of, until_padding
from helpers import SUPPORT, plan_for
from pretrained import invoke

from llmtrain.data.loader import training_batches
from llmtrain.presets.errors import UserError
from llmtrain.trainer.store.migrations import upgrade_position
from llmtrain.trainer.store.record import check_resume
from llmtrain.trainer.store.run_folder import RunFolder

FILES = ["a.json", "a.jsonl.gz", "a.parquet", "a.array_record", "a.bin", "a.tfrecord", "a.tfrecord.gz"]


@pytest.fixture
def enter(monkeypatch):
    """Goes to a case's folder, and returns what its run has trained on."""

    def enter(case):
        with tarfile.open(SUPPORT / "version_1.tar.gz") as archive:
            archive.extractall(filter="data")
        monkeypatch.chdir(case)
        return Counter(map(tuple, json.loads(Path("trained.json").read_text())))

    return enter


def resumed(plan):
    check_resume(RunFolder("run"), plan.record())
    (stored,) = (json.loads(path.read_text()) for path in Path("run/checkpoints").glob("*/data/metadata"))
    arguments = plan.config, plan.corpus, plan.cuts
    return training_batches(*arguments, range(4)), {
        row: upgrade_position(stored, row, *arguments, plan.past.version_1_files) for row in range(4)
    }


def one_epoch(case, plan):
    """As version 1 tokenized and marked the rows."""
    rows = [row for file in plan.corpus.files for extent in file.extents(1 << 20) for row in file.rows(extent)]
    values = [row.value for row in rows]
    if case == "mixture":
        values = [[258, *(value or "").encode(), 259] for value in values[:33]] + [[258, *v, 259] for v in values[33:]]
    return pairs_of(values)


@pytest.mark.parametrize("case", ["text", "mixture", "tfds", "few-rows", *FILES])
def test_a_run_finishes_its_epochs_with_no_token_lost_or_repeated(case, enter):
    before, plan = enter(case), plan_for("run.dir=run")
    loader, positions = resumed(plan)
    with loader as batches:
        batches.set_state(positions)
        after = pairs_in(until_padding(batches))
    assert before and after
    assert before + after == Counter({pair: n * plan.config.data.epochs for pair, n in one_epoch(case, plan).items()})
    assert sum(source.trained for lane in positions.values() for source in lane.sources) == before.total()
    assert plan.config.train.steps == 1000  # its schedule stays


def test_a_run_without_epochs_finishes_each_share_before_it_repeats_any_of_it(enter):
    before, plan = enter("no-epochs"), plan_for("run.dir=run")
    loader, positions = resumed(plan)
    with loader as batches:
        batches.set_state(positions)
        rest = list(islice(batches, 30))
    for lane, position in positions.items():
        left = plan.cuts[0][lane + 1] - plan.cuts[0][lane] - position.sources[0].trained
        before.update([pair for b in rest for pair in zip(b.inputs[lane], b.targets[lane], strict=True)][:left])
    assert before == one_epoch("no-epochs", plan)


def test_random_tokens_go_on_where_they_were(enter):
    before, plan = enter("random"), plan_for("run.dir=run")
    loader, positions = resumed(plan)
    with loader as batches:
        assert pairs_in(islice(batches, 3)) == before
        assert batches.get_state() == positions


@pytest.mark.parametrize(("case", "name"), [("text", "notes/train.txt"), ("a.json", "a.json"), ("a.bin", "a.bin")])
def test_changed_data_is_still_refused(case, name, enter):
    enter(case)
    Path(name).write_bytes(Path(name).read_bytes().replace(b"A", b"B"))
    with pytest.raises(UserError, match=f"data.path: was {Path(name).name}"):
        resumed(plan_for("run.dir=run"))


@pytest.mark.parametrize("case", ["text", "mixture"])
def test_a_run_resumes_through_the_command_twice_and_can_be_used(case, enter, llmtrain, read_metrics):
    before = enter(case)
    text = json.loads(invoke("generate", "run", "--prompt", "<think>", "--max-tokens", 1, "--json").stdout)
    assert text["prompt_tokens"][-7:] == list(b"<think>")
    stopped_at = len(read_metrics("run"))
    assert "Changed train" not in llmtrain("train", "run.dir=run", "--stop-at", stopped_at + 2).stdout
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 2
    last_line = llmtrain("train", "run.dir=run").stdout.splitlines()[-1]

    plan = plan_for("run.dir=run")
    tokens = plan.config.data.epochs * one_epoch(case, plan).total()
    assert sum(line["tokens"] for line in read_metrics("run")) == tokens > before.total()
    assert f"Trained on {tokens:,} tokens" in last_line

    for step in RunFolder("run").saved_steps()[1:]:  # back to the checkpoint of version 1, under the new record
        Path(f"run/checkpoints/{step}").rename(f"run/{step}")
    loader, positions = resumed(plan)
    with loader as batches:
        batches.set_state(positions)
        assert pairs_in(until_padding(batches)).total() == tokens - before.total()
