import json

import pytest
from commands import invoke
from formats import write
from helpers import plan_for

from llmtrain.presets.errors import UserError

JOB = "train.batch_size=4", "train.seq_len=10"


@pytest.fixture
def data():
    """1,000 tokens, which are 25 batches."""
    return f"data.path={write('a.jsonl', ['123456789'] * 100)}"


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ("", 300),
        ("data.epochs=30", 750),
        ("train.tokens=4001", 101),
        ("train.tokens=1.5e10", 375_000_000),
        ("train.steps=1e5", 100_000),
        ("train.steps=1e5 data.epochs=2", 50),
        ("train.steps=20 data.epochs=2", 20),
        ("train.tokens=800 data.epochs=2", 20),
        ("train.tokens=8000 data.epochs=2", 50),
        ("train.tokens=8000 train.steps=30", 30),
        ("data.path=synthetic data.epochs=2", 300),
    ],
)
def test_the_steps_and_the_schedule_fit_the_run_that_will_happen(data, settings, steps):
    config = plan_for(data, *JOB, *settings.split()).config
    assert (config.train.steps, config.optimizer.warmup_steps) == (steps, min(steps // 10, 2000))


def test_a_length_that_cannot_be_is_refused(data):
    for setting, message in {"train.tokens=1e15": "the limit is", "train.steps=2.55e1": "valid integer"}.items():
        with pytest.raises(UserError, match=message):
            plan_for(data, *JOB, setting)


@pytest.mark.parametrize(
    ("setting", "steps"), [("data.epochs=1", 25), ("train.steps=3", 3), ("data.path=synthetic", 40)]
)
def test_inspect_data_prints_batches_until_the_run_would_end(data, setting, steps):
    shown = invoke("inspect-data", data, *JOB, setting, "--batches", 40).stdout
    rows = [json.loads(line) for line in shown.splitlines()]
    assert [(row["step"], row["row"]) for row in rows] == [(s, r) for s in range(1, steps + 1) for r in range(4)]
    assert list(rows[0]) == ["step", "row", "inputs", "targets", "positions", "scored"]
