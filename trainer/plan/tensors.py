"""How a plan shards each weight and main activation."""

import math
from typing import TYPE_CHECKING, Any

from llmtrain.models.parallel.sharding import LOGITS, Tensor, layer_activations
from llmtrain.models.pattern import stacks_of
from llmtrain.presets.layout import Layout
from llmtrain.presets.rules import MeshAxes, without
from llmtrain.trainer.plan.plan import Plan

if TYPE_CHECKING:
    from llmtrain.models.weights import Weights


def describe_weights(plan: Plan, described: "Weights") -> list[Tensor]:
    """In a pipeline, a stack's leading dimension counts slots, empty ones included."""
    tensors = []
    for name, weight in described.items():
        shape = weight.shape
        if plan.schedule and "layers" in weight.logical:
            shape = len(plan.schedule.block_in_slot()), *shape[1:]
        tensors.append(Tensor(name, shape, weight.logical, plan.layout.spec(weight.logical), weight.itemsize))
    return tensors


def describe_activations(plan: Plan) -> list[Tensor]:
    """Each kind of layer's activations for one microbatch. The logits come last, and exist only a chunk at a time."""
    model, train, schedule = plan.config.model, plan.config.train, plan.schedule
    rows, outside = train.rows // train.grad_accum, plan.layout.outside_the_pipeline()
    tensors = []
    for stack in stacks_of(model):
        stack_rows, layout = rows, outside
        if schedule and schedule.stack == stack.name:
            stack_rows, layout = rows // schedule.microbatches, plan.layout.inside_a_stage()
        for kind in stack.pattern:
            tensors += layer_activations(plan.config, kind, stack_rows, layout)
    logits_shape = rows, train.seq_len, model.vocab_size or 0
    return [*tensors, Tensor("logits", logits_shape, LOGITS, outside.spec(LOGITS), itemsize=4)]


def splitting_axes(tensor: Tensor) -> MeshAxes:
    """The mesh axes that split any of the tensor's dimensions."""
    return tuple(axis for axes in tensor.spec for axis in axes)


def shard_shape(tensor: Tensor, layout: Layout) -> tuple[int, ...]:
    return tuple(size // layout.get_mesh_axes_size(axes) for size, axes in zip(tensor.shape, tensor.spec, strict=True))


def shard_bytes(tensor: Tensor, layout: Layout) -> int:
    return tensor.itemsize * math.prod(shard_shape(tensor, layout))


def replicated_tensors(plan: Plan, described: "Weights") -> list[dict[str, Any]]:
    """The weights and layers' activations of which several devices hold the same part, largest on a device first."""
    layout = plan.layout
    all_axes = layout.splitting(dict(layout.mesh))
    inside_a_stage = without(all_axes, layout.stage_axes)  # each stage works on activations of its own
    *activations, _logits = describe_activations(plan)
    found: list[dict[str, Any]] = []
    for tensors, among in ((describe_weights(plan, described), all_axes), (activations, inside_a_stage)):
        for tensor in tensors:
            if axes := without(among, splitting_axes(tensor)):
                copies, size = layout.get_mesh_axes_size(axes), shard_bytes(tensor, layout)
                found.append({"name": tensor.name, "axes": axes, "copies": copies, "bytes_per_device": size})
    return sorted(found, key=lambda each: -each["bytes_per_device"])


def unused_rules(plan: Plan, tensors: list[Tensor]) -> list[tuple[str, MeshAxes]]:
    """The written rules that decide no dimension of any tensor, neither directly nor through a rule that inherits."""
    used = {rule.written for tensor in tensors for rule in plan.layout.winning_rules(tensor.logical) if rule}
    return [rule for index, rule in enumerate(plan.config.logical_axis_rules) if index not in used]
