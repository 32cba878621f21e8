"""How a plan shards each weight and main activation."""

import math
from typing import Any

from llmtrain.models.parallel.sharding import LOGITS, Tensor, layer_activations
from llmtrain.presets.layout import Layout
from llmtrain.presets.rules import MeshAxes, without
from llmtrain.trainer.plan.plan import Plan


def describe_weights(plan: Plan, variables: dict[str, Any]) -> list[Tensor]:
    """In a pipeline, a stack's leading dimension counts slots, empty ones included."""

    def shape(variable: Any) -> tuple[int, ...]:
        if (schedule := plan.schedule) and "layers" in variable.logical:
            return len(schedule.layer_in_slot()), *variable.shape[1:]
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


def replicated_tensors(plan: Plan, variables: dict[str, Any]) -> list[dict[str, Any]]:
    """The weights and layers' activations of which several devices hold the same part, largest on a device first."""
    layout, itemsize = plan.layout, plan.config.train.itemsize
    mesh = layout.splitting(dict(layout.mesh))
    weights = [(tensor, 4, mesh) for tensor in describe_weights(plan, variables)]
    # Each stage works on activations of its own.
    activations = [(tensor, itemsize, without(mesh, layout.stage_axes)) for tensor in describe_activations(plan)[:-1]]
    found: list[dict[str, Any]] = [
        {
            "name": tensor.name,
            "axes": axes,
            "copies": layout.get_mesh_axes_size(axes),
            "bytes_per_device": itemsize * math.prod(shard_shape(tensor, layout)),
        }
        for tensor, itemsize, among in weights + activations
        if (axes := without(among, sum(tensor.spec, ())))
    ]
    return sorted(found, key=lambda each: -each["bytes_per_device"])


def unused_rules(plan: Plan, tensors: list[Tensor]) -> list[tuple[str, MeshAxes]]:
    """The written rules that decide no dimension of any tensor, neither themselves nor through an heir."""
    used = {rule.written for tensor in tensors for rule in plan.layout.winning_rules(tensor.logical) if rule}
    return [rule for index, rule in enumerate(plan.config.logical_axis_rules) if index not in used]
