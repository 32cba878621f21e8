"""The peak memory of a step on one device, from the buffers that are alive together in XLA's GPU programs."""

from llmtrain.models.kernels.choice import ACCELERATOR_TILES
from llmtrain.models.parallel.schedule import Schedule
from llmtrain.presets.schema import Config
from llmtrain.trainer.planner.costs import VOCABULARY, Share


def held_layers(config: Config, schedule: Schedule | None) -> dict[str, int]:
    """How many of each share's weights a device holds."""
    staged = {schedule.stack: schedule.depth * schedule.repeats} if schedule else {}
    return {**config.model.stacks, VOCABULARY: 1, **staged}


def layer_runs(config: Config, schedule: Schedule | None) -> dict[str, tuple[int, float]]:
    """For one turn of train.grad_accum: how often a device runs each share, and on how many rows."""
    rows = config.train.rows / config.train.grad_accum
    runs = {part: (count, rows) for part, count in held_layers(config, None).items()}
    if schedule:
        runs[schedule.stack] = schedule.ticks * schedule.depth, rows / schedule.microbatches
    return runs


def estimate_memory(shares: dict[str, Share], config: Config, schedule: Schedule | None) -> int:
    """What lasts the whole step, and the most of the loss, a layer's or the embedding's gradient, and the update."""
    held, runs, itemsize = held_layers(config, schedule), layer_runs(config, schedule), config.train.itemsize
    stacks, vocabulary, rows = config.model.stacks, shares[VOCABULARY], runs[VOCABULARY][1]
    weights = gradients = 4 * sum(held[part] * share.stored for part, share in shares.items())
    lasting = weights + 4 * sum(held[part] * share.moments for part, share in shares.items())
    lasting += gradients * (config.train.grad_accum > 1)
    saved = sum(runs[part][0] * _kept(shares[part], runs[part][1], config) for part in stacks)
    passing = itemsize * rows * shares[schedule.stack].residual if schedule else 0  # every stage has all microbatches

    table = vocabulary.hidden * config.model.width
    logits = min(rows * vocabulary.tokens, ACCELERATOR_TILES.loss) * vocabulary.hidden
    loss = passing + (itemsize + 4) * (table + logits) + 3 * itemsize * rows * vocabulary.residual
    loss += itemsize * max(
        shares[part].gathered + runs[part][1] * shares[part].keys for part in stacks
    )  # fetched early
    backward = gradients + 3 * passing + max(_working(shares[part], runs[part][1], itemsize) for part in stacks)
    # With a single chunk of logits, XLA may put off the output layer's gradient until then.
    embedding = gradients + 2 * 4 * table + 4 * logits * (rows * vocabulary.tokens <= ACCELERATOR_TILES.loss)
    matrices = [max(held[part] * stored, whole) for part in stacks for stored, whole in shares[part].orthogonalized]
    update = gradients + 3 * 4 * max(matrices, default=0)
    return round(lasting + max(saved + loss, saved + backward, embedding, update))


def _kept(share: Share, rows: float, config: Config) -> float:
    """What one run of a layer leaves for the backward pass."""
    itemsize, remat = config.train.itemsize, config.train.remat
    routed_hidden = 0 if share.exchanged else share.routed_hidden  # the exchange keeps nothing
    routing = 3 * 4 * share.routing
    if remat == "full":
        return rows * (itemsize * share.residual + routing)
    if remat == "minimal":
        return rows * (itemsize * (share.residual + share.products + share.attended + 2 * routed_hidden) + routing)
    # The operands of every product, and the float32 steps of the gates.
    hidden, routed = share.hidden + routed_hidden, 0 if share.exchanged else share.routed
    operands = 5 * share.residual + share.queries + share.keys + share.attended + hidden + routed
    return itemsize * share.gathered + rows * (itemsize * operands + 4 * 5 * hidden + routing)


def _working(share: Share, rows: float, itemsize: int) -> float:
    """One layer's gathered weights and their float32 gradients, with its activations and some of their gradients."""
    numbers = share.products + share.attended + 2 * share.keys + share.hidden + 4 * share.residual
    numbers += (5 if share.exchanged else 4) * share.routed + 5 * share.routed_hidden
    # Once the activations are gone, the gradients are copied into the order in which they are scattered.
    # Those that leave the exchange's loop are converted and reordered in one go.
    copies = sum(size for (_, axes), size in share.scatters.items() if axes and not share.exchanged)
    return (itemsize + 4) * share.gathered + max(rows * itemsize * numbers, copies)
