"""The learning-rate schedules that a run has followed. optimizer.py turns them into rates."""

from collections.abc import Sequence
from typing import NamedTuple

from llmtrain.presets.schema import Config


class RateSchedule(NamedTuple):
    after_step: int  # it takes over from the schedule before it after this step
    steps: int
    shape: str  # "cosine" or "wsd"
    peak: float
    warmup_steps: int
    decay_share: float
    final_ratio: float

    @classmethod
    def of(cls, config: Config, after_step: int = 0) -> "RateSchedule":
        optimizer = config.optimizer
        assert optimizer.learning_rate is not None and optimizer.warmup_steps is not None, "the plan derives both"
        return cls(
            after_step,
            config.train.total_steps,
            optimizer.schedule,
            optimizer.learning_rate,
            optimizer.warmup_steps,
            optimizer.decay_share,
            optimizer.final_ratio,
        )


def continued(before: Sequence[RateSchedule], new: RateSchedule) -> tuple[RateSchedule, ...]:
    """The schedules `before`, with `new` taking over from its step on.

    If the settings are unchanged, nothing is added, so a run that goes back to an older checkpoint repeats its rates.
    """

    def ends_with_new(schedules: Sequence[RateSchedule]) -> bool:
        return bool(schedules) and schedules[-1]._replace(after_step=new.after_step) == new

    if ends_with_new(before):
        return tuple(before)
    followed = tuple(schedule for schedule in before if schedule.after_step < new.after_step)
    return followed if ends_with_new(followed) else (*followed, new)
