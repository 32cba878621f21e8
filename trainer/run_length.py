"""How many steps a run takes, and how often it goes over each source."""

import math
from typing import NamedTuple

from llmtrain.data.corpus import Corpus
from llmtrain.data.sharding import Cuts, ceil_div, steps_for_epochs
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import Config

DEFAULT_STEPS = 300
MAX_STEPS = 2**31 - 1


class RunLength(NamedTuple):
    steps: int  # of the schedule
    last_step: int  # up to this one, a run with data.epochs goes on until its data has ended, even past `steps`
    epoch_steps: int | None  # what data.epochs needs
    given_steps: int | None  # train.steps as the user set it

    @property
    def ends_with_data(self) -> bool:
        return self.epoch_steps is not None and self.epoch_steps <= self.last_step


def run_length(config: Config, cuts: Cuts, fit_to_epochs: bool = True) -> RunLength:
    """train.steps, or else train.tokens, sets a limit. data.epochs sets the steps unless that limit is lower."""
    train, epochs = config.train, config.data.epochs
    limit = train.steps or (train.tokens and ceil_div(train.tokens, train.rows * train.seq_len))
    epoch_steps = steps_for_epochs(cuts, epochs, train.seq_len) if epochs and cuts else None
    steps = limit or epoch_steps or DEFAULT_STEPS
    if epoch_steps and fit_to_epochs:
        steps = min(steps, epoch_steps)
    if steps > MAX_STEPS:
        raise UserError(
            f"The run would take {steps:,} steps, and the limit is {MAX_STEPS:,}. "
            "Lower train.tokens or data.epochs, or raise train.batch_size."
        )
    return RunLength(steps, limit or (MAX_STEPS if epoch_steps else steps), epoch_steps, train.steps)


def planned_tokens(config: Config, corpus: Corpus) -> list[int]:
    """What the run will take from each source. With data.epochs, the others fill in for one that has ended."""
    train, epochs, sources = config.train, config.data.epochs or math.inf, corpus.sources
    tokens_left, weight_left = train.total_steps * train.rows * train.seq_len, sum(each.weight for each in sources)
    planned = [0] * len(sources)
    for number in sorted(range(len(sources)), key=lambda number: sources[number].tokens / sources[number].weight):
        source = sources[number]
        planned[number] = round(min(tokens_left * source.weight / weight_left, epochs * source.tokens))
        tokens_left, weight_left = tokens_left - planned[number], max(weight_left - source.weight, math.ulp(0))
    return planned
