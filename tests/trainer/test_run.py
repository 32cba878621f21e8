import errno
import json
import os
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

import jax
import numpy as np
import psutil
import pytest
from commands import invoke
from corpora import in_miniature
from formats import write
from helpers import arguments, plan_for, sizes, trainer_for
from pretrained import invoke as invoke_here
from runs import files_of, opened, saved_arrays, steps_of, train

from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import CheckpointConfig
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.loop import train_steps
from llmtrain.trainer.store.checkpoints import Checkpoints, by_name, checksums, read_weights, restore
from llmtrain.trainer.store.record import read_record
from llmtrain.trainer.store.run_folder import RunFolder

TEXTS = [f"row {index} " * (1 + index % 7) for index in range(40)]


def saved_steps():
    return sorted(int(path.name) for path in Path("run/checkpoints").iterdir())


def test_a_crash_resumes_from_the_last_whole_checkpoint_and_logs_each_step_once(read_metrics):
    unbroken = train("train.steps=6", "checkpoint.every=2", "checkpoint.keep=2")
    assert saved_steps() == [4, 6]
    Path("run/checkpoints/6").rename("run/checkpoints/6.orbax-checkpoint-tmp")  # killed while saving
    Path("run/checkpoints/6.orbax-checkpoint-tmp/commit_success.txt").unlink()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    assert [metrics["step"] for metrics in train("train.steps=6")] == [5, 6]
    assert [(line["step"], line["loss"]) for line in read_metrics("run")] == [(m["step"], m["loss"]) for m in unbroken]
    assert saved_steps() == [4, 6]


def test_a_run_moves_between_meshes_pipelined_or_not():
    job = "train.dtype=float32", "model.layers=5", "train.steps=5"
    unbroken = train("run.dir=other", *job)
    moved = train(*job, *sizes("stage=2 tensor=2"), stop_at=1, devices=8)
    moved += train(*job, *sizes("stage=4"), stop_at=2, devices=4)
    moved += train(*job, stop_at=3, devices=1)
    moved += train(*job, *sizes("stage=2 context=2 pipeline.repeats=1"), devices=4)
    assert [m["loss"] for m in moved] == pytest.approx([m["loss"] for m in unbroken], rel=1e-5)


def test_epochs_end_the_run_with_every_token_trained_and_a_checkpoint():
    path = write("a.jsonl", TEXTS)
    steps = train(f"data.path={path}", f"data.eval_path={path}", "data.epochs=2", "train.steps=1000")
    assert sum(metrics["tokens"] for metrics in steps) == 2 * sum(len(text) + 1 for text in TEXTS)
    assert saved_steps() == [len(steps)]
    assert "eval_loss" in steps[-1]
    assert train("train.steps=1000") == []


def test_more_epochs_on_a_resume_set_the_steps_again_and_lose_no_token():
    job, tokens = (f"data.path={write('a.jsonl', TEXTS)}", "train.steps=null"), sum(len(text) + 1 for text in TEXTS)
    first = train(*job, "data.epochs=1")
    assert first[-1]["learning_rate"] == pytest.approx(0.1 * 0.0076 * first[-1]["tokens"] / (8 * 24))
    with opened("train.steps=null", "data.epochs=3") as run:
        assert not run.is_finished and run.trained_tokens == [tokens]
        assert sum(metrics["tokens"] for metrics in steps_of(run)) == 2 * tokens and run.is_finished


def test_data_that_was_not_counted_is_trained_to_its_end_past_the_estimate(monkeypatch):
    monkeypatch.setattr("llmtrain.data.index.SAMPLED_PARTS", 1)
    texts = ["a" * 100] * 20 + ["b"] * 400
    job = f"data.path={write('a.jsonl', texts)}", "data.count_limit=0", "data.epochs=1", "train.steps=null"
    with in_miniature(), opened(*job) as run:
        steps = steps_of(run)
    assert sum(metrics["tokens"] for metrics in steps) == 20 * 101 + 400 * 2
    assert len(steps) > run.plan.config.train.steps + 1 and run.is_finished
    with in_miniature():
        assert len(train(*job, f"train.steps={len(steps) - 1}", "run.dir=limited")) == len(steps) - 1


def test_a_mixture_is_not_finished_while_one_source_has_tokens_left():
    paths = f"data.path=[{write('a.jsonl', TEXTS)},{write('b.jsonl', TEXTS[:4])}]", "data.weights=[1,1]"
    train(*paths, "train.steps=100", stop_at=7)
    with opened("train.steps=100", "data.epochs=1") as run:
        steps_of(run, 8)
        assert sum(run.trained_tokens) > run.trainer.plan.corpus.tokens and not run.is_finished


def test_train_gets_the_batches_that_inspect_data_prints_and_a_step_may_score_nothing(read_metrics):
    prompts = [{"text": [1] * 2001, "labels": [-100] * 2000 + [1]}, {"text": [2, 3], "labels": [2, 3]}]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
    job = "data.path=a.jsonl", "data.epochs=1", "train.steps=null", "train.batch_size=2"
    shown = invoke("inspect-data", *arguments("llama"), *job, "--batches", 99).stdout
    scored = np.reshape([sum(json.loads(line)["scored"]) for line in shown.splitlines()], (-1, 2)).sum(1)
    assert [metrics["scored_tokens"] for metrics in train(*job)] == scored.tolist()
    assert [line["loss"] is None for line in read_metrics("run")] == (scored == 0).tolist()
    assert scored.sum() == 2 and not any(line["skipped"] for line in read_metrics("run"))


def test_validation_stands_for_all_of_its_sources_as_eval_measures_them():
    random = np.random.default_rng(0)
    write("like.jsonl", TEXTS * 30)
    write("unlike.jsonl", [random.bytes(size).hex() for size in random.integers(1, 200, 60)])
    job = f"data.path={write('a.jsonl', TEXTS)}", "data.eval_path=[like.jsonl,unlike.jsonl]", "train.dtype=float32"
    last = train(*job, "train.steps=30")[-1]
    whole = json.loads(invoke_here("eval", "run", "--json").stdout)
    assert last["eval_tokens"] <= 256 * 24 < whole["tokens"] / 5
    assert last["eval_loss"] == pytest.approx(whole["loss"], rel=0.02)
    assert last["eval_bits_per_byte"] == pytest.approx(whole["bits_per_byte"], rel=0.02)
    like, unlike = whole["sources"]
    assert unlike["loss"] > 2 * like["loss"]
    assert [last[f"eval_loss/{each['name']}"] for each in (like, unlike)] == pytest.approx(
        [like["loss"], unlike["loss"]], rel=0.05
    )


def test_a_different_run_is_refused_and_the_folder_is_left_alone():
    path = write("a.jsonl", TEXTS)
    train(f"data.path={path}", stop_at=1)
    before = Path("run/run.json").read_text()
    for change in ("model.layers=3", "run.seed=1", "train.batch_size=4"):
        with pytest.raises(UserError, match=f"{change.split('=')[0]}: was .*, now "):
            train(change)
    with pytest.raises(UserError, match=r"data\.path: was a\.jsonl .*, now synthetic"):
        train("data.path=synthetic")
    write(path, [*TEXTS[:-1], TEXTS[-1].upper()])
    with pytest.raises(UserError, match=r"data\.path: was a\.jsonl"):
        train()
    assert Path("run/run.json").read_text() == before

    shutil.move(write(path, TEXTS), Path("run"))
    with opened("data.path=run/a.jsonl", "optimizer.learning_rate=0.5") as run:
        assert run.step == 1
        assert "optimizer.learning_rate: was 0.0076, now 0.5" in run.changes


def test_a_run_that_died_before_its_first_checkpoint_starts_again_as_itself():
    first = train("model.layers=1", "train.steps=2")
    shutil.rmtree("run/checkpoints")
    assert plan_for("run.dir=run").config.model.layers == 1
    with pytest.raises(UserError, match="holds a different run"):
        train("model.layers=2")
    assert [m["loss"] for m in train("model.layers=1", "train.steps=2")] == [m["loss"] for m in first]


def test_a_run_that_never_took_a_step_may_change():
    with opened():
        pass
    with opened("model.width=64", "train.batch_size=4") as run:
        assert run.plan.config.optimizer.learning_rate == 0.0048


def change_bytes(checkpoint):
    largest = max(checkpoint.rglob("*"), key=lambda path: path.stat().st_size)
    content = np.fromfile(largest, np.uint8)
    content[:: len(content) // 7][1:-1] ^= 0x55
    content.tofile(largest)


def test_damaged_checkpoints_are_set_aside_for_the_newest_sound_one(read_metrics):
    unbroken = train("checkpoint.every=1", "checkpoint.keep=4")
    change_bytes(Path("run/checkpoints/4"))
    shutil.rmtree("run/checkpoints/3/state")
    position = Path("run/checkpoints/2/data/metadata")
    position.write_text(position.read_text().replace('"epoch": 0', '"epoch": 1', 1))
    with opened() as run:
        assert run.step == 1 and len(run.notes) == 3
        steps_of(run)
    assert [line["loss"] for line in read_metrics("run")] == [metrics["loss"] for metrics in unbroken]
    assert RunFolder("run").saved_steps() == [1, 2, 3, 4]
    assert len(list(Path("run/checkpoints").glob("*.damaged-*"))) == 3

    for step in "1234":
        change_bytes(Path("run/checkpoints", step))
    with pytest.raises(UserError, match="checkpoints/4 cannot be restored"):
        train()
    assert RunFolder("run").saved_steps() == [1, 2, 3, 4] and len(read_metrics("run")) == 4


@pytest.mark.parametrize("part", ["data/metadata", "state/manifest.ocdbt", "state/ocdbt.process_0/d/*"])
def test_a_store_that_fails_to_answer_costs_no_checkpoint(part):
    trainer, folder = trainer_for("llama"), RunFolder("saved")
    state = jax.tree.map(lambda x: jax.device_put(np.ones(x.shape, x.dtype), x.sharding), trainer.state_shapes)
    with Checkpoints(folder, CheckpointConfig(keep=2), Hosts()) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state, {"0": [step]})
    file = max((folder.checkpoints / "2").glob(part), key=lambda path: path.stat().st_size)
    content = file.read_bytes()
    file.unlink()
    file.symlink_to(file)  # an error that the superuser gets too
    with pytest.raises(UserError, match="Nothing was changed"):
        restore(folder, trainer.state_shapes, Hosts())
    assert folder.saved_steps() == [1, 2]

    file.unlink()
    file.write_bytes(content[: len(content) // 2])
    assert restore(folder, trainer.state_shapes, Hosts()).position == {"0": [1]}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_tensorboard_ends_the_run_and_does_not_hang_it():
    with pytest.raises(OSError, match="No space"), opened() as run, Path("/dev/full").open("wb") as full:
        (events,) = [
            file
            for file in psutil.Process().open_files()
            if Path(file.path).parent == Path("run/tensorboard").resolve()
        ]
        os.dup2(full.fileno(), events.fd)
        steps_of(run)


def test_checksums_are_as_documented_on_any_mesh():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:8], (2, 2, 2)), tuple("abc"))
    values = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
    specs = [jax.P(), jax.P(None, "b"), jax.P(("c", "a")), jax.P("b", ("a", "c"))]
    words = values.view(np.uint32)
    for placements in ([jax.NamedSharding(mesh, spec) for spec in specs], jax.devices()[:1]):
        totals = checksums({str(place): jax.device_put(values, place) for place in placements})
        assert set(totals.values()) == {int((words ^ (words >> 15)).sum(dtype=np.uint32))}


def test_two_jobs_cannot_write_one_folder():
    with RunFolder("run").locked(), pytest.raises(UserError, match="Another job"):
        train()


def test_a_folder_from_another_tool_or_a_later_release_is_refused():
    Path("run/checkpoints/1").mkdir(parents=True)
    with pytest.raises(UserError, match=r"no run\.json"):
        train()
    Path("run/run.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade"):
        train()


@pytest.mark.parametrize(
    ("optimizer", "adam", "others"),
    [
        ("adamw", "adam", []),
        ("muon", "muon.inner_states.adam.inner_state", ["muon.inner_states.matrices.inner_state.0.trace"]),
    ],
)
def test_the_stored_names_of_the_optimizers_state_do_not_follow_a_change_in_optax(optimizer, adam, others):
    state = trainer_for("llama", f"optimizer.name={optimizer}").stored_shapes
    weights = "|".join(state.params)
    kinds = {re.sub(rf"\.({weights})$", "", name) for name in by_name(state) if name.startswith("optimizer")}
    assert kinds == {f"optimizer.{kind}" for kind in [f"{adam}.count", f"{adam}.mu", f"{adam}.nu", *others]}


def test_a_read_error_saves_before_it_stops(monkeypatch):
    monkeypatch.setattr("llmtrain.data.index.SAMPLED_PARTS", 1)
    path = write("a.jsonl", TEXTS * 20)
    job = f"data.path={path}", "data.count_limit=0", "train.steps=1000"
    with pytest.raises(UserError, match="changed while"), in_miniature(), opened(*job) as run:
        train_steps(run, None, lambda _: write(path, TEXTS[:1]))
    assert saved_steps() == [run.step]


def test_mfu_is_logged_where_the_peak_is_known(monkeypatch):
    monkeypatch.setattr("llmtrain.trainer.plan.flops.peak_flops", lambda kind: 1e12)
    (metrics,) = train("train.steps=1", devices=2)
    assert metrics["mfu"] == pytest.approx(8 * 24 * 163_200 / metrics["step_seconds"] / 2e12)


def test_checkpoints_hold_all_state_and_refuse_a_missing_or_extra_weight():
    trainer = trainer_for("deepseek")
    rng = np.random.default_rng(0)
    state = jax.tree.map(
        lambda x: jax.device_put(rng.normal(size=x.shape).astype(x.dtype), x.sharding), trainer.state_shapes
    )
    folder = RunFolder("saved")
    with Checkpoints(folder, CheckpointConfig(keep=1), Hosts()) as checkpoints:
        checkpoints.save(1, state, {"0": [1, 2, 3, 4]})
    restored, position, _ = restore(folder, trainer.state_shapes, Hosts())
    jax.tree.map(np.testing.assert_array_equal, restored, state)
    assert position == {"0": [1, 2, 3, 4]}
    assert {"step", "router.moe_layers.mlp.router.bias", "optimizer.adam.mu.embedding"} < set(by_name(state))

    for other, message in {"model.tie_embeddings=true": "absent in this", "model.layers=4": r"\(2, .* there"}.items():
        with pytest.raises(UserError, match=message):
            restore(folder, trainer_for("deepseek", other).state_shapes, Hosts())
    with pytest.raises(UserError, match="absent there"):
        restore(folder, trainer.state_shapes._replace(router=trainer.state_shapes.params | state.router), Hosts())


def test_weights_are_read_onto_any_mesh_while_a_job_holds_the_folder():
    train(stop_at=1)
    stored = json.loads(Path("run/run.json").read_text())
    del stored["identity"]["model.tie_embeddings"]  # as if the key were newer than the run
    Path("run/run.json").write_text(json.dumps(stored))
    wanted = by_name(trainer_for("llama", devices=4).stored_shapes)
    wanted = {name: like for name, like in wanted.items() if name.startswith("params.")}
    with opened() as run:
        arrays = read_weights(RunFolder("run"), wanted, 1)
    assert arrays.keys() == wanted.keys()
    for name, array in arrays.items():
        assert array.sharding == wanted[name].sharding
        np.testing.assert_array_equal(array, by_name(run.state)[name])
    with pytest.raises(UserError, match="absent there"):
        read_weights(RunFolder("run"), {"params.other": wanted["params.embedding"]}, 1)


def test_a_full_disk_keeps_the_older_checkpoint_and_the_run_goes_on_later(monkeypatch):
    def full(_folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    train("checkpoint.keep=1", stop_at=1)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"could not be written.*No space left"):
        patch.setattr(RunFolder, "make_durable", full)
        train(stop_at=2)
    assert RunFolder("run").saved_steps() == [1]
    assert [metrics["step"] for metrics in train()] == [2, 3, 4] and saved_steps() == [4]


def test_a_profile_holds_its_window_and_wandb_gets_one_run_across_a_resume(monkeypatch):
    wandb = MagicMock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    steps = train("run.wandb_project=p", stop_at=1) + train("run.profile_at=3", "run.profile_steps=1")
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (first["id"], "p") == (second["id"], second["project"])
    assert [call.args[0] for call in wandb.init.return_value.log.call_args_list] == steps

    (trace,) = Path("run/tensorboard").rglob("*.xplane.pb")
    lines = [line for plane in jax.profiler.ProfileData.from_file(str(trace)).planes for line in plane.lines]
    assert [dict(event.stats)["step_num"] for line in lines for event in line.events if event.name == "step"] == [3]


def test_a_finished_run_keeps_its_record_and_a_resumed_one_lists_its_changes():
    train(*sizes("tensor=2"), devices=2)
    before = files_of("run")
    with opened("optimizer.weight_decay=0", "train.steps=3") as run:
        assert not steps_of(run)
    assert {path: content for path, content in files_of("run").items() if "logs" not in path.parts} == {
        path: content for path, content in before.items() if "logs" not in path.parts
    }
    train("train.steps=6")
    (change,) = read_record(RunFolder("run")).changes
    assert change == (4, ["train.steps: was 4, now 6", "parallelism.tensor: was 2, now 1", "devices: was 2, now 1"])


def test_the_routers_balancing_may_change_on_a_resume_and_its_choice_may_not():
    job = "model.moe.experts=4", "model.moe.width=16", "model.moe.bias_rate=0"
    train(*job, stop_at=1)
    with pytest.raises(UserError, match=r"model\.moe\.top_k: was 2, now 1"):
        train("model.moe.top_k=1")
    train("model.moe.bias_rate=0.5", stop_at=2)
    assert np.abs(saved_arrays("run", 2)["router.moe_layers.mlp.router.bias"]).max() == 0.5
