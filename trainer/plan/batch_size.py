"""Fits the batch to the devices and the microbatches. Hosts need not divide it: several may hold the same rows."""

import math

from llmtrain.models.parallel.sharding import LOGITS, MOE_TOKENS, RESIDUAL, expert_axes
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError
from llmtrain.presets.layout import Layout
from llmtrain.presets.schema import Config

DEFAULT_BATCH_SIZE = 16


def batch_shards(config: Config, layout: Layout) -> int:
    """The number of rows that a layer needs in order to give each of its shards one."""
    axes = [layout.get_logical_rule_contents(RESIDUAL[0])]
    if config.model.moe:
        axes += [layout.get_logical_rule_contents(MOE_TOKENS[0]), expert_axes(layout).batch]
    return math.lcm(*map(layout.get_mesh_axes_size, axes))


def fit_batch(config: Config, layout: Layout, least: int = DEFAULT_BATCH_SIZE) -> int:
    """The given batch size if it divides; without one, the smallest from `least` up that does."""
    train, outer = config.train, layout.outside_the_pipeline()
    shards = math.lcm(batch_shards(config, outer), layout.get_mesh_axes_size(outer.spec(LOGITS)[0]))
    needs = {  # from a reason to the number that the batch size must be a multiple of
        f"{shards} batch shards x train.grad_accum={train.grad_accum}": shards * train.grad_accum,
        "the devices in data_sharding": layout.get_mesh_axes_size(layout.data_axes),
    }
    if layout.stage_axes and (count := config.pipeline.microbatches):
        shards = batch_shards(config, layout.inside_a_stage())
        reason = f"{shards} batch shards x pipeline.microbatches={count} x train.grad_accum={train.grad_accum}"
        needs[reason] = shards * count * train.grad_accum
    unit = math.lcm(*needs.values())
    fitted = ceil_div(train.batch_size or least, unit) * unit
    for reason, multiple in needs.items():
        if train.batch_size and train.batch_size % multiple:
            raise UserError(
                f"train.batch_size={train.batch_size} is not a multiple of {multiple} ({reason}). "
                f"Try train.batch_size={fitted}; a resumed run keeps its batch, and needs fewer of those instead."
            )
    return fitted
