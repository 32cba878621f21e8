"""The peak memory of a step on one device, from the buffers that are alive together in XLA's GPU programs.

The small whole factors count copies of an array that were seen in compiled programs. docs/planning.md gives the error.
"""

from typing import NamedTuple

from llmtrain.models.kernels.choice import ACCELERATOR_TILES
from llmtrain.models.parallel.schedule import Schedule
from llmtrain.models.pattern import stacks_of
from llmtrain.presets.schema import Config
from llmtrain.trainer.planner.costs import FLOAT32, OUTER, Cost, Costs


class Work(NamedTuple):
    """What a device does with one part of the model, for one of the train.grad_accum microbatches."""

    held: int  # copies of the part's weights
    runs: int
    rows: float  # of the global batch, in each run


def device_work(config: Config, schedule: Schedule | None) -> dict[str, Work]:
    rows = config.train.rows / config.train.grad_accum
    work = {stack.name: Work(stack.blocks, stack.blocks, rows) for stack in stacks_of(config.model)}
    if schedule:
        held, runs = schedule.depth * schedule.repeats, schedule.depth * schedule.ticks
        work[schedule.stack] = Work(held, runs, rows / schedule.microbatches)
    return work | {OUTER: Work(1, 1, rows)}


def state_bytes(costs: Costs, work: dict[str, Work]) -> int:
    """The weights and the optimizer's moments."""
    return sum(work[part].held * (cost.weight_bytes + FLOAT32 * cost.moments) for part, cost in costs.items())


def estimate_memory(costs: Costs, config: Config, schedule: Schedule | None) -> int:
    """What lasts the whole step, plus the most that is needed at any of four moments."""
    work, itemsize = device_work(config, schedule), config.train.itemsize
    outer, rows = costs[OUTER], work[OUTER].rows
    stacks = [(cost, work[part]) for part, cost in costs.items() if part != OUTER]
    gradients = FLOAT32 * sum(work[part].held * cost.trained for part, cost in costs.items())
    lasting = state_bytes(costs, work) + (gradients if config.train.grad_accum > 1 else 0)
    kept = sum(own.runs * _kept_for_backward(cost, own.rows, config) for cost, own in stacks)
    # Every stage has the residual stream of all microbatches.
    pipeline_buffer = itemsize * rows * costs[schedule.stack].residual if schedule else 0

    output_layer = outer.vocabulary * config.model.width
    logits = min(rows * outer.tokens, ACCELERATOR_TILES.loss) * outer.vocabulary
    prefetched = itemsize * max(cost.gathered + own.rows * cost.keys for cost, own in stacks)
    in_the_loss = (itemsize + FLOAT32) * (output_layer + logits) + 3 * itemsize * rows * outer.residual
    in_the_loss += kept + pipeline_buffer + prefetched

    largest_block = max(_backward_of_a_block(cost, own.rows, itemsize) for cost, own in stacks)
    in_a_block = kept + gradients + 3 * pipeline_buffer + largest_block

    in_the_embedding = gradients + 2 * FLOAT32 * output_layer
    if rows * outer.tokens <= ACCELERATOR_TILES.loss:  # with one chunk, XLA may put off the output layer's gradient
        in_the_embedding += FLOAT32 * logits

    muon = [max(own.held * sizes.shard, sizes.whole_matrix) for cost, own in stacks for sizes in cost.orthogonalized]
    in_the_update = gradients + 3 * FLOAT32 * max(muon, default=0)
    return round(lasting + max(in_the_loss, in_a_block, in_the_embedding, in_the_update))


def _kept_for_backward(cost: Cost, rows: float, config: Config) -> float:
    """The bytes that one run of a block leaves for the backward pass."""
    itemsize, remat = config.train.itemsize, config.train.remat
    # The exchange keeps nothing, and recomputes these in its backward pass.
    routed, routed_hidden = (0, 0) if cost.is_exchanged else (cost.routed, cost.routed_hidden)
    routing = 3 * 4 * cost.choices  # the experts, and the sorting in both directions, as int32
    if remat == "full":
        return rows * (itemsize * cost.residual + routing)
    if remat == "minimal":
        return rows * (itemsize * (cost.residual + cost.products + cost.attended + 2 * routed_hidden) + routing)
    # Without rematerialisation: the operands of every product, and the float32 steps of SwiGLU.
    hidden = cost.hidden + routed_hidden
    operands = 5 * cost.residual + cost.queries + cost.keys + cost.attended + hidden + routed
    return itemsize * cost.gathered + rows * (itemsize * operands + 5 * FLOAT32 * hidden + routing)


def _backward_of_a_block(cost: Cost, rows: float, itemsize: int) -> float:
    """The bytes of its gathered weights and their float32 gradients, with its activations and some of theirs."""
    activations = cost.products + cost.attended + 2 * cost.keys + cost.hidden + 4 * cost.residual
    activations += (5 if cost.is_exchanged else 4) * cost.routed + 5 * cost.routed_hidden
    # Once the activations are gone, the gradients are copied into the order in which they are scattered.
    # Those that leave the exchange's loop are converted and reordered in one go, and need no copy.
    copies = 0 if cost.is_exchanged else sum(size for (_, axes), size in cost.scatters.items() if axes)
    return (itemsize + FLOAT32) * cost.gathered + max(rows * itemsize * activations, copies)
