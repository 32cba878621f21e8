import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import plan_for, sizes, trainer_for
from hypothesis import given
from hypothesis import strategies as st
from pretrained import random_model, write_model
from safetensors.numpy import load_file, save_file

from llmtrain.models.decoder import Decoder
from llmtrain.models.huggingface import writer
from llmtrain.models.huggingface.config import differences, from_fields, to_fields
from llmtrain.models.huggingface.reader import Reader
from llmtrain.models.weights import trained, weights_of
from llmtrain.presets.errors import UserError
from llmtrain.presets.preset_file import load_preset, shipped_presets
from llmtrain.presets.schema import ModelConfig
from llmtrain.trainer.plan.flops import active_parameters, all_parameters
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.step import Trainer


def preset(name, **changes):
    return ModelConfig(**{"vocab_size": 320, "max_length": 512} | load_preset(name)["model"] | changes)


def parameters(name):
    return trained(weights_of(Decoder(preset(name))))


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = load_file(f"{folder}/model.safetensors") | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, f"{folder}/model.safetensors")


def read(folder, *overrides, devices=1):
    trainer = Trainer(plan_for(f"model.init_from={folder}", *overrides, devices=devices))
    wanted = trainer.stored_shapes.params | trainer.stored_shapes.router
    return Reader(folder, trainer.config.model, trainer.weights).read(wanted)


@pytest.mark.parametrize(
    ("name", "billions"),
    {
        "llama2-7b": 6.74,
        "llama2-70b": 69.0,
        "llama3-8b": 8.03,
        "llama3.1-8b": 8.03,
        "llama3.1-70b": 70.6,
        "smollm2-135m": 0.135,
        "qwen3-8b": 8.19,
        "qwen3-235b-a22b": 235,
        "mixtral-8x7b": 46.7,
    }.items(),
)
def test_presets_have_their_published_sizes(name, billions):
    count = all_parameters(parameters(name))
    assert float(f"{count / 1e9:.3g}") == billions


def test_presets_have_the_exact_counts_of_the_released_weights():
    counts = {"deepseek3-671b": 671_026_404_352, "llama3-70b": 70_553_706_496, "qwen3-30b-a3b": 30_532_122_624}
    assert {name: all_parameters(parameters(name)) for name in counts} == counts
    for name, billions in {"deepseek3-671b": 37.55, "llama3-8b": 8.03, "llama3-70b": 70.55}.items():
        assert round(active_parameters(parameters(name)) / 1e9, 2) == billions


@pytest.mark.parametrize("name", shipped_presets("models"))
def test_every_preset_can_be_exported(name):
    model = preset(name)
    back = from_fields(json.loads(json.dumps(to_fields(model))))
    assert not differences(model, back) and not differences(back, model)
    if model.moe and model.moe.scoring == "softmax":  # transformers has no balance loss for DeepSeek
        assert back.moe.balance_weight == pytest.approx(model.moe.balance_weight)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("deepseek3-tiny", {"mla": None}, "moe.shared_experts=1"),
        ("deepseek3-tiny", {"norm_eps": 1e-5}, "norm_eps=1e-05"),
        ("llama-tiny", {"rope": {"yarn": {"mscale": 0.5}}}, "rope.yarn.mscale=0.5"),
    ],
)
def test_a_model_that_transformers_lacks_is_not_exported(name, changes, named):
    with pytest.raises(UserError, match=f"cannot have .*model.{named}"):
        to_fields(preset(name, **changes))


def test_a_llama_that_transformers_would_not_load_is_not_exported():
    with pytest.raises(UserError, match="6 heads do not divide"):
        to_fields(preset("llama-tiny", heads=6, head_dim=32))


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic", "scale_fmt": "float"}
FP8 |= {"dequantize": False, "modules_to_not_convert": None, "modules_to_convert": None, "expert_dtype": "fp8"}


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        ("deepseek3-671b", {"quantization_config": FP8, "aux_loss_alpha": 0.001, "ep_size": 1, "head_dim": 64}),
        ("qwen3-30b-a3b", {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}),
    ],
)
def test_fields_that_change_nothing_are_accepted(name, unused):
    assert not differences(preset(name), from_fields(to_fields(preset(name)) | unused))


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama-tiny", {"model_type": "gpt2"}, "model_type=gpt2"),
        ("llama-tiny", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("llama-tiny", {"attention_bias": True}, "attention_bias=true"),
        ("llama-tiny", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama-tiny", {"logit_cap": 30}, "logit_cap=30"),
        ("llama-tiny", {"hidden_size": None}, "hidden_size"),
        ("llama-tiny", {"rope_scaling": {"type": "linear", "factor": 2}}, 'rope_type="linear"'),
        ("llama-tiny", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama-tiny", {"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 2}}, "attention_factor"),
        ("llama-tiny", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("qwen3-tiny", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3-tiny", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("qwen3-moe-tiny", {"mlp_only_layers": [2]}, "mlp_only_layers"),
        ("mixtral-tiny", {"sliding_window": 4096}, "sliding_window=4096"),
        ("deepseek3-tiny", {"q_lora_rank": None}, "q_lora_rank"),
        ("deepseek3-tiny", {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, changes, named):
    with pytest.raises(UserError, match=named):
        from_fields(to_fields(preset(name)) | changes)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2**40) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "factor"]), inner),
    max_leaves=3,
)


@given(st.sampled_from(["qwen3-moe-tiny", "deepseek3-tiny"]), st.data())
def test_any_value_in_config_json_gives_a_model_or_a_message(tmp_path_factory, name, data):
    fields, folder = to_fields(preset(name)), tmp_path_factory.mktemp("model")
    fields[data.draw(st.sampled_from([*fields, "quantization_config", "rope_parameters"]))] = data.draw(JSON)
    (folder / "config.json").write_text(json.dumps(fields))
    try:
        assert resolve_config([], [f"model.init_from={folder}"]).model.layers > 0
    except UserError as error:
        assert "config.json" in str(error)


def test_the_checkpoint_gives_the_shape_and_only_rope_may_change():
    random_model("model", "llama", "model.rope.llama3.factor=2")
    plan = plan_for("model.init_from=model", "model.rope.theta=5e4")
    model = plan.config.model
    assert (model.width, model.rope.theta, model.rope.llama3.factor) == (32, 5e4, 2)
    assert plan.config.data.tokenizer == model.init_from == str(Path("model").absolute())
    assert plan.config.optimizer.learning_rate == 7.6e-4
    for overrides, presets in ((["model.norm_eps=0.1"], []), ([], ["llama3-8b"])):
        with pytest.raises(UserError, match="cannot have model"):
            plan_for("model.init_from=model", *overrides, presets=presets)


@pytest.mark.parametrize("mesh", ["data=2 fsdp=8 model.layers=3", "stage=2 fsdp=2 expert=2 tensor=2 model.layers=4"])
def test_sharded_files_are_read_into_any_mesh(mesh, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 30_000)
    weights = random_model("model", "deepseek", mesh.split()[-1])
    assert len(list(Path("model").glob("model-0*.safetensors"))) > 3
    trainer = Trainer(plan_for("model.init_from=model", *sizes(mesh), devices=16))
    state = jax.block_until_ready(trainer.new_state())
    assert all(value.sharding == trainer.state_shapes.params[name].sharding for name, value in state.params.items())
    state = trainer.to_stored(state)
    jax.tree.map(np.testing.assert_array_equal, state.params | state.router, weights)


def test_bfloat16_is_rounded_once_and_spares_the_routing_bias():
    weights = random_model("wide", "deepseek")
    write_model("narrow", trainer_for("deepseek").config.model, weights, "bfloat16")
    for name, value in read("narrow").items():
        expected = np.asarray(weights[name])
        np.testing.assert_array_equal(value, expected if "bias" in name else np.float32(expected.astype(jnp.bfloat16)))
    with pytest.raises(UserError, match="too large for float16"):
        write_model("half", trainer_for("deepseek").config.model, {"output": np.full((2, 2), 1e6, "f")}, "float16")


def test_block_scaled_fp8_is_dequantised_and_the_prediction_layer_left_out():
    random_model("fp8", "deepseek")
    random_model("plain", "deepseek")
    rng, quantised, plain = np.random.default_rng(0), {"model.layers.3.eh_proj.weight": np.ones((2, 2), "f")}, {}
    for name, value in load_file("fp8/model.safetensors").items():
        if "proj" in name:  # blocks of 5 x 12 fit neither the matrices nor their shards
            scales = rng.uniform(0.5, 2, (-(-len(value) // 5), -(-value.shape[1] // 12))).astype("f")
            quantised |= {name: value.astype(jnp.float8_e4m3fn), f"{name}_scale_inv": scales}
            spread = np.kron(scales, np.ones((5, 12), "f"))[: len(value), : value.shape[1]]
            plain[name] = quantised[name].astype("f") * spread
    edit_tensors("fp8", quantised)
    edit_tensors("plain", plain)
    edit_config("fp8", num_nextn_predict_layers=1)
    with pytest.raises(UserError, match="is FP8, but quantization_config"):
        read("fp8")
    edit_config("fp8", quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [5, 12]})
    jax.tree.map(np.testing.assert_array_equal, read("fp8", "parallelism.tensor=2", devices=4), read("plain"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(2, "f")}, "q_proj.bias, for which"),
        ({"lm_head.weight": np.ones((320, 32), "f")}, "lm_head.weight, for which"),
        ({"model.norm.weight": np.ones(33, "f")}, r"shape \(33,\)"),
        ({"model.norm.weight": np.ones(32, "int8")}, "is I8"),
    ],
)
def test_a_missing_extra_or_misshapen_tensor_is_refused(changes, message):
    weights = random_model("model", "llama", "model.tie_embeddings=true")
    harmless = {"lm_head.weight": np.asarray(weights["embedding"]), "model.rotary_emb.inv_freq": np.ones(4, "f")}
    edit_tensors("model", harmless)
    assert read("model").keys() == weights.keys()
    edit_tensors("model", changes)
    with pytest.raises(UserError, match=message):
        read("model")


def test_cut_off_files_and_pickles_are_refused():
    random_model("model", "llama")
    path = Path("model/model.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match="not a whole safetensors file"):
        read("model")
    path.rename("model/pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled weights are never read"):
        read("model")
