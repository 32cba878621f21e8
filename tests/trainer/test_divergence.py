import math
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import arguments
from runs import opened, steps_of, train

from llmtrain.presets.errors import Diverged
from llmtrain.trainer import loop
from llmtrain.trainer.divergence import DivergenceCheck
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import Checkpoint


def diverge(*overrides, stop_at=None, match=None):
    """The step to go back to."""
    with pytest.raises(Diverged, match=match) as raised, opened(*overrides) as run:
        steps_of(run, stop_at)
    return raised.value.checkpoint and Checkpoint.parse(raised.value.checkpoint).step


def alter_metrics(monkeypatch, alter):
    real = loop.fetch_metrics
    for module in ("loop", "metrics"):
        monkeypatch.setattr(f"llmtrain.trainer.{module}.fetch_metrics", lambda *given: alter(real(*given)))


def verdicts(losses):
    check = DivergenceCheck(320, None)
    for loss in losses:
        check.add({"loss": loss, "skipped": math.isnan(loss), "scored_tokens": 1})
        yield check.verdict()


def test_a_spike_or_a_few_bad_batches_are_no_divergence_but_lasting_or_frequent_ones_are():
    assert not any(verdicts([5.8, 3, 9, 30, 30, 8, 3] + [3, 3, math.nan] * 50))
    assert not any(verdicts([40] * 30))  # as from large initial weights
    assert "not finite" in list(verdicts(([5.0] + [math.nan] * 7) * 2))[-1]
    assert "above 11.6" in list(verdicts([5.8] + [30] * 10))[-1]


@pytest.mark.parametrize(("steps", "rate"), [(1, 1e30), (8, 1e30), (50, 1e30), (8, 30)])
def test_a_run_that_is_wrecked_by_its_first_update_fails_and_keeps_no_checkpoint(steps, rate):
    job = f"optimizer.learning_rate={rate}", f"train.steps={steps}", "optimizer.warmup_steps=0", "checkpoint.every=1"
    assert diverge(*job, "optimizer.final_ratio=1") is None
    assert RunFolder("run").saved_steps() == []


@pytest.mark.parametrize("stop_at", [3, 6, None])
def test_the_last_sound_checkpoint_survives_a_stop_and_a_lower_rate_resumes_from_it(stop_at, read_metrics):
    train("train.steps=30", "checkpoint.keep=1", "checkpoint.every=1", stop_at=2)
    assert diverge("train.steps=30", "optimizer.learning_rate=1e30", stop_at=stop_at) == 2
    assert RunFolder("run").saved_steps() == [2] and list(Path("run/checkpoints").glob("3.diverged-*"))
    train("train.steps=30", "optimizer.learning_rate=0.003", stop_at=5)
    assert [line["loss"] < 6 for line in read_metrics("run")] == [True] * 5


def test_a_checkpoint_in_a_spike_replaces_no_older_one_until_the_loss_is_back(monkeypatch):
    def with_spike(metrics):
        return metrics | {"loss": 4.5 if 4 <= metrics["step"] <= 7 else 2.5}

    alter_metrics(monkeypatch, with_spike)
    for stop_at, kept in [(2, [2]), (4, [2, 4]), (5, [2, 4, 5]), (8, [8])]:
        train("train.steps=30", "checkpoint.keep=1", stop_at=stop_at)
        assert RunFolder("run").saved_steps() == kept


def test_a_lasting_rise_of_the_loss_becomes_usual():
    check = DivergenceCheck(320, 5.8, 2.0)
    step = {"loss": 4.0, "skipped": False, "scored_tokens": 1}
    usual = [check.add(step) or check.is_usual(step) for _ in range(100)]
    assert not any(usual[:50]) and usual[-1]


def test_a_job_killed_before_it_could_judge_its_checkpoint_is_offered_the_one_before(monkeypatch):
    train("train.steps=30", "checkpoint.keep=1", stop_at=2)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "_judge_last_state", lambda *_: None)
        train("train.steps=30", "optimizer.learning_rate=1e30", stop_at=3)
    assert diverge("train.steps=30", "optimizer.learning_rate=0.003") == 2


@pytest.mark.parametrize(("bad_steps", "fails"), [({4}, False), ({2, 3, 4}, True)])
def test_a_bad_batch_costs_no_checkpoint_and_a_run_that_is_mostly_of_them_fails(bad_steps, fails, monkeypatch):
    def with_bad_steps(metrics):
        return metrics | ({"loss": np.nan, "skipped": True} if metrics["step"] in bad_steps else {})

    alter_metrics(monkeypatch, with_bad_steps)
    assert diverge(match="3 of the last 4") is None if fails else len(train()) == 4
    assert RunFolder("run").saved_steps() == ([] if fails else [4])


def test_the_command_exits_with_6_and_its_advice_works(llmtrain, read_metrics):
    def advice(*words):
        return shlex.split(llmtrain(*words, code=6).stderr.splitlines()[-1])[1:]

    job = *arguments("llama", "train.steps=8", "run.dir=my run"), "--devices", 2
    llmtrain(*advice("train", *job, "optimizer.learning_rate=1e30"), "--stop-at", 3)
    rollback = advice("train", *job, "optimizer.learning_rate=1e30")
    assert rollback[rollback.index("--from") + 1] == f"{Path('my run').absolute()}@3"
    assert "Finished at step 8" in llmtrain(*rollback).stdout
    assert [line["step"] for line in read_metrics("my run-2") if line["loss"] < 6] == [4, 5, 6, 7, 8]
