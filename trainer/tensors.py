"""How a plan shards each weight and main activation, and the layouts that are refused before any compile."""

import difflib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from llmtrain.models.sharding import LOGITS, Tensor, context_axes, layer_activations
from llmtrain.presets.errors import UserError
from llmtrain.presets.layout import Layout
from llmtrain.presets.rules import RELATIVES, MeshAxes
from llmtrain.trainer.plan import Plan

MOST_REPLICATED = 0.02
TYPO_LIKENESS = 0.75  # "fdsp" to "fsdp"; "attn_dp" and "attn_dp_expert" are further apart


def describe_weights(plan: Plan, variables: dict[str, Any]) -> list[Tensor]:
    """In a pipeline, a stack's leading dimension counts slots, empty ones included."""

    def shape(variable: Any) -> tuple[int, ...]:
        if plan.schedule and "layers" in variable.logical:
            return len(plan.schedule.layer_in_slot()), *variable.shape[1:]
        return variable.shape

    return [Tensor(name, shape(each), each.logical, plan.layout.spec(each.logical)) for name, each in variables.items()]


def describe_activations(plan: Plan) -> list[Tensor]:
    """Those of one layer of each stack for one microbatch, then the logits, of which only a chunk exists at a time."""
    model, train, schedule = plan.config.model, plan.config.train, plan.schedule
    rows, outer = train.rows // train.grad_accum, plan.layout.outside_the_pipeline()
    tensors = []
    for stack in model.stacks:
        if schedule and schedule.stack == stack:
            tensors += layer_activations(
                model, stack, rows // schedule.microbatches, train.seq_len, plan.layout.inside_a_stage()
            )
        else:
            tensors += layer_activations(model, stack, rows, train.seq_len, outer)
    return [*tensors, Tensor("logits", (rows, train.seq_len, model.vocab_size or 0), LOGITS, outer.spec(LOGITS))]


def shard_shape(tensor: Tensor, layout: Layout) -> tuple[int, ...]:
    return tuple(size // layout.get_mesh_axes_size(axes) for size, axes in zip(tensor.shape, tensor.spec, strict=True))


def unused_rules(plan: Plan, tensors: list[Tensor]) -> list[tuple[str, MeshAxes]]:
    """The written rules that decide no dimension of any tensor, neither themselves nor through an heir."""
    used = {rule.written for tensor in tensors for rule in plan.layout.winning_rules(tensor.logical) if rule}
    return [rule for index, rule in enumerate(plan.config.logical_axis_rules) if index not in used]


def check_sharding(plan: Plan, variables: dict[str, Any]) -> None:
    weights = describe_weights(plan, variables)
    tensors = weights + describe_activations(plan)
    _check_axis_spelling(plan, tensors)
    _check_replication(plan, weights)
    _check_division(plan, tensors)


def _near(word: str, choices: Any) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=TYPO_LIKENESS)
    return by_lower_case[near[0]] if near else None


def _check_axis_spelling(plan: Plan, tensors: list[Tensor]) -> None:
    """Rules may name axes that the mesh lacks, so that one file serves several meshes. A near miss is a typo."""
    mesh = plan.config.mesh_axes
    for rule in plan.layout.rules:
        tensor = next((tensor for tensor in tensors if rule.name in tensor.logical), None)
        for axis in rule.axes:
            if tensor and axis not in mesh and (meant := _near(axis, mesh)) and meant not in rule.axes:
                raise UserError(
                    f"The rule for {plan.config.logical_axis_rules[rule.written][0]} names {axis}, which is not in "
                    f"mesh_axes, so {tensor.name} would be replicated. Did you mean {meant}?"
                )


def _check_division(plan: Plan, tensors: list[Tensor]) -> None:
    layout, length = plan.layout, plan.config.train.seq_len
    for tensor in tensors:
        for size, name, axes in zip(tensor.shape, tensor.logical, tensor.spec, strict=True):
            if size % (shards := layout.get_mesh_axes_size(axes)):
                raise UserError(
                    f"{tensor.name} has {size} along {name}/{'+'.join(axes)}, which does not divide into {shards} "
                    f"shards. Make it a multiple of {shards}, or change the mesh."
                )
    if (axes := context_axes(layout)) and length % (chunks := 2 * layout.get_mesh_axes_size(axes)):
        raise UserError(
            f"train.seq_len={length} does not divide into {chunks} chunks, two for each shard of "
            f"activation_length/{'+'.join(axes)}. Make it a multiple of {chunks}."
        )


def _check_replication(plan: Plan, weights: list[Tensor]) -> None:
    def size(tensor: Tensor) -> int:
        return math.prod(tensor.shape)

    names = {name for tensor in weights for name in tensor.logical if name}
    faults = [(tensor, fault) for tensor in weights if (fault := next(_missed_axes(plan, tensor, names), None))]
    share = sum(size(tensor) for tensor, _ in faults) / sum(map(size, weights))
    if share > MOST_REPLICATED:
        tensor, (axes, cause) = max(faults, key=lambda pair: size(pair[0]))
        raise UserError(
            f"{share:.0%} of the weights' bytes would be replicated over an axis meant to shard them; the limit is "
            f"{MOST_REPLICATED:.0%}. {tensor.name} is replicated over {'+'.join(axes)}, because {cause}"
        )


def _missed_axes(plan: Plan, tensor: Tensor, weight_names: set[str]) -> Iterator[tuple[MeshAxes, str]]:
    """Mesh axes that the rules seem to want on this weight and that it does not get, each with the cause."""
    layout, written = plan.layout, plan.config.logical_axis_rules
    known = {*weight_names, *RELATIVES, *(relative for relatives in RELATIVES.values() for relative in relatives)}
    ruled = {rule.name for rule in layout.rules}
    for name, winner in zip(tensor.logical, layout.winning_rules(tensor.logical), strict=True):
        if not name:
            continue
        root = RELATIVES.get(name, (name,))[-1]
        hints: list[tuple[Sequence[str], str]] = []
        if winner:
            absent = [axis for axis in winner.axes if axis not in plan.config.mesh_axes]
            in_rules = {axis for _, axes in written for axis in axes}
            spare = [axis for axis in plan.config.mesh_axes if axis not in in_rules]
            if absent:
                hints.append((spare, f"its rule names {absent[0]}, which is not in mesh_axes. Fix the name."))
        elif name in ruled:
            cause = f"another of its dimensions took an axis of the rule for {name}. Add a rule for {name} without it."
            hints.append((layout.get_logical_rule_contents(name), cause))
        else:
            for other, axes in written:
                if other not in known and (meant := _near(other, {name, root})):
                    hints.append(
                        (axes, f"no rule is for {name}, and {other} is not a logical axis. Did you mean {meant}?")
                    )
            if root == "embed":
                advice = "no rule is for embed. Add one, or write [embed, []] if replication is meant."
                hints += [
                    (axes, advice)
                    for other, axes in written
                    if other in ("q_lora", "kv_lora") or other.startswith("embed")
                ]
        for wanted, cause in hints:
            if missed := tuple(
                axis for axis in layout.splitting(wanted) if all(axis not in used for used in tensor.spec)
            ):
                yield missed, cause
