"""Older checkpoints and phases, through the commands."""

import json
import re
import shutil

import numpy as np
import pytest
from commands import by_hand
from formats import write
from pretrained import invoke, random_model
from runs import saved_arrays, train, train_with
from safetensors.numpy import load_file, save_file


def test_an_older_checkpoint_is_evaluated_sampled_and_exported():
    settings = "train.dtype=float32 optimizer.learning_rate=0.05 train.eval_every=2 checkpoint.every=2"
    steps = train(*settings.split(), f"data.eval_path={write('held-out.jsonl', ['the same words'])}")

    def loss(source):
        return json.loads(invoke("eval", source, "--json").stdout)["loss"]

    def sample(source):
        options = "--prompt a --max-tokens 12 --temperature 1 --json"
        return json.loads(invoke("generate", source, *options.split()).stdout)["tokens"]

    expected = [steps[step - 1]["eval_loss"] for step in (2, 2, 4)]
    assert list(map(loss, ["run@2", "run/checkpoints/2", "run"])) == pytest.approx(expected, abs=1e-5)
    assert "from step 2" in invoke("export", "run@2", "--to", "model").stdout
    exported = load_file("model/model.safetensors")["model.embed_tokens.weight"]
    np.testing.assert_array_equal(exported, saved_arrays("run", 2)["params.embedding"])
    assert sample("run@2") == sample("model") != sample("run")
    assert "Choose from: 2, 4" in invoke("eval", "run@3", code=2).stderr


def test_a_setting_that_the_weights_cannot_have_is_named_and_the_checkpoint_is_not_blamed():
    train("model.moe.experts=4", "model.moe.width=16", stop_at=1)
    errors = invoke("eval", "run", "model.moe=null", code=2).stderr
    assert "cannot have model.moe" in errors and "checkpoint" not in errors


def test_a_name_that_could_mean_two_checkpoints_is_refused():
    train(stop_at=1)
    assert "give --from" in invoke("train", "run.dir=run@1", code=2).stderr
    shutil.copytree("run", "run@1")
    assert "Rename one" in invoke("eval", "run", code=2).stderr


def test_changes_that_are_not_kept_or_that_a_phase_inherits_are_shown(llmtrain):
    train(stop_at=2)
    train("optimizer.b1=0.5")
    shown = llmtrain("train", "--from", "run@2", "run.dir=branch", "--stop-at", 1).stdout
    assert "changed after step 2, and so does this phase: optimizer.b1: was 0.9, now 0.5" in " ".join(shown.split())
    shown = llmtrain("train", "run.dir=run", "optimizer.weight_decay=0").stdout
    assert re.search(r"changes are not kept:\s+optimizer.weight_decay: was 0.1, now 0", shown)


def test_hosts_may_keep_a_model_at_different_paths_but_not_different_weights(executable, read_metrics):
    random_model("here", "llama")
    shutil.copytree("here", "there")
    job = ["train.seq_len=24", "train.batch_size=8", "train.steps=2", "train.eval_sequences=8", "train.dtype=float32"]

    def on_two_hosts(run):
        jobs = [["train", *job, f"run.dir={run}", f"model.init_from={path}"] for path in ("here", "there")]
        with by_hand(executable, *jobs) as hosts:
            return [(host.communicate()[1], host.returncode) for host in hosts]

    assert [code for _, code in on_two_hosts("run")] == [0, 0]
    alone = train_with(*job, "run.dir=alone", "model.init_from=here")
    assert [line["loss"] for line in read_metrics("run")] == pytest.approx([each["loss"] for each in alone], rel=1e-5)

    weights = load_file("here/model.safetensors")
    save_file({name: 2 * value for name, value in weights.items()}, "there/model.safetensors")
    assert all(code == 2 and "model.init_from: weights with" in errors for errors, code in on_two_hosts("other"))


def test_hosts_take_over_a_parents_data_with_another_batch_as_one_process_does(llmtrain, read_metrics):
    train("train.dtype=float32", "train.eval_sequences=8", stop_at=2)
    phase = "train.batch_size=6", "train.seq_len=16", "train.steps=5"
    llmtrain("train", "--from", "run", *phase, "run.dir=together", "--hosts", 2, "--devices", 2)
    alone = train_with("run.parent=run", *phase, "run.dir=alone")
    assert [line["step"] for line in read_metrics("together")] == [3, 4, 5]
    assert [line["loss"] for line in read_metrics("together")] == pytest.approx([m["loss"] for m in alone], rel=1e-5)
