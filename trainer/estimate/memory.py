"""The peak memory of a step on one device, from the buffers that are alive together in XLA's GPU programs."""

from llmtrain.models.kernels.choice import ACCELERATOR_TILES
from llmtrain.models.schedule import Schedule
from llmtrain.presets.schema import Config
from llmtrain.trainer.estimate.shares import VOCABULARY, Share, itemsize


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
    return round(sum(memory_parts(shares, config, schedule).values()))


def memory_parts(shares: dict[str, Share], config: Config, schedule: Schedule | None) -> dict[str, float]:
    held, runs, narrow = held_layers(config, schedule), layer_runs(config, schedule), itemsize(config)
    stacks = config.model.stacks
    weights = 4 * sum(held[part] * share.stored for part, share in shares.items())
    state = weights + 4 * sum(held[part] * share.moments for part, share in shares.items())
    kept = sum(runs[part][0] * _kept(shares[part], runs[part][1], config) for part in stacks)
    if schedule:
        kept += 3 * narrow * shares[schedule.stack].residual * runs[VOCABULARY][1]
    always = weights * (config.train.grad_accum > 1) + 4 * sum(held[part] * shares[part].transposed for part in stacks)
    vocabulary = shares[VOCABULARY]
    table = vocabulary.hidden * config.model.width
    chunk = min(vocabulary.tokens * runs[VOCABULARY][1], ACCELERATOR_TILES.loss)
    loss = (narrow + 4) * table + (4 + narrow) * chunk * vocabulary.hidden
    layer = max(_working(shares[part], runs[part][1], narrow) for part in stacks)
    return {"state": state, "kept": kept, "always": always, "phase": max(loss, weights + 4 * table + layer)}


def _kept(share: Share, rows: float, config: Config) -> float:
    narrow, remat = itemsize(config), config.train.remat
    numbers = share.residual
    if remat != "full":
        numbers += share.products + share.attended + 2 * share.routed_hidden * (not share.exchanged)
    return rows * (narrow * numbers + 12 * share.routing)


def _working(share: Share, rows: float, narrow: int) -> float:
    numbers = share.products + share.attended + 3 * share.hidden + 4 * share.residual + 3 * share.routed
    return (narrow + 4) * share.gathered + rows * narrow * numbers
