"""The logical axes of the activations, and the mesh axes that the kernels run on. The plan and the model share them."""

import math
from typing import NamedTuple

from llmtrain.models.pattern import LayerKind
from llmtrain.presets.layout import Layout, LogicalAxes, Spec
from llmtrain.presets.rules import MeshAxes, without
from llmtrain.presets.schema import Config

RESIDUAL = ("activation_batch", "activation_norm_length", "activation_embed")
BATCH_AND_LENGTH = ("activation_batch", "activation_length")
HEADS = ("activation_batch", "activation_length", "activation_heads", None)
MLP_HIDDEN = ("activation_batch", "activation_length", "activation_mlp")
LOGITS = ("activation_embed_and_logits_batch", "activation_length", "activation_vocab")
MOE_TOKENS = ("activation_batch_moe", "activation_norm_length_moe", "activation_embed_moe")
EXPERT_HIDDEN = ("activation_batch_no_exp_moe", "activation_length_no_exp_moe", "mlp_moe")
EXPERT_WEIGHT = ("exp", "embed_no_exp_moe", "mlp_moe")


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    logical: LogicalAxes
    spec: Spec
    itemsize: int


class ExpertAxes(NamedTuple):
    """The mesh axes of the routed experts. `batch` and `length` divide the tokens before they are exchanged."""

    experts: MeshAxes
    batch: MeshAxes
    length: MeshAxes
    hidden: MeshAxes


def expert_axes(layout: Layout) -> ExpertAxes:
    experts, _, hidden = layout.spec(EXPERT_WEIGHT)
    batch, length, _ = map(layout.get_logical_rule_contents, EXPERT_HIDDEN)
    batch = without(batch, experts)
    length = without(length, experts + batch)
    # Each axis of the experts divides the senders' tokens too: by batch if it does so elsewhere, and else by length.
    batch_axes_elsewhere = (
        *layout.get_logical_rule_contents("activation_batch_moe"),
        *layout.get_logical_rule_contents("activation_batch"),
    )
    by_length = without(experts, batch_axes_elsewhere)
    by_batch = without(experts, by_length)
    return ExpertAxes(experts, batch + by_batch, length + by_length, without(hidden, experts + batch + length))


def activation_spec(logical: LogicalAxes, layout: Layout, length: int) -> Spec:
    """The mesh axes of an activation of `length` tokens a row. The experts' hidden one follows `expert_axes`."""
    if logical != EXPERT_HIDDEN:
        return layout.spec(logical)
    axes = expert_axes(layout)
    divides = length % layout.get_mesh_axes_size(axes.length) == 0  # generation has too few tokens
    return axes.batch, axes.length if divides else (), axes.hidden


def held_kv_heads(kv_heads: int, layout: Layout) -> int:
    """With more shards of the heads than there are key heads, several devices need a copy of the same key head."""
    _, _, head_axes, _ = layout.spec(HEADS)
    return math.lcm(kv_heads, layout.get_mesh_axes_size(head_axes))


def context_axes(layout: Layout) -> MeshAxes:
    _, length_axes, _, _ = layout.inside_a_stage().spec(HEADS)
    return length_axes


def layer_activations(config: Config, kind: LayerKind, rows: int, layout: Layout) -> list[Tensor]:
    model, length, itemsize = config.model, config.train.seq_len, config.train.itemsize

    def tensor(name: str, logical: LogicalAxes, *sizes: int) -> Tensor:
        return Tensor(f"{kind.name}: {name}", (rows, length, *sizes), logical, layout.spec(logical), itemsize)

    residual = tensor("residual", RESIDUAL, model.width)
    queries = tensor("queries", HEADS, kind.attention.heads, kind.attention.key_size)
    if not kind.moe:
        return [residual, queries, tensor("mlp hidden", MLP_HIDDEN, model.mlp_width)]
    axes, (batch_name, length_name, hidden_name) = expert_axes(layout), EXPERT_HIDDEN
    routed = Tensor(
        f"{kind.name}: routed hidden",
        (rows, length, kind.moe.top_k, kind.moe.width),
        (batch_name, length_name, None, hidden_name),
        (axes.batch, axes.length, (), axes.hidden),
        itemsize,
    )
    return [residual, queries, tensor("moe input", MOE_TOKENS, model.width), routed]
