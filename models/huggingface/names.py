"""The one table of tensor names, for import and export: where each Hugging Face tensor lies in our weights."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from llmtrain.models.huggingface.families import MIXTRAL, family_of
from llmtrain.models.weights import Role, Weight
from llmtrain.presets.schema import ModelConfig

OUTER = {"embedding": "model.embed_tokens.weight", "final_norm.scale": "model.norm.weight", "output": "lm_head.weight"}
IN_A_LAYER = {
    "attention_norm.scale": "input_layernorm.weight",
    "mlp_norm.scale": "post_attention_layernorm.weight",
    "attention.query.weight": "self_attn.q_proj.weight",
    "attention.key.weight": "self_attn.k_proj.weight",
    "attention.value.weight": "self_attn.v_proj.weight",
    "attention.out.weight": "self_attn.o_proj.weight",
    "attention.query_norm.scale": "self_attn.{query_norm}.weight",
    "attention.key_norm.scale": "self_attn.k_norm.weight",
    "attention.query_down.weight": "self_attn.q_a_proj.weight",
    "attention.query_up.weight": "self_attn.q_b_proj.weight",
    "attention.kv_down.weight": "self_attn.kv_a_proj_with_mqa.weight",
    "attention.kv_norm.scale": "self_attn.kv_a_layernorm.weight",
    "attention.kv_up.weight": "self_attn.kv_b_proj.weight",
    **{f"mlp.{part}.weight": f"mlp.{part}_proj.weight" for part in ("gate", "up", "down")},
    **{f"mlp.shared.{part}.weight": f"mlp.shared_experts.{part}_proj.weight" for part in ("gate", "up", "down")},
    "mlp.router.weight": "{moe}.gate.weight",
    "mlp.router.bias": "{moe}.gate.e_score_correction_bias",
    "mlp.gate_up": "{moe}.experts.{expert}.{gate_or_up}.weight",
    "mlp.down": "{moe}.experts.{expert}.{down}.weight",
}
WHOLE = slice(None)


class TensorPlace(NamedTuple):
    """Where a Hugging Face tensor lies in one of our weights."""

    name: str
    position: tuple[int | slice, ...]  # an index into our weight
    transposed: bool
    rows: np.ndarray | None = None  # for each of our outputs, the tensor's row. None for the same order.


def tensor_places(
    model: ModelConfig, name: str, weight: Weight, interleaved_rope: bool = True, part: tuple[range, ...] | None = None
) -> Iterator[TensorPlace]:
    """The tensors that make up a weight.

    `part` has a range for each of the weight's stacked dimensions. With it, only those layers and experts are listed,
    and the indices count from the part's start.
    """
    if not weight.layer:
        yield TensorPlace(OUTER[name], (WHOLE,) * len(weight.shape), transposed=weight.role is Role.OUTPUT)
        return
    name = name.removeprefix(f"{weight.layer.name}.")
    is_mixtral = family_of(model) is MIXTRAL
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    words = {
        "moe": "block_sparse_moe" if is_mixtral else "mlp",
        "query_norm": "q_a_layernorm" if model.mla else "q_norm",
        "down": down,
    }
    rows = _rotary_rows(model, name, weight.shape[-1]) if interleaved_rope else None
    part = part or tuple(range(size) for size in weight.shape[: weight.stacked_dimensions])
    for layer_index, layer in enumerate(part[0]):
        template = f"model.layers.{weight.layer.layers[layer]}.{IN_A_LAYER[name]}"
        if weight.role is not Role.EXPERTS:
            yield TensorPlace(template.format(**words), (layer_index, *(WHOLE for _ in weight.shape[1:])), True, rows)
            continue
        for (expert_index, expert), half in product(enumerate(part[1]), range(weight.fused)):
            matrix = (WHOLE, half, WHOLE) if weight.fused > 1 else (WHOLE, WHOLE)
            tensor = template.format(expert=expert, gate_or_up=(gate, up)[half], **words)
            yield TensorPlace(tensor, (layer_index, expert_index, *matrix), transposed=True)


def _rotary_rows(model: ModelConfig, part: str, outputs: int) -> np.ndarray | None:
    """DeepSeek's RoPE pairs neighbours, where ours pairs the two halves."""
    if not model.mla or part not in ("attention.query_up.weight", "attention.kv_down.weight"):
        return None
    rows = np.arange(outputs).reshape(model.heads if "query" in part else 1, -1)
    rotary = rows[:, -model.mla.rope_dim :]  # a view, so the next line reorders `rows` in place
    rotary[:] = np.concatenate([rotary[:, 0::2], rotary[:, 1::2]], axis=1)
    return rows.ravel()
