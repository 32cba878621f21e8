import json
import shutil
import tarfile
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from commands import invoke
from corpora import in_miniature, numbered, pairs_in, pairs_of, until_padding
from formats import write
from helpers import SUPPORT, arguments, plan_for, sizes
from hypothesis import given
from hypothesis import strategies as st
from runs import files_of, opened_with, saved_arrays, train, train_with

from llmtrain.data.loader import training_batches
from llmtrain.presets.errors import UserError
from llmtrain.presets.preset_file import shipped_presets
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.plan.positions import first_progress
from llmtrain.trainer.store.progress import Progress
from llmtrain.trainer.store.record import read_record, write_record
from llmtrain.trainer.store.run_folder import RunFolder

TEXTS = [f"row {index} " * (1 + index % 7) for index in range(200)]
TIMINGS = ("step_seconds", "input_seconds", "tokens_per_second")


def without_timings(steps):
    return [{name: value for name, value in metrics.items() if name not in TIMINGS} for metrics in steps]


def take_batches(plan, count=None):
    """Those of a run or phase that then has a checkpoint, though one without arrays."""
    rows, folder = range(plan.config.train.rows), RunFolder(plan.config.run.dir)
    start = first_progress(plan, rows, Hosts())
    with training_batches(plan.config, plan.corpus, plan.cuts, rows) as loader:
        loader.set_state(start.lanes)
        batches = list(islice(loader, count)) if count else until_padding(loader)
        tokens = start.tokens_seen + sum(int(batch.real.sum()) for batch in batches)
        progress = Progress(loader.get_state(), tokens)
    data = folder.checkpoints / str(plan.past.step + len(batches)) / "data"
    data.mkdir(parents=True)
    (data / "metadata").write_text(json.dumps(progress.to_json()))
    write_record(folder, plan.record())
    return batches


def write_ids(path, documents):
    Path(path).write_text("".join(json.dumps({"text": ids.tolist()}) + "\n" for ids in documents))
    return path


@given(
    st.lists(st.lists(st.sampled_from([1, 2, 5, 8, 16, 33, 150]), min_size=1, max_size=60), min_size=1, max_size=2),
    st.lists(
        st.tuples(st.sampled_from([1, 2, 3, 8]), st.sampled_from([4, 7, 16]), st.integers(0, 1), st.integers(1, 60)),
        min_size=2,
        max_size=3,
    ),
    st.integers(1, 3),
)
def test_phases_of_any_shape_train_every_token_once_an_epoch(lengths, phases, epochs):
    sources = [numbered(own, first=10_000 * number) for number, own in enumerate(lengths)]
    with tempfile.TemporaryDirectory() as root, in_miniature():
        paths = [write_ids(f"{root}/{number}.jsonl", documents) for number, documents in enumerate(sources)]
        trained, job = Counter(), ["model.vocab_size=20000", f"data.epochs={epochs}"]
        expected = Counter({pair: epochs for documents in sources for pair in pairs_of(documents)})
        for number, (rows, length, seed, steps) in enumerate(phases):
            order = paths[:: (-1) ** number]  # sources are known by their content, not by their place
            job += [f"data.path=[{','.join(order)}]", f"data.weights={list(range(1, len(order) + 1))}"]
            job += [f"train.batch_size={rows}", f"train.seq_len={length}", f"run.seed={seed}"]
            plan = plan_for(*job, f"run.dir={root}/run{number}")
            is_last = number == len(phases) - 1 or plan.past.step + steps >= plan.length.steps
            trained += pairs_in(batches := take_batches(plan, None if is_last else steps))
            if trained.total() == expected.total() or is_last:
                break
            job = [f"run.parent={root}/run{number}"]
    assert trained == expected
    if is_last:
        assert 0 <= plan.past.step + len(batches) - plan.length.steps <= 2 * len(sources) * epochs


@pytest.mark.parametrize("shape", [(), ("train.batch_size=3", "train.seq_len=40")])
def test_a_new_mixture_goes_on_in_old_sources_and_begins_new_and_changed_ones(shape):
    kept, changed, new = (numbered([9, 30, 4] * 30, first) for first in (0, 2000, 4000))
    job = "model.vocab_size=6000", "train.batch_size=4", "train.seq_len=16", "data.epochs=1"
    paths = f"data.path=[{write_ids('b.jsonl', changed)},{write_ids('a.jsonl', kept)}]", "data.weights=[1,1]"
    before = pairs_in(take_batches(plan_for(*job, *paths, "run.dir=run"), 11))
    write_ids("b.jsonl", changed[1:])
    Path("moved").mkdir()
    shutil.move("a.jsonl", "moved")
    paths = f"data.path=[moved/a.jsonl,b.jsonl,{write_ids('c.jsonl', new)}]", "data.weights=[1,2,3]"
    after = pairs_in(take_batches(plan_for("run.parent=run", "run.dir=next", *paths, *shape)))
    assert after == (pairs_of(kept) - before) + pairs_of(changed[1:]) + pairs_of(new)


def test_data_that_was_not_counted_is_handed_over_to_within_a_token_at_each_cut(monkeypatch):
    monkeypatch.setattr("llmtrain.data.index.SAMPLED_PARTS", 2)
    documents = numbered([60] * 100)
    job = "model.vocab_size=7000", f"data.path={write_ids('a.jsonl', documents)}", "data.count_limit=0", "data.epochs=1"
    with in_miniature():
        trained = pairs_in(take_batches(plan_for(*job, "train.batch_size=4", "train.seq_len=16", "run.dir=run"), 40))
        trained += pairs_in(take_batches(plan_for("run.parent=run", "run.dir=next", "train.batch_size=3")))
    assert (trained - pairs_of(documents)).total() + (pairs_of(documents) - trained).total() < 0.005 * 6000


@pytest.mark.parametrize("case", ["text", "mixture"])
@pytest.mark.parametrize("shape", [(), ("train.batch_size=3",)])
def test_a_run_of_version_1_is_a_parent_and_stays_as_it_is(case, shape, monkeypatch):
    with tarfile.open(SUPPORT / "version_1.tar.gz") as archive:
        archive.extractall(filter="data")
    monkeypatch.chdir(case)
    before, files = Counter(map(tuple, json.loads(Path("trained.json").read_text()))), files_of("run")
    after = pairs_in(take_batches(plan_for("run.parent=run", "run.dir=next", *shape)))
    whole = pairs_in(take_batches(plan_for("run.parent=run", "run.dir=same")))
    assert after == whole and files_of("run") == files
    tokens = plan_for("run.dir=run")
    assert (before + after).total() == tokens.config.data.epochs * tokens.corpus.tokens


@pytest.mark.parametrize(("family", "optimizer"), [("llama", "adamw"), ("deepseek", "muon")])
def test_a_phase_with_no_change_repeats_its_parent_bit_for_bit(family, optimizer):
    _, preset, *small = arguments(family)
    job = *small, f"data.path={write('a.jsonl', TEXTS)}", f"optimizer.name={optimizer}", "checkpoint.keep_every=3"
    parent = train_with(*job, "train.steps=5", "checkpoint.keep=1", "run.dir=run", presets=[preset])
    parent += train_with("run.dir=run", "train.steps=10")  # the phase repeats this change of the schedule too
    assert RunFolder("run").saved_steps() == [3, 6, 9, 10]
    files = files_of("run")
    phase = train_with("run.parent=run@3", "run.dir=phase", stop_at=4)
    assert files_of("run") == files

    Path("run").rename("gone")
    phase += train_with("run.parent=run@3", "run.dir=phase")
    assert without_timings(phase) == without_timings(parent[3:])
    np.testing.assert_equal(saved_arrays("phase", 10), saved_arrays("gone", 10))
    assert read_record(RunFolder("phase")).parent == (str(Path("run").absolute()), 3)


def test_a_phase_keeps_the_optimizer_on_another_mesh_with_a_new_length_rope_and_routing():
    _, preset, *small = arguments("deepseek")
    train_with(*small, "train.steps=3", "run.dir=run", presets=[preset])
    changes = "train.seq_len=48", "train.batch_size=4", "model.rope.theta=50000", "model.moe.top_k=1", "train.steps=5"
    steps = train_with("run.parent=run/checkpoints/3", "run.dir=long", *changes, *sizes("stage=2"), devices=2)
    np.testing.assert_equal(saved_arrays("long", 3), saved_arrays("run", 3))
    assert [(metrics["step"], metrics["tokens_seen"]) for metrics in steps] == [(4, 4 * 192), (5, 5 * 192)]
    assert saved_arrays("long", 5)["optimizer.adam.count"] == 5
    (change,) = read_record(RunFolder("long")).changes
    assert change.step == 3 and "model.rope.theta: was 10000.0, now 50000.0" in change.lines


def test_a_budget_counts_the_parents_tokens_and_inspect_data_shows_the_phases_batches():
    job = f"data.path={write('a.jsonl', TEXTS)}", "train.batch_size=4", "train.seq_len=10", "train.tokens=400"
    take_batches(plan_for(*job, "run.dir=run"), 10)
    phase = "run.parent=run", "run.dir=next", "train.batch_size=2", "train.tokens=500"
    batches = take_batches(plan := plan_for(*phase), 5)
    assert plan.length.steps == 15
    rows = [json.loads(line) for line in invoke("inspect-data", *phase, "--batches", 9).stdout.splitlines()]
    assert [row["step"] for row in rows[::2]] == [11, 12, 13, 14, 15]
    assert [row["inputs"] for row in rows] == np.concatenate([batch.inputs for batch in batches]).tolist()


def test_what_a_phase_cannot_do_is_refused_and_leaves_no_run():
    train("checkpoint.every=2")
    refusals = {
        "model.layers=3": "cannot have model.layers=3",
        "optimizer.name=muon": "keeps the optimizer",
        "model.init_from=run": "leave out model.init_from",
        "train.steps=4": "would end at step 4",
        "run.parent=run@3": "Choose from: 2, 4",
        "run.parent=run@last": "a step must follow",
        "run.parent=nothing": "is not a run",
        "run.dir=run": "choose another run.dir",
    }
    for setting, message in refusals.items():
        with (
            pytest.raises(UserError, match=message),
            opened_with("run.parent=run", "run.dir=next", "train.steps=6", setting),
        ):
            pass
    assert not Path("next/run.json").exists()


def test_init_from_a_run_takes_its_weights_alone_and_outlives_it():
    job = "model.moe.experts=4", "model.moe.width=16"
    assert "cannot be exported" in " ".join(plan_for(*job).warnings)
    assert not any(plan_for(presets=[name]).warnings for name in shipped_presets("models") if name.endswith("tiny"))
    train(*job, "checkpoint.every=2")
    job = "model.init_from=run@2", "run.dir=tuned", "train.steps=2", "train.seq_len=16", "optimizer.learning_rate=0"
    (first,) = train_with(*job, "model.moe.bias_rate=0", stop_at=1)
    before, after = saved_arrays("run", 2), saved_arrays("tuned", 1)
    weights = [name for name in before if name.startswith(("params.", "router."))]
    np.testing.assert_equal([after[name] for name in weights], [before[name] for name in weights])
    assert first["step"] == after["optimizer.adam.count"] == 1
    shutil.rmtree("run")
    assert [metrics["step"] for metrics in train_with(*job)] == [2]
