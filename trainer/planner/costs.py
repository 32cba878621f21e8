"""What one device holds, multiplies and sends for each part of the model, under any rules.

A *part* is one block of a stack, or all that lies outside the layers. Figures that grow with the batch are for one row
of the global batch, of which a device has only a fraction.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from llmtrain.models.parallel.exchange import HEADROOM
from llmtrain.models.parallel.sharding import EXPERT_HIDDEN, HEADS, RESIDUAL, expert_axes, held_kv_heads
from llmtrain.models.pattern import AttentionKind, pipelined_stack, stacks_of
from llmtrain.models.weights import Output, Role, Weight, Weights
from llmtrain.presets.layout import Layout, Spec
from llmtrain.presets.rules import MeshAxes, without
from llmtrain.presets.schema import Config, MoeConfig
from llmtrain.trainer.planner.network import Traffic

OUTER = "outer"  # the part with the embedding, the final norm and the output layer
FLOAT32 = 4  # the bytes of a gradient or a moment


def _no_traffic() -> Traffic:
    return defaultdict(float)


class MuonSizes(NamedTuple):
    shard: int  # of the weight, as the device holds it
    whole_matrix: int  # of one layer or expert


@dataclass
class Cost:
    """Of one part on one device. Sizes count numbers, unless their name says bytes."""

    # Weights
    weight_bytes: int = 0  # as the state holds them
    trained: int = 0  # those that get a gradient
    moments: int = 0
    gathered: int = 0  # matrices, as the products use them
    orthogonalized: list[MuonSizes] = field(default_factory=list)
    # Activations
    tokens: float = 0
    residual: float = 0
    products: float = 0  # the outputs that train.remat=minimal keeps
    queries: float = 0
    keys: float = 0  # and values, for the whole length
    attended: float = 0  # attention's output
    hidden: float = 0  # of the gated MLPs that every token passes
    choices: float = 0  # each token's top_k
    routed: float = 0  # the inputs of the routed experts
    routed_hidden: float = 0
    is_exchanged: bool = False  # whether tokens travel to their experts
    vocabulary: float = 0  # the ids whose logits the device computes
    # The forward pass's operations
    flops: float = 0  # of the products that every token passes
    expert_flops: float = 0
    attention_flops: float = 0
    # Collectives
    gathers: Traffic = field(default_factory=_no_traffic)  # of weights, in each pass
    scatters: Traffic = field(default_factory=_no_traffic)  # of gradients
    sums: Traffic = field(default_factory=_no_traffic)  # of gradients, among the devices that hold the same shard
    forward: Traffic = field(default_factory=_no_traffic)  # of activations
    backward: Traffic = field(default_factory=_no_traffic)


Costs = dict[str, Cost]  # by a stack's name, or OUTER


def device_costs(config: Config, layout: Layout, weights: Weights) -> Costs:
    costs, pipelined = {}, pipelined_stack(config.model)
    for stack in stacks_of(config.model):
        rules = layout.inside_a_stage() if stack.name == pipelined.name else layout.outside_the_pipeline()
        cost = costs[stack.name] = Cost()
        cost.residual = config.train.seq_len * config.model.width / _shards(rules, rules.spec(RESIDUAL))
        for kind in stack.pattern:
            for weight in weights.values():
                if weight.layer and weight.layer.name == kind.name:
                    _add_weight(cost, config, rules, weight.of_one_layer(), kind.moe)
            _add_attention(cost, config, rules, kind.attention)
            if kind.moe:
                _add_routing(cost, config, rules, kind.moe)
    costs[OUTER] = Cost()
    for weight in weights.values():
        if not weight.layer:
            _add_weight(costs[OUTER], config, layout.outside_the_pipeline(), weight, moe=None)
    return costs


def _shards(layout: Layout, spec: Spec) -> int:
    return layout.get_mesh_axes_size(sum(spec, ()))


def _token_axes(layout: Layout, weight: Weight) -> MeshAxes:
    """The mesh axes of the batch and the length where this weight is used."""
    if weight.activation == EXPERT_HIDDEN:
        axes = expert_axes(layout)
        return axes.batch + axes.length
    batch_axes, length_axes, *_ = layout.spec(weight.activation)
    return batch_axes + length_axes


def _add_weight(cost: Cost, config: Config, layout: Layout, weight: Weight, moe: MoeConfig | None) -> None:
    """`weight` is one layer's."""
    stored_spec, token_axes = layout.spec(weight.logical), _token_axes(layout, weight)
    stored = weight.size // _shards(layout, stored_spec)
    cost.weight_bytes += stored * weight.itemsize
    if weight.trains:
        uses_muon = config.optimizer.name == "muon" and weight.is_hidden_matrix
        cost.trained += stored
        cost.moments += stored if uses_muon else 2 * stored
        if uses_muon:
            cost.orthogonalized.append(MuonSizes(stored, math.prod(weight.shape[weight.stacked_dimensions :])))
        cost.sums["all-reduce", without(token_axes, sum(stored_spec, ()))] += FLOAT32 * stored
    if not weight.is_matrix:
        return

    # As in `project`, an axis that divides the tokens is FSDP and is gathered. Others stay split, as the experts do.
    expert_dimensions = weight.stacked_dimensions  # 1 for routed experts, and else 0
    expert_spec, matrix_spec = stored_spec[:expert_dimensions], stored_spec[expert_dimensions:]
    used_spec = (*expert_spec, *(without(axes, token_axes) for axes in matrix_spec))
    gathered_axes = without(sum(stored_spec, ()), sum(used_spec, ()))
    used = weight.size // _shards(layout, used_spec)
    cost.gathered += used
    cost.gathers["all-gather", gathered_axes] += config.train.itemsize * used
    cost.scatters["reduce-scatter", gathered_axes] += FLOAT32 * used

    tokens = config.train.seq_len / layout.get_mesh_axes_size(token_axes)
    if weight.role is Role.EXPERTS:
        assert moe
        held_experts = moe.experts / layout.get_mesh_axes_size(used_spec[0])
        cost.expert_flops += 2 * tokens * moe.top_k * used / held_experts
    elif weight.role is Role.EMBEDDING:
        _add_vocabulary(cost, config, layout, weight, used_spec, tokens)
        cost.flops += 2 * tokens * used  # the output layer's, which has the same size whether or not it is tied
    elif weight.role is not Role.OUTPUT:
        _add_product(cost, config, layout, weight, used_spec, tokens)
        cost.flops += 2 * tokens * used


def _add_vocabulary(cost: Cost, config: Config, layout: Layout, embedding: Weight, spec: Spec, tokens: float) -> None:
    (vocabulary, width), (vocab_axes, _) = embedding.shape, spec
    cost.tokens, cost.residual = tokens, tokens * width
    cost.vocabulary = vocabulary / layout.get_mesh_axes_size(vocab_axes)
    cost.forward["all-reduce", vocab_axes] += config.train.itemsize * cost.residual
    cost.backward["all-reduce", vocab_axes] += config.train.itemsize * cost.residual


def _add_product(cost: Cost, config: Config, layout: Layout, matrix: Weight, spec: Spec, tokens: float) -> None:
    (input_size, output_size), (input_axes, output_axes) = matrix.shape, spec
    inputs = tokens * input_size / layout.get_mesh_axes_size(input_axes)
    outputs = tokens * output_size / layout.get_mesh_axes_size(output_axes)
    if matrix.output is Output.RESIDUAL:
        cost.products += cost.residual
    elif matrix.output is not Output.DROPPED:
        cost.products += outputs
    if matrix.output is Output.HIDDEN:
        cost.hidden += outputs
    cost.forward["all-reduce", input_axes] += config.train.itemsize * outputs
    if not matrix.shares_input:
        cost.backward["all-reduce", output_axes] += config.train.itemsize * inputs


def _add_attention(cost: Cost, config: Config, layout: Layout, kind: AttentionKind) -> None:
    length, size = config.train.seq_len, layout.get_mesh_axes_size
    batch_axes, context_axes, head_axes, _ = layout.spec(HEADS)
    cost.tokens = length / size(batch_axes + context_axes)
    heads, kv_heads = kind.heads / size(head_axes), held_kv_heads(kind.kv_heads, layout) / size(head_axes)
    keys = length / size(batch_axes) * kv_heads * (kind.key_size + kind.value_size)
    cost.queries += cost.tokens * heads * kind.key_size
    cost.attended += cost.tokens * heads * kind.value_size
    cost.keys += keys
    cost.attention_flops += cost.tokens * kind.flops_per_token(length) / size(head_axes)
    cost.forward["all-gather", context_axes] += config.train.itemsize * keys
    cost.backward["reduce-scatter", context_axes] += config.train.itemsize * keys


def _add_routing(cost: Cost, config: Config, layout: Layout, moe: MoeConfig) -> None:
    axes, width, itemsize = expert_axes(layout), config.model.width, config.train.itemsize
    tokens = config.train.seq_len / layout.get_mesh_axes_size(axes.batch + axes.length)
    choices = tokens * moe.top_k
    rows = choices * HEADROOM if axes.experts else choices
    cost.is_exchanged = bool(axes.experts)
    cost.choices += choices
    cost.routed += rows * width
    cost.routed_hidden += rows * moe.width / layout.get_mesh_axes_size(axes.hidden)
    sent = itemsize * choices * width
    cost.forward["all-to-all", axes.experts] += 2 * sent  # there and back
    cost.backward["all-to-all", axes.experts] += 3 * sent  # the backward pass also sends the inputs again
    cost.forward["all-reduce", axes.hidden] += itemsize * tokens * width
    cost.backward["all-reduce", axes.hidden] += itemsize * tokens * width
