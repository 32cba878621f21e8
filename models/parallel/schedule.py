"""Which layers each pipeline stage holds, and when each microbatch reaches them."""

from dataclasses import dataclass
from typing import Any

from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import ModelConfig, PipelineConfig

EMPTY = -1


def staged_stack(model: ModelConfig) -> str:
    """Only the larger stack is pipelined. The other, such as DeepSeek's 3 dense layers, could not fill the stages."""
    return "moe_layers" if 2 * model.moe_layers >= model.layers else "dense_layers"


@dataclass(frozen=True)
class Schedule:
    """A microbatch goes round the stages `repeats` times, and passes `depth` slots at each visit.

    Microbatches enter in groups of one a stage. One that leaves the last stage then finds the first stage free on
    the very next tick, so nothing waits in a buffer between rounds.
    """

    stack: str
    layers: int
    stages: int
    microbatches: int
    repeats: int

    @property
    def depth(self) -> int:
        return -(-self.layers // (self.stages * self.repeats))

    @property
    def ticks(self) -> int:
        return self.exit_tick(self.microbatches - 1) + 1

    @property
    def idle_share(self) -> float:
        """The share of the stages' time that goes to the bubble and to empty slots."""
        return 1 - self.layers * self.microbatches / (self.ticks * self.depth * self.stages)

    def exit_tick(self, microbatch: int) -> int:
        group, place = divmod(microbatch, self.stages)
        return (group + 1) * self.stages * self.repeats + place - 1

    def work_at(self, age: Any) -> tuple[Any, Any]:
        """The microbatch and the repeat that a stage works on, `age` ticks after its first."""
        round_, place = divmod(age, self.stages)
        return round_ // self.repeats * self.stages + place, round_ % self.repeats

    def slots(self) -> list[list[int]]:
        """For each stage, the layer in each of its slots in order of use, or EMPTY."""
        each, extra = divmod(self.layers, self.stages * self.repeats)
        by_stage: list[list[int]] = [[] for _ in range(self.stages)]
        for visit in range(self.stages * self.repeats):
            first, count = visit * each + min(visit, extra), each + (visit < extra)
            by_stage[visit % self.stages] += [*range(first, first + count), *[EMPTY] * (self.depth - count)]
        return by_stage

    def layer_in_slot(self) -> list[int]:
        return [layer for stage in self.slots() for layer in stage]


def plan_schedule(model: ModelConfig, config: PipelineConfig, stages: int, rows: int) -> Schedule | None:
    """`rows` is the most microbatches that the batch can be cut into."""
    if stages == 1:
        return None
    stack = staged_stack(model)
    layers = model.stacks[stack]
    most_repeats = -(-layers // stages)
    if config.repeats and config.repeats > most_repeats:
        raise UserError(
            f"pipeline.repeats={config.repeats} would leave whole rounds empty: {layers} layers on {stages} stages "
            f"fill {most_repeats}. Lower it, or set it to null."
        )
    counts = [config.microbatches] if config.microbatches else [n for n in range(1, 8 * stages + 1) if rows % n == 0]
    repeats = [config.repeats] if config.repeats else range(1, most_repeats + 1)
    options = [Schedule(stack, layers, stages, count, repeat) for count in counts for repeat in repeats]
    # Each microbatch gathers the weights again and each repeat adds transfers, so take the fewest that come close.
    least_idle = min(option.idle_share for option in options)
    return next(option for option in options if option.idle_share <= least_idle + 0.03)
