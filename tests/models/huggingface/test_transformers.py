"""Our models against real transformers, which runs in the environment that `make oracle` makes."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from formats import write
from helpers import arguments, assert_close, hidden_states, normal, plan_for
from pretrained import add_tokenizer, invoke, write_model

from llmtrain.data.packing import pack
from llmtrain.models.generation import Generator
from llmtrain.models.huggingface.config import from_fields
from llmtrain.models.huggingface.reader import Reader
from llmtrain.models.layers.rope import embed_positions, softmax_scale
from llmtrain.trainer.step import Trainer

SHAPE = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GROUPED = SHAPE | {"num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
DEEPSEEK = SHAPE | {"model_type": "deepseek_v3", "num_hidden_layers": 3, "num_key_value_heads": 4}
DEEPSEEK |= {"q_lora_rank": 16, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10}
DEEPSEEK |= {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
DEEPSEEK |= {"n_group": 4, "topk_group": 2, "n_shared_experts": 2, "max_position_embeddings": 163840}
QWEN_MOE = GROUPED | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
}
FAMILIES = {
    "llama2": SHAPE | {"model_type": "llama", "rms_norm_eps": 1e-5},
    "llama3": GROUPED | {"model_type": "llama", "head_dim": 16, "rope_parameters": LLAMA3},
    "smollm2": GROUPED | {"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 1e5},
    "qwen3": GROUPED
    | {"model_type": "qwen3", "head_dim": 16, "rope_parameters": YARN, "max_position_embeddings": 163840},
    "qwen3-moe": QWEN_MOE | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "mixtral": GROUPED | {"model_type": "mixtral", "num_local_experts": 4},
    "deepseek3": DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
}
IDS = np.random.default_rng(0).integers(0, 264, (2, 41))


def imported(oracle, fields, *overrides):
    oracle("make", Path("theirs"), fields)
    settings = "train.dtype=float32 train.seq_len=40 train.batch_size=2"
    trainer = Trainer(plan_for(f"model.init_from={add_tokenizer('theirs')}", *settings.split(), *overrides))
    return trainer, trainer.new_state()


def our_logits(trainer, weights):
    @jax.jit
    def logits(weights, batch):
        hidden = hidden_states(trainer, weights, batch)
        return hidden @ (weights["output"] if "output" in weights else weights["embedding"].T)

    return logits(weights, pack(IDS[:, None], 40))


def assert_same_logits(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_loss_gradients_cache_and_export_match(oracle, family):
    has_experts = family in ("qwen3-moe", "mixtral", "deepseek3")
    trainer, state = imported(oracle, FAMILIES[family], *["model.moe.balance_weight=0"] * has_experts)
    model, weights = trainer.config.model, state.params | state.router
    logits = np.array(oracle("logits", Path("theirs"), IDS[:, :-1]))
    assert_same_logits(our_logits(trainer, weights), logits)

    grads, (loss, *_) = jax.jit(trainer.gradients)(state.params, state.router, pack(IDS[:, None], 40))
    assert loss / 80 == pytest.approx(oracle("gradients", Path("theirs"), IDS, Path("grads")), abs=1e-5)
    assert_close(grads, Reader("grads", model, trainer.weights).read(trainer.stored_shapes.params), 1e-4)

    generator = Generator(trainer.decoder, trainer.compute, lambda name, _: weights[name])
    caches, _ = generator.start(IDS[0, :1].tolist(), 39)
    assert_same_logits([generator.feed(caches, IDS[:1, at : at + 1], at) for at in range(1, 40)], logits[0, 1:])

    write_model("ours", model, weights)
    assert oracle("logits", Path("ours"), IDS[:, :-1]) == logits.tolist()


def test_deepseek_with_half_split_rope_and_no_experts_is_exported_interleaved(oracle):
    trainer, state = imported(oracle, DEEPSEEK | {"rope_interleave": False, "first_k_dense_replace": 3})
    write_model("ours", trainer.config.model, state.params)
    logits = our_logits(trainer, state.params)
    for folder in ("theirs", "ours"):
        assert_same_logits(logits, oracle("logits", Path(folder), IDS[:, :-1]))


def test_50_steps_follow_pytorchs_adamw(oracle):
    settings = "train.steps=50 optimizer.warmup_steps=5 optimizer.learning_rate=0.003"
    trainer, state = imported(oracle, FAMILIES["llama3"], *settings.split())
    batches = (np.random.default_rng(0).integers(0, 16, (50, 2, 1)) + np.arange(41)) % 16
    step, losses = trainer.compile_step(), []
    for ids in batches:
        state, metrics = step(state, trainer.place(pack(ids[:, None], 40)))
        losses.append(float(metrics.scalars["loss"]))
    cosine = 0.1 + 0.45 * (1 + np.cos(np.pi * np.arange(1, 46) / 45))
    rates = 0.003 * np.concatenate([np.arange(1, 6) / 5, cosine])
    np.testing.assert_allclose(losses, oracle("train", Path("theirs"), batches, rates), atol=1e-4, rtol=0)
    assert losses[-1] < losses[0] / 2


def test_yarn_with_its_softmax_scale_at_positions_257_and_15962_in_bfloat16(oracle):
    fields = DEEPSEEK | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rope_theta": 1e4}
    fields |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "routed_scaling_factor": 2.5}
    rope, positions = from_fields(fields).rope, np.array([[0, 256, 257, 15_961, 15_962]])
    q, k = (x.astype("bfloat16") for x in normal(*[(1, 5, 1, 64)] * 2))
    expected = oracle("rotary_scores", fields, *(np.float32(x).swapaxes(1, 2) for x in (q, k)), positions)
    # Float32 holds an angle of 15,962 to 0.001; bfloat16 rounds the query and the key by 2**-8 each.
    for dtype, tolerance in (("float32", 1e-3), ("bfloat16", 2**-7)):
        turned = [np.float32(embed_positions(positions, 64, rope).rotate(x.astype(dtype)))[0, :, 0] for x in (q, k)]
        assert_close(turned[0] @ turned[1].T * softmax_scale(192, rope), np.array(expected), tolerance)


def test_a_pipelined_run_evaluates_generates_and_exports_what_transformers_computes(oracle, llmtrain):
    texts = ["one", "", "naïve café ☕", "a document that is longer than one sequence, and so is cut in pieces"]
    job = arguments(
        "deepseek", "train.dtype=float32", "model.init_std=0.2", "model.moe.dense_layers=0", "train.steps=2"
    )
    mesh = "--devices", 2, "parallelism.stage=2"
    llmtrain("train", *job, *mesh, "run.dir=run")
    llmtrain("export", "run", "--to", "model")
    write("held-out.jsonl", texts)
    loss, tokens = oracle("text_loss", Path("model"), texts, 24)
    report = json.loads(invoke("eval", "run", *mesh, "data.path=held-out.jsonl", "--json").stdout)
    assert (report["loss"], report["tokens"]) == (pytest.approx(loss, abs=1e-5), tokens)
    assert report["perplexity"] == pytest.approx(np.exp(loss), rel=1e-4)

    report = json.loads(invoke("generate", "run", "--prompt", "café", "--max-tokens", 4, "--json").stdout)
    config = json.loads(Path("model/generation_config.json").read_text())
    Path("model/generation_config.json").write_text(json.dumps(config | {"suppress_tokens": list(range(258, 320))}))
    assert report["prompt_tokens"] + report["tokens"] == oracle("generate", Path("model"), "café", 4)
