"""Which blocks each pipeline stage holds, and when each microbatch reaches them."""

from dataclasses import dataclass
from typing import Any

from llmtrain.models.pattern import pipelined_stack
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import ModelConfig, PipelineConfig

EMPTY = -1  # in place of a block's number
IDLE_MARGIN = 0.03


@dataclass(frozen=True)
class Schedule:
    """A microbatch goes round the stages `repeats` times, and passes `depth` slots at each visit.

    Microbatches enter in groups of one a stage. One that leaves the last stage then finds the first stage free on
    the very next tick, so nothing waits in a buffer between laps.
    """

    stack: str
    blocks: int
    stages: int
    microbatches: int
    repeats: int

    @property
    def depth(self) -> int:
        return ceil_div(self.blocks, self.stages * self.repeats)

    @property
    def ticks(self) -> int:
        return self.exit_tick(self.microbatches - 1) + 1

    @property
    def idle_fraction(self) -> float:
        """The fraction of the stages' time that goes to the bubble and to empty slots."""
        return 1 - self.blocks * self.microbatches / (self.ticks * self.depth * self.stages)

    def exit_tick(self, microbatch: int) -> int:
        group, place = divmod(microbatch, self.stages)
        return (group + 1) * self.stages * self.repeats + place - 1

    def work_at(self, age: Any) -> tuple[Any, Any]:
        """The microbatch and the repeat that a stage works on, `age` ticks after its first. It takes arrays too."""
        lap, place = divmod(age, self.stages)  # a lap takes a group of microbatches once round the stages
        group, repeat = lap // self.repeats, lap % self.repeats
        return group * self.stages + place, repeat

    def slots(self) -> list[list[int]]:
        """For each stage, the block in each of its slots in order of use, or EMPTY."""
        each, extra = divmod(self.blocks, self.stages * self.repeats)
        by_stage: list[list[int]] = [[] for _ in range(self.stages)]
        for visit in range(self.stages * self.repeats):
            first = visit * each + min(visit, extra)
            count = each + 1 if visit < extra else each
            by_stage[visit % self.stages] += [*range(first, first + count), *[EMPTY] * (self.depth - count)]
        return by_stage

    def block_in_slot(self) -> list[int]:
        return [block for stage in self.slots() for block in stage]


def plan_schedule(model: ModelConfig, config: PipelineConfig, stages: int, rows: int) -> Schedule | None:
    """`rows` is the most microbatches that the batch can be cut into."""
    if stages == 1:
        return None
    stack = pipelined_stack(model)
    most_repeats = ceil_div(stack.blocks, stages)
    if config.repeats and config.repeats > most_repeats:
        raise UserError(
            f"pipeline.repeats={config.repeats} would leave whole laps empty: {stack.blocks} layers on {stages} "
            f"stages fill {most_repeats}. Lower it, or set it to null."
        )
    counts = [config.microbatches] if config.microbatches else [n for n in range(1, 8 * stages + 1) if rows % n == 0]
    repeats = [config.repeats] if config.repeats else range(1, most_repeats + 1)
    options = [Schedule(stack.name, stack.blocks, stages, count, repeat) for count in counts for repeat in repeats]
    # Each microbatch gathers the weights again and each repeat adds transfers, so take the fewest that come close.
    least_idle = min(option.idle_fraction for option in options)
    return next(option for option in options if option.idle_fraction <= least_idle + IDLE_MARGIN)
