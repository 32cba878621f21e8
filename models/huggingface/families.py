"""What each field of a Hugging Face config.json means here, for each architecture."""

from dataclasses import dataclass, field
from typing import Any

from llmtrain.presets.schema import ModelConfig


@dataclass(frozen=True)
class Family:
    name: str = ""
    architecture: str = ""
    keys: dict[str, str] = field(default_factory=dict)  # a field, and the key under `model` that holds it
    implied: dict[str, Any] = field(default_factory=dict)  # keys that the architecture settles
    fixed: dict[str, Any] = field(default_factory=dict)  # fields of which one value is implemented
    defaults: dict[str, Any] = field(default_factory=dict)  # what transformers takes for a missing field
    aliases: dict[str, str] = field(default_factory=dict)  # another name for a field, and the name used here
    labels: frozenset[str] = frozenset()  # fields that do not change what transformers computes


LABELS = {
    *("auto_map", "dtype", "torch_dtype", "use_cache", "pretraining_tp", "output_router_logits", "is_llama_config"),
    *("transformers.js_config", "unsloth_fixed", "name_or_path", "gradient_checkpointing", "tokenizer_class"),
    *("return_dict", "output_attentions", "output_hidden_states", "max_sequence_length"),
}
ROPE_FIELDS = {
    "yarn": {
        "original_max_position_embeddings": "original_length",
        **{name: name for name in ("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")},
    },
    "llama3": {
        "original_max_position_embeddings": "original_length",
        "factor": "factor",
        "low_freq_factor": "low_turns",
        "high_freq_factor": "high_turns",
    },
}

COMMON = Family(
    keys={
        "vocab_size": "vocab_size",
        "num_hidden_layers": "layers",
        "hidden_size": "width",
        "num_attention_heads": "heads",
        "num_key_value_heads": "kv_heads",
        "max_position_embeddings": "max_length",
        "initializer_range": "init_std",
        "tie_word_embeddings": "tie_embeddings",
    },
    fixed={"hidden_act": "silu", "attention_bias": False, "attention_dropout": 0.0},
    defaults={"rope_theta": 1e4, "rms_norm_eps": 1e-6, "initializer_range": 0.02, "tie_word_embeddings": False},
)
_DENSE = {"head_dim": "head_dim", "rms_norm_eps": "norm_eps", "intermediate_size": "mlp_width"}
_SOFTMAX = {"moe.scoring": "softmax", "moe.shared_experts": 0}
_QWEN_WINDOW = frozenset({"sliding_window", "max_window_layers"})  # unused without use_sliding_window

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    keys=_DENSE,
    fixed={"mlp_bias": False, "rope_interleaved": False},
    defaults={"max_position_embeddings": 2048},
)
QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    keys=_DENSE,
    implied={"qk_norm": True},
    fixed={"use_sliding_window": False},
    defaults={"max_position_embeddings": 32768, "head_dim": 128, "num_key_value_heads": 32},
    labels=_QWEN_WINDOW,
)
QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    keys={
        **_DENSE,
        "num_experts": "moe.experts",
        "num_experts_per_tok": "moe.top_k",
        "moe_intermediate_size": "moe.width",
        "norm_topk_prob": "moe.normalize_gates",
    },
    implied={"qk_norm": True, **_SOFTMAX},
    fixed={"use_sliding_window": False, "decoder_sparse_step": 1},
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "norm_topk_prob": False,
        "router_aux_loss_coef": 1e-3,
    },
    aliases={"num_local_experts": "num_experts"},
    # transformers reads none of these three. The reader refuses any tensors that they would add or leave out.
    labels=_QWEN_WINDOW | {"qkv_bias", "use_qk_norm", "shared_expert_intermediate_size"},
)
MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    keys={
        **_DENSE,
        "intermediate_size": "moe.width",
        "num_local_experts": "moe.experts",
        "num_experts_per_tok": "moe.top_k",
    },
    implied=_SOFTMAX,
    fixed={"sliding_window": None, "router_jitter_noise": 0.0, "mlp_only_layers": None},
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "router_aux_loss_coef": 1e-3,
    },
)
DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    keys={
        "intermediate_size": "mlp_width",
        "qk_nope_head_dim": "head_dim",
        "q_lora_rank": "mla.q_rank",
        "kv_lora_rank": "mla.kv_rank",
        "qk_rope_head_dim": "mla.rope_dim",
        "v_head_dim": "mla.value_dim",
        "n_routed_experts": "moe.experts",
        "num_experts_per_tok": "moe.top_k",
        "moe_intermediate_size": "moe.width",
        "n_shared_experts": "moe.shared_experts",
        "first_k_dense_replace": "moe.dense_layers",
        "n_group": "moe.groups",
        "topk_group": "moe.top_groups",
        "norm_topk_prob": "moe.normalize_gates",
        "routed_scaling_factor": "moe.routed_scale",
    },
    # Whatever rms_norm_eps says, transformers gives 1e-6 to the two norms inside attention.
    fixed={"rms_norm_eps": 1e-6, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    defaults={"max_position_embeddings": 4096, "norm_topk_prob": True},
    aliases={"num_mtp_layers": "num_nextn_predict_layers"},
    # reader.py handles rope_interleave and the multi-token prediction layers.
    labels=frozenset(
        {
            "rope_interleave",
            "num_nextn_predict_layers",
            "head_dim",
            "qk_head_dim",
            "ep_size",
            "aux_loss_alpha",
            "seq_aux",
        }
    ),
)
FAMILIES = {family.name: family for family in (LLAMA, QWEN3, QWEN3_MOE, MIXTRAL, DEEPSEEK_V3)}


def family_of(model: ModelConfig) -> Family:
    if model.mla:
        return DEEPSEEK_V3
    if model.moe:
        return QWEN3_MOE if model.qk_norm else MIXTRAL
    return QWEN3 if model.qk_norm else LLAMA
