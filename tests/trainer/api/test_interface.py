"""train, evaluate, generate and export, as a notebook or a thread calls them."""

import asyncio
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import LLAMA

from llmtrain.trainer import Cluster, Diverged, StopTraining, UserError, evaluate, export, generate, train
from llmtrain.trainer.api.arguments import as_overrides

JOB = dict(word.split("=") for word in LLAMA.split()) | {"train.eval_sequences": 8, "run.compile_cache": None}
ALONE = {"devices": 1}


def test_a_runs_whole_life_from_a_thread_inside_an_event_loop(read_metrics, capfd):
    folder, steps, parts = Path("[my] run"), [], []
    settings = JOB | {"run": {"dir": folder, "compile_cache": None}, "train.steps": 4, "train.dtype": "float32"}

    async def life():
        stopped = train(settings, stop_at=2, on_step=steps.append, **ALONE)
        finished = train(settings, on_step=steps.append, **ALONE)
        text = generate(folder, "a", ["run.compile_cache=null"], max_tokens=5, on_text=parts.append, **ALONE)
        Path("held-out.jsonl").write_text('{"text": "the same words"}')
        exported = export(folder, Path("model"))
        held_out = {"data.eval_path": "held-out.jsonl", "train.seq_len": 24, "run.compile_cache": None}
        return stopped, finished, text, exported, [evaluate(each, held_out, **ALONE) for each in (folder, "model")]

    with ThreadPoolExecutor(1) as thread:
        stopped, finished, text, exported, (ours, theirs) = thread.submit(asyncio.run, life()).result()
    assert (stopped.step, stopped.finished, stopped.checkpoint) == (2, False, f"{folder.absolute()}@2")
    assert (finished.step, finished.finished, finished.metrics) == (4, True, steps[-1])
    assert steps == read_metrics(folder)
    assert "".join(parts) == text.text and len(text.tokens) == 5
    assert (exported.step, exported.has_tokenizer, ours.tokens) == (4, True, 15)
    assert ours.loss == pytest.approx(theirs.loss, abs=1e-6)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("error", [StopTraining, KeyError])
def test_a_callback_that_raises_ends_the_run_with_every_step_saved(error, read_metrics):
    calls = []

    def stop(metrics):
        calls.append(metrics)
        raise error

    settings = JOB | {"run.dir": "run", "train.steps": 100}
    if error is StopTraining:
        assert not train(settings, on_step=stop, **ALONE).finished
    else:
        with pytest.raises(error):
            train(settings, on_step=stop, **ALONE)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["2"] and len(read_metrics("run")) == 2
    assert len(calls) == 1


def test_a_signal_during_the_last_step_of_a_call_is_not_lost():
    result = train(JOB, stop_at=1, on_step=lambda _: signal.raise_signal(signal.SIGTERM), **ALONE)
    assert (result.step, result.stop_signal) == (1, signal.SIGTERM)


def test_a_diverged_run_raises_with_the_checkpoint_to_go_back_to(caplog):
    train(JOB | {"run.dir": "run", "train.steps": 6}, stop_at=2, **ALONE)
    with pytest.raises(Diverged) as raised:
        train({"run.dir": "run", "optimizer.learning_rate": 1e30, "run.compile_cache": None}, **ALONE)
    assert "Changed optimizer.learning_rate" in caplog.text
    again = {"run.dir": "again", "optimizer.learning_rate": 1e-3, "run.compile_cache": None}
    assert train(again, parent=raised.value.checkpoint, **ALONE).metrics["loss"] < 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train({"train.stepz": 1}), "Did you mean train.steps"),
        (lambda: train("train.steps=0"), "train.steps cannot be"),
        (lambda: train(stop_at=0), "stop_at must be"),
        (lambda: train(cluster=Cluster(hosts=2)), "Only the command starts local hosts"),
        (lambda: train(devices=64), "jax_num_cpu_devices"),
        (lambda: generate("model", "a", max_tokens=None), "max_tokens must be"),
        (lambda: generate("model", "a", top_p=0), "Top-p must be"),
        (lambda: export("run", "model", dtype="int8"), "Choose from: float32"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_python_values_become_the_command_lines_words():
    settings = {"data": {"path": [Path("/a b"), "c"], "use_masks": False}, "model.moe": None, "optimizer.eps": 1e-9}
    words = ['data.path=["/a b", "c"]', "data.use_masks=false", "model.moe=null", "optimizer.eps=1e-09"]
    assert as_overrides(settings) == words


def test_the_examples_in_the_docs_work():
    manual = (Path(__file__).parents[3] / "docs/python.md").read_text()
    program = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    small = JOB | {"train.steps": 2}
    names = {}
    program = program.replace('{"run.dir"', f'{{**{small!r}, "run.dir"').replace(', "train.steps": 100', "")
    exec(re.sub(r"\b(train|evaluate|generate)\((.*)\)$", r"\1(\2, devices=1)", program, flags=re.MULTILINE), names)
    assert Path("my-model/config.json").exists()
    assert "accuracy" in json.loads(Path("runs/smoothed/metrics.jsonl").read_text().splitlines()[-1])
