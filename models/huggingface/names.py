"""The one table of tensor names, for import and export: where each Hugging Face tensor lies in our weights."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from llmtrain.models.huggingface.families import MIXTRAL, family_of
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


class Piece(NamedTuple):
    """A Hugging Face tensor. It is `weight[place]`, transposed, with our output i in its row `rows[i]`."""

    name: str
    place: tuple[int | slice, ...]
    transposed: bool
    rows: np.ndarray | None = None  # None for the same order


def stacked_dimensions(weight: str, shape: tuple[int, ...]) -> int:
    """How many dimensions count layers and experts. No Hugging Face tensor spans those."""
    return 0 if weight in OUTER else 2 if len(shape) > 3 else 1


def pieces(
    model: ModelConfig, weight: str, shape: tuple[int, ...], interleaved: bool = True, start: tuple[int, ...] = ()
) -> Iterator[Piece]:
    """`shape` may be that of a block of the weight, with `start` for its first layer and expert."""
    if weight in OUTER:
        yield Piece(OUTER[weight], (WHOLE,) * len(shape), transposed=weight == "output")
        return
    stack, _, part = weight.partition(".")
    first_layer, first_expert, *_ = (*start, 0, 0)
    first_layer += model.first_layer(stack)
    mixtral = family_of(model) is MIXTRAL
    gate, up, down = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
    words = {"moe": "block_sparse_moe" if mixtral else "mlp", "query_norm": "q_a_layernorm" if model.mla else "q_norm"}
    rows = _rotary_rows(model, part, shape[-1]) if interleaved else None
    experts, halves = shape[1] if len(shape) > 3 else 1, 2 if len(shape) == 5 else 1
    for layer, expert, half in product(range(shape[0]), range(experts), range(halves)):
        name = IN_A_LAYER[part].format(expert=first_expert + expert, gate_or_up=(gate, up)[half], down=down, **words)
        index = {2: (WHOLE,), 3: (WHOLE, WHOLE), 4: (expert, WHOLE, WHOLE), 5: (expert, WHOLE, half, WHOLE)}[len(shape)]
        yield Piece(f"model.layers.{first_layer + layer}.{name}", (layer, *index), transposed=True, rows=rows)


def _rotary_rows(model: ModelConfig, part: str, outputs: int) -> np.ndarray | None:
    """DeepSeek's RoPE turns neighbours together, where ours pairs the two halves."""
    if not model.mla or part not in ("attention.query_up.weight", "attention.kv_down.weight"):
        return None
    rows = np.arange(outputs).reshape(model.heads if "query" in part else 1, -1)
    rotary = rows[:, -model.mla.rope_dim :]
    rotary[:] = np.concatenate([rotary[:, 0::2], rotary[:, 1::2]], axis=1)
    return rows.ravel()
