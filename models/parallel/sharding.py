"""The logical axes of the activations, and the mesh axes that the kernels run on. The plan and the model share them."""

import math
from typing import Any, NamedTuple

from llmtrain.presets.layout import Layout, LogicalAxes, Spec
from llmtrain.presets.rules import MeshAxes, without
from llmtrain.presets.schema import ModelConfig

RESIDUAL = ("activation_batch", "activation_norm_length", "activation_embed")
HEADS = ("activation_batch", "activation_length", "activation_heads", None)
MLP_HIDDEN = ("activation_batch", "activation_length", "activation_mlp")
LOGITS = ("activation_embed_and_logits_batch", "activation_length", "activation_vocab")
MOE_TOKENS = ("activation_batch_moe", "activation_norm_length_moe", "activation_embed_moe")
EXCHANGE_GROUPS = ("activation_batch_no_exp_moe", "activation_length_no_exp_moe")
EXPERT_WEIGHT = ("exp", "embed_no_exp_moe", "mlp_moe")


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    logical: LogicalAxes
    spec: Spec


class ExpertAxes(NamedTuple):
    experts: MeshAxes
    batch: MeshAxes  # with `length`, how tokens are divided before they travel; together they hold `experts`
    length: MeshAxes
    hidden: MeshAxes


def expert_axes(layout: Layout) -> ExpertAxes:
    experts, _, hidden = layout.spec(EXPERT_WEIGHT)
    batch, length = map(layout.get_logical_rule_contents, EXCHANGE_GROUPS)
    batch = without(batch, experts)
    length = without(length, experts + batch)
    # Each expert axis divides the senders' tokens too: by batch where it does so elsewhere, else by length.
    batches = layout.get_logical_rule_contents(MOE_TOKENS[0]) + layout.get_logical_rule_contents(RESIDUAL[0])
    by_length = without(experts, batches)
    return ExpertAxes(
        experts, batch + without(experts, by_length), length + by_length, without(hidden, experts + batch + length)
    )


def into_microbatches(rows: Any, count: int) -> Any:
    """Each takes every count-th row, so that it is spread over the devices like the whole batch."""
    return rows.reshape(-1, count, *rows.shape[1:]).swapaxes(0, 1)


def held_key_heads(key_heads: int, layout: Layout) -> int:
    """With more head shards than key heads, several devices need the same key head."""
    return math.lcm(key_heads, layout.get_mesh_axes_size(layout.spec(HEADS)[2]))


def context_axes(layout: Layout) -> MeshAxes:
    return layout.inside_a_stage().spec(HEADS)[1]


def layer_activations(model: ModelConfig, stack: str, rows: int, length: int, layout: Layout) -> list[Tensor]:
    def tensor(name: str, logical: LogicalAxes, *sizes: int) -> Tensor:
        return Tensor(f"{stack}: {name}", (rows, length, *sizes), logical, layout.spec(logical))

    common = [tensor("residual", RESIDUAL, model.width), tensor("queries", HEADS, model.heads, model.key_size)]
    if stack == "dense_layers" or not (moe := model.moe):
        return [*common, tensor("mlp hidden", MLP_HIDDEN, model.mlp_width)]
    axes = expert_axes(layout)
    sent = Tensor(
        f"{stack}: routed hidden",
        (rows, length, moe.top_k, moe.width),
        (*EXCHANGE_GROUPS, None, "mlp_moe"),
        (axes.batch, axes.length, (), axes.hidden),
    )
    return [*common, tensor("moe input", MOE_TOKENS, model.width), sent]
