"""What one device holds, multiplies and sends for each part of the model, under any rules.

Figures that grow with the batch are for one row of the global batch, of which a device has only a fraction.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from llmtrain.models.parallel.exchange import HEADROOM
from llmtrain.models.parallel.schedule import staged_stack
from llmtrain.models.parallel.sharding import (
    HEADS,
    LOGITS,
    MLP_HIDDEN,
    MOE_TOKENS,
    RESIDUAL,
    expert_axes,
    held_key_heads,
)
from llmtrain.presets.layout import Layout, Spec
from llmtrain.presets.rules import MeshAxes, without
from llmtrain.presets.schema import Config
from llmtrain.trainer.muon import is_hidden_matrix

VOCABULARY = "vocabulary"  # the embedding and the output layer

Traffic = dict[tuple[str, MeshAxes], float]  # the bytes of the whole arrays, by collective and axes


def _no_traffic() -> Traffic:
    return defaultdict(float)


@dataclass
class Share:
    """Of one layer. Sizes count numbers, not bytes."""

    stored: int = 0  # weights, as the state holds them
    moments: int = 0
    gathered: int = 0  # weights, as the products use them
    orthogonalized: list[tuple[int, int]] = field(default_factory=list)  # Muon's weights: stored, and one matrix
    tokens: float = 0
    residual: float = 0
    products: float = 0  # the outputs that train.remat=minimal keeps
    queries: float = 0
    keys: float = 0  # and values, for the whole length
    attended: float = 0
    hidden: float = 0  # of the gated MLPs that every token passes; for the vocabulary, its ids
    routed: float = 0  # the inputs of the routed experts
    routed_hidden: float = 0
    routing: float = 0
    exchanged: bool = False
    flops: float = 0  # of the products in the forward pass
    expert_flops: float = 0
    attention_flops: float = 0
    gathers: Traffic = field(default_factory=_no_traffic)  # of weights, for each pass
    scatters: Traffic = field(default_factory=_no_traffic)  # of gradients
    sums: Traffic = field(default_factory=_no_traffic)  # of gradients, among the devices that hold the same shard
    forward: Traffic = field(default_factory=_no_traffic)  # of activations
    backward: Traffic = field(default_factory=_no_traffic)


def divide_job(config: Config, layout: Layout, params: dict[str, Any]) -> dict[str, Share]:
    """A share for one layer of each stack, and one for the vocabulary."""
    shares = {}
    for part in (*config.model.stacks, VOCABULARY):
        rules = layout.inside_a_stage() if part == staged_stack(config.model) else layout.outside_the_pipeline()
        share = shares[part] = Share()
        for name, param in params.items():
            if name.startswith(f"{part}.") or (part == VOCABULARY and name in ("embedding", "output")):
                _add_weight(share, config, rules, name, param)
        if part != VOCABULARY:
            _add_activations(share, config, rules, moe=part == "moe_layers")
    return shares


def _token_axes(layout: Layout, name: str, routed: bool) -> Spec:
    """The axes of the batch and the length where this weight is used."""
    if routed or ".shared." in name:
        return expert_axes(layout)[1:3]
    places = {"_norm.": RESIDUAL, ".attention.": HEADS, ".router.": MOE_TOKENS, ".mlp.": MLP_HIDDEN}
    return layout.spec(next((logical for place, logical in places.items() if place in name), LOGITS))[:2]


def _add_weight(share: Share, config: Config, layout: Layout, name: str, param: Any) -> None:
    size, itemsize, moe = layout.get_mesh_axes_size, config.train.itemsize, config.model.moe
    stacked, routed = "." in name, "exp" in param.logical
    shape, spec = param.shape[stacked:], layout.spec(param.logical[stacked:])
    token_axes = sum(_token_axes(layout, name, routed), ())
    tokens = config.train.seq_len / size(token_axes)
    # As in `project`: an axis that divides the tokens is FSDP, and any other stays split.
    split = [axes if routed and not index else without(axes, token_axes) for index, axes in enumerate(spec)]
    gathered_over = without(sum(spec, ()), sum(split, ()))
    stored, used = (math.prod(shape) // size(sum(axes, ())) for axes in (spec, split))

    share.stored += stored
    muon = config.optimizer.name == "muon" and is_hidden_matrix(name, param)
    share.moments += stored * (1 if muon else 2)
    share.orthogonalized += [(stored, math.prod(shape[routed:]))] * muon
    share.sums["all-reduce", without(token_axes, sum(spec, ()))] += 4 * stored
    if len(shape) == 1:
        return
    share.gathered += used
    share.gathers["all-gather", gathered_over] += itemsize * used
    share.scatters["reduce-scatter", gathered_over] += 4 * used
    if routed and moe:
        share.expert_flops += 2 * tokens * moe.top_k * used / (moe.experts / size(split[0]))
        return
    if name == "embedding":
        share.tokens = tokens
        share.hidden = shape[0] / size(split[0])
        share.residual = tokens * shape[1]
        share.flops = 2 * tokens * used
        share.forward["all-reduce", split[0]] += itemsize * share.residual
        share.backward["all-reduce", split[0]] += itemsize * share.residual
    elif stacked:
        inputs, outputs = (tokens * length / size(axes) for length, axes in zip(shape, split, strict=True))
        share.flops += 2 * tokens * used
        if ".out." in name:  # kept in the layout of the residual stream, which it joins
            share.products += config.train.seq_len * shape[1] / size(sum(layout.spec(RESIDUAL), ()))
        elif ".down." not in name:  # only the next layer reads the last product
            share.products += outputs
        share.hidden += outputs * (".up." in name)
        share.forward["all-reduce", split[0]] += itemsize * outputs
        # Products that share an input sum its gradient once.
        share.backward["all-reduce", split[1]] += (
            itemsize * inputs * (name.split(".")[-2] not in ("key", "value", "up"))
        )


def _add_activations(share: Share, config: Config, layout: Layout, moe: bool) -> None:
    model, length, size, itemsize = config.model, config.train.seq_len, layout.get_mesh_axes_size, config.train.itemsize
    share.residual = length * model.width / size(sum(layout.spec(RESIDUAL), ()))

    batch, context, heads, _ = layout.spec(HEADS)
    key_size, value_size = model.key_size, model.value_size
    share.tokens = length / size(batch + context)
    queries = share.tokens * model.heads / size(heads)
    share.queries, share.attended = queries * key_size, queries * value_size
    share.keys = length / size(batch) * held_key_heads(model.key_heads, layout) / size(heads) * (key_size + value_size)
    share.attention_flops = queries * (key_size + value_size) * (length + 1)
    share.forward["all-gather", context] += itemsize * share.keys
    share.backward["reduce-scatter", context] += itemsize * share.keys

    if moe and model.moe:
        axes = expert_axes(layout)
        tokens, share.exchanged = length / size(axes.batch + axes.length), bool(axes.experts)
        share.routing = tokens * model.moe.top_k
        rows = share.routing * (HEADROOM if share.exchanged else 1)
        share.routed, share.routed_hidden = rows * model.width, rows * model.moe.width / size(axes.hidden)
        sent = itemsize * share.routing * model.width
        share.forward["all-to-all", axes.experts] += 2 * sent
        share.backward["all-to-all", axes.experts] += 3 * sent  # it sends the inputs again
        for traffic in (share.forward, share.backward):
            traffic["all-reduce", axes.hidden] += itemsize * tokens * model.width
