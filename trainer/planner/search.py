"""Searches axis sizes, microbatches and rematerialisation for the fastest step that fits."""

import bisect
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from llmtrain.models.decoder import Decoder
from llmtrain.models.parallel.schedule import Schedule, plan_schedule
from llmtrain.models.pattern import pipelined_stack
from llmtrain.models.weights import weights_of
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError
from llmtrain.presets.hardware import Topology
from llmtrain.presets.layout import resolve_layout
from llmtrain.presets.schema import Config
from llmtrain.trainer.plan.batch_size import DEFAULT_BATCH_SIZE, batch_shards, fit_batch
from llmtrain.trainer.plan.flops import flops_per_token
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.plan.sharding_check import check_division, check_sharding
from llmtrain.trainer.plan.tensors import describe_activations, describe_weights
from llmtrain.trainer.plan.without_data import plan_without_data
from llmtrain.trainer.planner.costs import Costs, device_costs
from llmtrain.trainer.planner.memory import estimate_memory
from llmtrain.trainer.planner.network import Network
from llmtrain.trainer.planner.step_time import step_seconds

MARGIN = 0.9  # of a device's capacity; the rest is for the memory model's error
BEAM = 12
MOST_MESHES, MOST_LAYERS = 1200, 1024
AXIS_PENALTY = 0.0005  # of layouts that are about as fast, the one with fewer and earlier axes is the safer bet

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    peak_bytes: int
    seconds: dict[str, float]  # by cause

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())


class Planner:
    """`pinned` are the keys to leave as the config has them. Without a batch size, each device gets one sequence."""

    def __init__(self, config: Config, topology: Topology, pinned: Collection[str] = ()) -> None:
        self.given, self.topology, self.pinned = config, topology, pinned
        self.limit = MARGIN * topology.chip.capacity
        alone = _changed(config, {"parallelism": {}, "dcn_parallelism": {}}, batch_size=None)
        self.alone = plan_without_data(alone, 1)
        accumulation_steps = config.train.grad_accum if "train.grad_accum" in pinned else 1
        rows_a_device = accumulation_steps * ceil_div(DEFAULT_BATCH_SIZE, topology.devices)
        rows = config.train.batch_size or topology.devices * rows_a_device
        slices = config.dcn_parallelism
        if topology.chip.torus and not slices and topology.nodes > 1:
            slices = {config.mesh_axes[0]: topology.nodes}
        self.config = _changed(self.alone.config, {"dcn_parallelism": slices}, batch_size=rows)
        self.weights = weights_of(Decoder(self.config.model))
        self.fixed = {axis: n for axis, n in config.parallelism.items() if n != -1 and f"parallelism.{axis}" in pinned}
        self.axes = self._distinct_axes()
        self.schedules = cache(self._schedules)
        self.refusal = ""  # why the first mesh that was refused could not be used

    def estimate(self, plan: Plan) -> Candidate:
        return self._estimate(plan, device_costs(plan.config, plan.layout, self.weights), self._network(plan))

    def model_flops(self) -> float:
        train = self.config.train
        return flops_per_token(self.config.model, self.weights, train.seq_len) * train.rows * train.seq_len

    def overrides(self, candidate: Candidate) -> list[str]:
        """What accumulation_steps the given config into the candidate's."""
        config, given, schedule = candidate.plan.config, self.given, candidate.plan.schedule
        sizes = {axis: n for axis, n in config.parallelism.items() if n > 1 or given.parallelism.get(axis, 1) != 1}
        return [
            *(f"parallelism.{axis}={size}" for axis, size in sizes.items()),
            *(f"dcn_parallelism.{axis}={size}" for axis, size in config.dcn_parallelism.items()),
            *([f"pipeline.microbatches={schedule.microbatches}"] if schedule else []),
            *(f"train.{key}={getattr(config.train, key)}" for key in ("batch_size", "grad_accum", "remat")),
        ]

    def rank(self, count: int) -> list[Candidate]:
        """The best setting of each of the best meshes. Those that fit come first, by speed; the rest by memory.

        The search starts from every mesh of one or two axes, and moves prime factors between the axes of the best.
        """
        if self.config.model.layers > MOST_LAYERS:
            raise UserError(f"The planner takes models of up to {MOST_LAYERS} layers. Set parallelism yourself.")
        fit_batch(_changed(self.config, {}, grad_accum=1), self.alone.layout)
        rest = dict.fromkeys(self.axes[:1], -1)
        layout = resolve_layout(_changed(self.config, {"parallelism": self.fixed | rest}), self.topology.devices)
        spare = layout.devices // math.prod([*self.fixed.values(), *layout.slices])
        found: dict[Sizes, Candidate | None] = {}
        usable: list[tuple[tuple[float, float], Sizes]] = []
        waiting, expanded = list(_seeds(spare, len(self.axes))), set[Sizes]()
        while waiting and len(found) < MOST_MESHES:
            for sizes in waiting:
                if sizes not in found and len(found) < MOST_MESHES:
                    found[sizes] = self._best_setting(sizes)
            usable = sorted((self._score(each), sizes) for sizes, each in found.items() if each)
            best = [sizes for _, sizes in usable[:BEAM]] or list(found)
            waiting = [near for sizes in best if sizes not in expanded for near in _neighbours(sizes)]
            expanded.update(best)
        # Meshes that only swap the sizes of two axes which act alike are one choice.
        ranked: dict[Sizes, Candidate] = {}
        for _, sizes in usable[: 10 * count]:
            if not (each := found[sizes]) or len(ranked) == count:
                break
            twins = (other.step_seconds for theirs, other in ranked.items() if sorted(theirs) == sorted(sizes))
            is_twin = any(math.isclose(each.step_seconds, twin, rel_tol=0.01) for twin in twins)
            if not is_twin and self._is_allowed(each):
                ranked[sizes] = each
        if not ranked:
            raise UserError(f"No mesh of {self.topology.devices} devices suits this job. For one: {self.refusal}")
        return list(ranked.values())

    def fits(self, candidate: Candidate) -> bool:
        return candidate.peak_bytes <= self.limit

    def _score(self, candidate: Candidate) -> tuple[float, float]:
        axes = sum(10 + place for place, (_, size) in enumerate(candidate.plan.layout.mesh) if size > 1)
        return max(candidate.peak_bytes, self.limit), candidate.step_seconds * (1 + AXIS_PENALTY * axes)

    def _distinct_axes(self) -> list[str]:
        """The axes to size: those that split something in this model, less those that only repeat an earlier one."""
        tensors = describe_weights(self.alone, self.weights) + describe_activations(self.alone)
        names = {name for tensor in tensors for name in tensor.logical}
        rules = [rule for rule in self.alone.layout.rules if rule.name in names]
        free = [axis for axis in self.config.mesh_axes if axis not in self.fixed]
        by_role = {tuple(axis in rule.axes for rule in rules): axis for axis in reversed(free)}
        useful = {axis for role, axis in by_role.items() if any(role)}
        return [axis for axis in free if axis in useful] or free[:1]

    def _best_setting(self, sizes: Sizes) -> Candidate | None:
        chosen = dict.fromkeys(self.config.mesh_axes, 1) | self.fixed | dict(zip(self.axes, sizes, strict=True))
        config = _changed(self.config, {"parallelism": chosen})
        try:
            plan = replace(self.alone, config=config, layout=resolve_layout(config, self.topology.devices))
            best = min(self._settings(plan), key=self._score)
            check_division(best.plan, describe_weights(best.plan, self.weights) + describe_activations(best.plan))
        except UserError as error:
            self.refusal = self.refusal or str(error)
            return None
        return best

    def _settings(self, plan: Plan) -> Iterator[Candidate]:
        """Each kind of rematerialisation, with the least accumulation that fits."""
        config, layout, train = plan.config, plan.layout, plan.config.train
        least = train.grad_accum if "train.grad_accum" in self.pinned else 1
        pipeline = config.pipeline
        if "pipeline.microbatches" not in self.pinned:
            pipeline = pipeline.model_copy(update={"microbatches": None})
        config = _changed(config, {"pipeline": pipeline}, grad_accum=least)
        fit_batch(config, layout)
        costs, network = device_costs(config, layout, self.weights), self._network(plan)
        rows = train.rows // batch_shards(config, layout.inside_a_stage())
        stages = layout.get_mesh_axes_size(layout.stage_axes)
        if stages > pipelined_stack(config.model).blocks:
            raise UserError(f"{stages} stages are more than the model has layers.")
        unit = fit_batch(_changed(config, {}, batch_size=None), layout, least=1)
        accumulation_steps = [least] if "train.grad_accum" in self.pinned else _divisors(train.rows // unit)

        def best(remat: str, count: int) -> Candidate:
            setting = _changed(config, {}, grad_accum=count, remat=remat)
            schedules = self.schedules(stages, rows // count, pipeline.microbatches)
            options = (
                self._estimate(replace(plan, config=setting, schedule=each), costs, network) for each in schedules
            )
            return min(options, key=self._score)

        for remat in [train.remat] if "train.remat" in self.pinned else ["minimal", "full"]:
            yield (first := best(remat, accumulation_steps[0]))
            if not self.fits(first):  # accumulating costs a sum of gradients; from 2 on, more steps save memory
                enough = bisect.bisect_left(
                    accumulation_steps, True, 1, key=lambda count: self.fits(best(remat, count))
                )
                yield best(remat, accumulation_steps[min(enough, len(accumulation_steps) - 1)])

    def _schedules(self, stages: int, rows: int, given: int | None) -> list[Schedule | None]:
        """For each likely number of microbatches, the schedule that a run would derive."""
        if stages == 1:
            return [None]
        counts = [given] if given else [n for n in _divisors(rows) if min(stages, rows) <= n <= 8 * stages] or [1]
        pipelines = (self.config.pipeline.model_copy(update={"microbatches": count}) for count in counts)
        return [plan_schedule(self.config.model, pipeline, stages, rows) for pipeline in pipelines]

    def _network(self, plan: Plan) -> Network:
        return Network(plan.layout, self.topology.chip)

    def _estimate(self, plan: Plan, costs: Costs, network: Network) -> Candidate:
        config, schedule = plan.config, plan.schedule
        return Candidate(plan, estimate_memory(costs, config, schedule), step_seconds(costs, config, schedule, network))

    def _is_allowed(self, candidate: Candidate) -> bool:
        try:
            check_sharding(candidate.plan, self.weights)
        except UserError as error:
            self.refusal = str(error)
            return False
        return True


def _changed(config: Config, sections: dict[str, Any], **train: Any) -> Config:
    return config.model_copy(update={**sections, "train": config.train.model_copy(update=train)})


@cache
def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _seeds(devices: int, axes: int) -> Iterator[Sizes]:
    if axes < 2:
        yield (devices,) * axes
    for size in reversed(_divisors(devices)):  # the plainest first, in case there are too many to try
        for first, second in itertools.combinations(range(axes), 2):
            yield tuple({first: size, second: devices // size}.get(axis, 1) for axis in range(axes))


def _neighbours(sizes: Sizes) -> Iterator[Sizes]:
    for source, target in itertools.permutations(range(len(sizes)), 2):
        for prime in (n for n in _divisors(sizes[source]) if len(_divisors(n)) == 2):
            moved = {source: sizes[source] // prime, target: sizes[target] * prime}
            yield tuple(moved.get(axis, size) for axis, size in enumerate(sizes))
