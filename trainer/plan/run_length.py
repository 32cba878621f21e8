"""How many steps a run takes, and how often it goes over each source."""

import math
from typing import NamedTuple

from llmtrain.data.corpus import Corpus
from llmtrain.data.sharding import Cuts, steps_for_epochs
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import Config
from llmtrain.trainer.store.record import Origin

DEFAULT_STEPS = 300
MAX_STEPS = 2**31 - 1


class RunLength(NamedTuple):
    steps: int  # of the schedule
    last_step: int  # the latest step that may be trained; with data.epochs, the data may last beyond `steps`
    epoch_steps: int | None  # what data.epochs needs
    given_steps: int | None  # train.steps as the user set it

    @property
    def ends_with_data(self) -> bool:
        return self.epoch_steps is not None and self.epoch_steps <= self.last_step


def run_length(config: Config, cuts: Cuts, origin: Origin, fit_to_epochs: bool = True) -> RunLength:
    """train.steps, or else train.tokens, sets a limit. data.epochs sets the steps unless that limit is lower."""
    train, epochs = config.train, config.data.epochs

    def steps_with(more_tokens: int) -> int:
        return origin.step + ceil_div(max(more_tokens, 0), train.rows * train.seq_len)

    limit = train.steps
    if not limit and train.tokens:
        limit = steps_with(train.tokens - origin.tokens)
    if not epochs or not cuts:
        epoch_steps = None
    elif origin.step:
        source_tokens = [source_cuts[-1] for source_cuts in cuts]
        left = (epochs * tokens - trained for tokens, trained in zip(source_tokens, origin.trained, strict=True))
        epoch_steps = steps_with(sum(max(tokens, 0) for tokens in left))
    else:
        epoch_steps = steps_for_epochs(cuts, epochs, train.seq_len)
    steps = limit or epoch_steps or DEFAULT_STEPS
    if epoch_steps and fit_to_epochs:
        steps = min(steps, epoch_steps)
    if steps > MAX_STEPS:
        raise UserError(
            f"The run would take {steps:,} steps, and the limit is {MAX_STEPS:,}. "
            "Lower train.tokens or data.epochs, or raise train.batch_size."
        )
    last_step = limit or (MAX_STEPS if epoch_steps else steps)
    return RunLength(steps, last_step, epoch_steps, train.steps)


def planned_tokens(config: Config, corpus: Corpus, origin: Origin) -> list[int]:
    """The tokens that the run will have taken from each source.

    With data.epochs, the other sources fill in for one that has ended, so sources are visited in the order they end.
    """
    train, epochs, sources = config.train, config.data.epochs or math.inf, corpus.sources
    planned = list(origin.trained) or [0] * len(sources)
    available = [max(epochs * source.tokens - taken, 0) for source, taken in zip(sources, planned, strict=True)]
    tokens_left = max(train.total_steps - origin.step, 0) * train.rows * train.seq_len
    weight_left = sum(source.weight for source in sources)
    for number in sorted(range(len(sources)), key=lambda number: available[number] / sources[number].weight):
        weight = sources[number].weight
        tokens = round(min(tokens_left * weight / weight_left, available[number]))
        planned[number] += tokens
        tokens_left -= tokens
        weight_left = max(weight_left - weight, math.ulp(0))  # rounding must not leave 0 to divide by
    return planned
