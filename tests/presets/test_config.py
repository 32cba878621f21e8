from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmtrain.presets.errors import UserError
from llmtrain.presets.keys import schema_keys
from llmtrain.presets.layout import resolve_layout
from llmtrain.presets.preset_file import shipped_presets
from llmtrain.presets.resolve import merge_settings
from llmtrain.presets.validate import validate

ROOT = Path(__file__).parents[2]


def resolve(*overrides, presets=()):
    return validate(merge_settings(presets, overrides))


def test_presets_stack_left_to_right_and_overrides_win():
    Path("a.yml").write_text("train: {steps: 7, seq_len: 9}\nmodel: {moe: {top_k: 1}}\noptimizer: {eps: 1e-6}")
    Path("b.yml").write_bytes(b"\xef\xbb\xbftrain:\r\n\r\n  steps: 8\r\n  eval_every: ${train.steps}\r\n")
    config = resolve("train.seq_len=11", presets=["deepseek3-tiny", "a.yml", "b.yml"])
    assert (config.train.steps, config.train.eval_every, config.train.seq_len) == (8, 8, 11)
    assert (config.model.moe.top_k, config.model.moe.groups, config.optimizer.eps) == (1, 4, 1e-6)


def test_a_mesh_presets_default_model_gives_way_in_any_order():
    assert resolve(presets=["ds3-large-pp"]).model.name == "deepseek3-tiny"
    for presets in (["ds3-large-pp", "llama-tiny"], ["llama-tiny", "ds3-large-pp"]):
        assert resolve(presets=presets).model == resolve().model


def test_a_model_preset_replaces_the_whole_model():
    assert resolve(presets=["deepseek3-tiny", "llama-tiny"]).model == resolve().model
    assert resolve(presets=["deepseek3-tiny"]).model.kv_heads is None


@pytest.mark.parametrize("text", ["1.10", "007", "no", "a: b #c", "x=y"])
def test_text_overrides_stay_text(text):
    assert resolve(f"run.dir={text}").run.dir == text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", r"Unknown key train\.step\. Did you mean train\.steps\?"),
        ("trian.steps=3", r"Unknown key trian\.steps\. Did you mean train\.steps\?"),
        ("learning_rate=3", r"Did you mean optimizer\.learning_rate\?"),
        ("optimizer.lr=3", r"optimizer\.learning_rate"),
        ("model.moe.expert=3", r"Did you mean model\.moe\.experts\?"),
        ("train.steps=many", r"train\.steps cannot be 'many': it should be a valid integer"),
        ("train.steps=1.5", "valid integer"),
        ("train.steps=0", "greater than 0"),
        ("optimizer.learning_rate=nan", "finite"),
        ("train.dtype=bf16", "bfloat16"),
        ("optimizer.schedule=Cosine", r"Did you mean cosine\?"),
        ("train=3", r"train is a section.*train\.steps"),
        ("model.heads=3", r"In model, heads \(3\) must divide width"),
        ("model.moe.top_k=9", r"top_k \(9\) must be at most"),
        ("llama-tiny", "needs --preset"),
        ("train.steps=${nope}", "Cannot resolve train.steps"),
        ("logical_axis_rules=[embed]", r"Write it as a list of \[logical_name"),
        ("logical_axis_rules.embed=fsdp", "is a list"),
        ("custom_mesh_and_rule=pure_fsdp", r"Did you mean pure-fsdp\?"),
    ],
)
def test_bad_overrides_name_the_cause_and_the_fix(override, message):
    with pytest.raises(UserError, match=message):
        resolve(override)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n  steps: 3\n steps: [", "line 3 is not valid YAML"),
        (b"train: {steps: 1}\ntrain: {steps: 2}", "duplicate key"),
        (b"- a", "keys and values"),
        (b"train: {steps: yes}", "should be a number"),
        ("train: {}".encode("utf-16"), "not UTF-8"),
        pytest.param(b"a: " + b"[" * 5000 + b"]" * 5000, "nest", id="nested"),
        pytest.param(b"#" * 300_000, "larger than 256 KiB", id="large"),
    ],
)
def test_bad_preset_files(content, message):
    Path("a.yml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        resolve(presets=["a.yml"])


@given(
    st.sampled_from(list(schema_keys())),
    st.sampled_from(["", ".x"]),
    st.sampled_from(["", "null", "-1", "3", "0.5", "[]", "[a, [b]]", "{}", "{a: 1}", "???", "${", "[", "true"]),
)
def test_any_override_is_taken_or_refused_cleanly(key, suffix, value):
    try:
        assert resolve_layout(resolve(f"{key}{suffix}={value}"), 1).devices == 1
    except UserError as error:
        assert 0 < len(str(error)) < 400


@pytest.mark.parametrize(
    "preset", [*shipped_presets(), *ROOT.glob("benchmarks/workloads/*.yml")], ids=lambda p: Path(p).stem
)
def test_every_preset_resolves(preset):
    assert resolve_layout(resolve(presets=[str(preset)]), 8).devices == 8


def test_every_key_is_documented():
    manual = (ROOT / "docs/configuration.md").read_text()
    keys = list(schema_keys())
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert [key for key in leaves if f"`{key}" not in manual] == []
