"""The layouts that are refused before any compile."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from llmtrain.models.parallel.sharding import Tensor, context_axes
from llmtrain.presets.errors import UserError
from llmtrain.presets.resolve import default_rules
from llmtrain.presets.rules import KNOWN_NAMES, RELATIVES, MeshAxes, Rule, without
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.tensors import describe_activations, describe_weights, splitting_axes

if TYPE_CHECKING:
    from llmtrain.models.weights import Weights

MOST_REPLICATED = 0.02
TYPO_LIKENESS = 0.75  # "fsbp" to "fsdp"; "attn_dp" and "attn_dp_expert" are further apart


class Suspicion(NamedTuple):
    axes: MeshAxes  # they seem meant for a dimension of a weight
    cause: str  # why the dimension does not get them


def check_sharding(plan: Plan, described: "Weights") -> None:
    weights = describe_weights(plan, described)
    tensors = weights + describe_activations(plan)
    _check_spelling(plan, tensors)
    for tensor in weights:
        if "layers" in tensor.logical and tensor.spec[0] != plan.layout.stage_axes:
            raise UserError(
                f"Another dimension of {tensor.name} takes the stages' axis. Put the rule for layers first."
            )
    _check_replication(plan, weights)
    check_division(plan, tensors)


def _near(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is a slip for: alike, with letters swapped, or a longer form such as "experts"."""
    for choice in choices:
        alike = difflib.SequenceMatcher(None, word.lower(), choice.lower()).ratio() >= TYPO_LIKENESS
        if alike or sorted(word) == sorted(choice) or (len(choice) > 2 and re.fullmatch(f"{choice}[a-z]+", word)):
            return choice
    return None


def _check_spelling(plan: Plan, tensors: list[Tensor]) -> None:
    """Rules may name axes that the mesh lacks, so that one file serves several meshes. A near miss is a typo."""
    config, layout = plan.config, plan.layout
    uses = [("data_sharding", layout.data_sharding, "the batch")]  # a setting, its axes, and something that it shards
    for rule in layout.rules:
        if tensor := next((tensor for tensor in tensors if rule.name in tensor.logical), None):
            written_name, _ = config.logical_axis_rules[rule.written]
            uses.append((f"The rule for {written_name}", rule.axes, tensor.name))
    for place, axes, name in uses:
        for axis in without(axes, config.mesh_axes):
            if meant := _near(axis, without(config.mesh_axes, axes)):
                raise UserError(
                    f"{place} names {axis}, which is not in mesh_axes, so {name} would be replicated. "
                    f"Did you mean {meant}?"
                )
    if all(rule.name != "activation_batch" for rule in layout.rules):
        for name, axes in config.logical_axis_rules:
            last_word = name.split("_")[-1]
            if name not in KNOWN_NAMES and layout.splitting(axes) and _near(last_word, ["batch"]):
                raise UserError(
                    f"{name} is not a logical axis, so every device would train on the whole batch. "
                    "Did you mean activation_batch?"
                )


def check_division(plan: Plan, tensors: list[Tensor]) -> None:
    layout, length = plan.layout, plan.config.train.seq_len
    for tensor in tensors:
        for size, name, axes in zip(tensor.shape, tensor.logical, tensor.spec, strict=True):
            shards = layout.get_mesh_axes_size(axes)
            if size % shards:
                raise UserError(
                    f"{tensor.name} has {size} along {name}/{'+'.join(axes)}, which does not divide into {shards} "
                    f"shards. Make it a multiple of {shards}, or change the mesh."
                )
    axes = context_axes(layout)
    chunks = 2 * layout.get_mesh_axes_size(axes)
    if axes and length % chunks:
        raise UserError(
            f"train.seq_len={length} does not divide into {chunks} chunks, two for each shard of "
            f"activation_length/{'+'.join(axes)}. Make it a multiple of {chunks}."
        )


def _check_replication(plan: Plan, weights: list[Tensor]) -> None:
    def size(tensor: Tensor) -> int:
        return math.prod(tensor.shape)

    faulty = [tensor for tensor in weights if next(_missed_axes(plan, tensor), None)]
    fraction = sum(map(size, faulty)) / sum(map(size, weights))
    if fraction > MOST_REPLICATED:
        tensor = max(faulty, key=size)
        axes, cause = next(_missed_axes(plan, tensor))
        raise UserError(
            f"{fraction:.0%} of the weights' bytes would be replicated over an axis meant to shard them; the limit is "
            f"{MOST_REPLICATED:.0%}. {tensor.name} is replicated over {'+'.join(axes)}, because {cause}"
        )


def _missed_axes(plan: Plan, tensor: Tensor) -> Iterator[Suspicion]:
    layout = plan.layout
    for name, winner in zip(tensor.logical, layout.winning_rules(tensor.logical), strict=True):
        if not name:
            continue
        if winner:
            suspicions = _with_absent_axes(plan, winner)
        elif any(rule.name == name for rule in layout.rules):
            cause = f"another of its dimensions took an axis of the rule for {name}. Add a rule for {name} without it."
            suspicions = [Suspicion(layout.get_logical_rule_contents(name), cause)]
        else:
            suspicions = _without_a_rule(plan, name)
        for axes, cause in suspicions:
            if missed := without(layout.splitting(axes), splitting_axes(tensor)):
                yield Suspicion(missed, cause)


def _root(name: str) -> str:
    """The most general logical axis that `name` is related to."""
    return RELATIVES.get(name, (name,))[-1]


def _with_absent_axes(plan: Plan, rule: Rule) -> list[Suspicion]:
    layout, mesh, written = plan.layout, plan.config.mesh_axes, plan.config.logical_axis_rules
    if not (absent := without(rule.axes, mesh)):
        return []
    named_by_rules = [axis for _, axes in written for axis in axes]
    idle = without(mesh, [*layout.data_sharding, *named_by_rules])
    if written == default_rules():
        return [Suspicion(idle, "the default rules were kept, and none names that axis. Give logical_axis_rules too.")]
    written_name, _ = written[rule.written]
    cause = f"its rule for {written_name} names {absent[0]}, which is not in mesh_axes. Fix or remove it."
    if absent != rule.axes:
        return [Suspicion(idle, cause)]
    # The mesh has none of the rule's axes. FSDP and experts use the batch's axes; tensor parallelism uses the others.
    if _root(rule.name) in ("embed", "exp"):
        return [Suspicion(without(mesh, layout.stage_axes), cause)]
    other_uses = ("activation_batch", "activation_length", "layers", "exp")
    busy = [axis for name in other_uses for axis in layout.get_logical_rule_contents(name)]
    return [Suspicion(without(mesh, busy), cause)]


def _without_a_rule(plan: Plan, name: str) -> list[Suspicion]:
    suspicions = []
    batch = plan.layout.get_logical_rule_contents("activation_batch")
    for other, axes in plan.config.logical_axis_rules:
        if other not in KNOWN_NAMES and (meant := _near(other, [_root(name), name])):
            cause = f"no rule is for {name}, and {other} is not a logical axis. Did you mean {meant}?"
            suspicions.append(Suspicion(axes, cause))
        elif _root(name) == "embed" and _root(other) in ("embed", "q_lora", "kv_lora"):
            advice = f"{other} is sharded as in FSDP, but no rule is for embed. Add one, or [embed, []] to replicate."
            suspicions.append(Suspicion(tuple(axis for axis in axes if axis in batch), advice))
    return suspicions
