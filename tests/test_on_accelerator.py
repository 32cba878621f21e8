"""Whole models and commands on a real accelerator. `python benchmarks/compare.py --gpu` runs these."""

import json
import subprocess
import sys

import jax
import pytest
from against_naive import assert_matches_naive
from helpers import random_batch, trainer_for

pytestmark = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")

BATCH = random_batch([[300], [5, 200, 95], [1], [], [12, 130], [2] * 150, [299], [64, 64]], 300)


@pytest.mark.parametrize("family", ["llama", "deepseek"])
def test_float32_matches_the_naive_model(family):
    assert_matches_naive(trainer_for(family, "train.seq_len=300"), BATCH)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", ""),
        # Every token takes every expert, so that rounding cannot change a choice.
        ("deepseek", "model.moe.top_groups=4 model.moe.top_k=8 train.remat=full train.grad_accum=2"),
    ],
)
def test_the_fused_kernels_pass_their_check_and_match_the_naive_model(family, overrides):
    trainer = trainer_for(family, "train.seq_len=300", "train.dtype=bfloat16", "model.init_std=0.1", *overrides.split())
    assert trainer.compute.kernels.notes == ()
    assert_matches_naive(trainer, BATCH, 2e-3, 0.1)


@pytest.mark.parametrize("model", ["llama-tiny", "deepseek3-tiny optimizer.name=muon"])
def test_a_run_learns_resumes_and_is_used(tmp_path, model):
    def llmtrain(*arguments):
        command = [sys.executable, "-c", "from llmtrain.cli.launch import main; main()", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        assert "--json" in arguments or result.stderr == ""
        return result.stdout

    llmtrain("train", "--preset", *model.split(), "run.dir=run", "--stop-at", "150")
    assert "resuming after step 150" in llmtrain("train", "run.dir=run")
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 301))
    assert lines[-1]["eval_loss"] < 2  # the text's unigram entropy is 3.3
    assert json.loads(llmtrain("eval", "run", "--json"))["loss"] == pytest.approx(lines[-1]["eval_loss"], rel=0.05)
    text = json.loads(llmtrain("generate", "run", "--prompt", "The value of th", "--json"))["text"]
    assert "e " in text[:20]
