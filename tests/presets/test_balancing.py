"""Tiny models balance their experts by default. Published models, imported ones and stored runs keep their values."""

import json
import tarfile
from pathlib import Path

import pytest
from helpers import SUPPORT

from llmtrain.models.huggingface.config import to_fields
from llmtrain.trainer.plan.settings import resolve_config

RELEASED = (0.02, 1e-3, 1e-4)  # what runs of format 1 had unless told otherwise; the last two are DeepSeek-V3's
WHOLE_MODEL = "model: {name: mine, moe: {experts: 8}}"


def balancing(*overrides, presets=()):
    model = resolve_config(presets, overrides).model
    return model.init_std, model.moe.bias_rate, model.moe.balance_weight


def store_format_1_run(presets, overrides, values=RELEASED):
    """A real run of format 1, whose record is given a model with experts."""
    with tarfile.open(SUPPORT / "version_1.tar.gz") as archive:
        archive.extractall(members=[each for each in archive if each.name.startswith("./random/")], filter="data")
    model = resolve_config(presets, overrides).model.model_dump(mode="json")
    model["init_std"], model["moe"]["bias_rate"], model["moe"]["balance_weight"] = values
    record = json.loads(Path("random/run/run.json").read_text())
    record["config"]["model"] = model
    Path("random/run/run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("start", [["run.dir=random/run"], ["run.parent=random/run", "run.dir=new"]])
@pytest.mark.parametrize(
    ("presets", "overrides"),
    [
        (["deepseek3-tiny"], []),
        (["deepseek3-tiny"], ["model.moe.experts=16", "model.name=mine"]),
        (["mixtral-tiny"], []),
        (["ds3-large-pp"], []),
        ([], ["model.moe.experts=8"]),
        (["llama-tiny"], ["model.moe.experts=8"]),
        (["whole.yml"], []),
    ],
)
def test_a_stored_run_keeps_its_values_until_the_user_changes_them(presets, overrides, start):
    Path("whole.yml").write_text(WHOLE_MODEL)
    Path("rate.yml").write_text("model: {moe: {bias_rate: 0.5}}")
    assert balancing(*overrides, presets=presets) != RELEASED
    store_format_1_run(presets, overrides)

    assert balancing(*overrides, *start, presets=presets) == balancing(*start) == RELEASED
    assert balancing(*overrides, *start, "model.moe.balance_weight=0", presets=presets) == (0.02, 1e-3, 0)
    assert balancing(*overrides, *start, presets=[*presets, "rate.yml"]) == (0.02, 0.5, 1e-4)


def test_a_users_whole_model_changes_the_values_that_it_names():
    Path("whole.yml").write_text(WHOLE_MODEL)
    store_format_1_run(["whole.yml"], [], (0.03, 0.2, 0.3))
    Path("whole.yml").write_text("model: {name: mine, moe: {experts: 8, bias_rate: 0.001}}")
    assert balancing("run.dir=random/run", presets=["whole.yml"]) == (0.03, 0.001, 0.3)


def test_another_model_brings_its_own_values():
    store_format_1_run(["mixtral-tiny"], [])
    assert balancing("run.dir=random/run", presets=["mixtral-8x7b"]) == balancing(presets=["mixtral-8x7b"])


def test_experts_in_a_tiny_model_are_balanced_as_in_the_tiny_presets():
    assert balancing("model.moe.experts=8") == balancing(presets=["deepseek3-tiny"])
    assert balancing("model.moe.scoring=softmax") == balancing(presets=["mixtral-tiny"])
    assert balancing("model.moe.bias_rate=0.001", "model.moe.balance_weight=1e-4", "model.init_std=0.02") == RELEASED
    assert resolve_config([], []).model.init_std == 0.02


def test_large_and_imported_models_keep_the_published_values():
    assert balancing(presets=["deepseek3-671b"]) == (0.006, 1e-3, 1e-4)
    assert balancing(presets=["mixtral-8x7b"]) == (0.02, 1e-3, 1e-3)
    assert balancing("model.moe.experts=8", "model.width=2048") == RELEASED

    model = resolve_config(["deepseek3-tiny"], ["model.vocab_size=320", "model.max_length=512"]).model
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(to_fields(model)))
    assert balancing("model.init_from=model") == (model.init_std, 1e-3, 1e-4)
