"""Searches axis sizes, microbatches and rematerialisation for the fastest step that fits."""

import bisect
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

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
BEAM = 12  # how many of the best meshes have their neighbours tried
MOST_MESHES, MOST_LAYERS = 1200, 1024
AXIS_PENALTY = 0.0005  # of layouts that are about as fast, the one with fewer and earlier axes is the safer bet

Sizes = tuple[int, ...]  # one for each of the planner's axes


class Score(NamedTuple):
    """Lower is better. All candidates that fit have the same `memory`, so their time decides."""

    memory: float
    seconds: float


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
        self.alone = plan_without_data(alone, 1)  # the job on one device, which each candidate's plan is made from
        accumulation_steps = config.train.grad_accum if "train.grad_accum" in pinned else 1
        rows_per_device = accumulation_steps * ceil_div(DEFAULT_BATCH_SIZE, topology.devices)
        rows = config.train.batch_size or topology.devices * rows_per_device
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
        """The overrides that turn the given config into the candidate's."""
        config, given, schedule = candidate.plan.config, self.given, candidate.plan.schedule
        sizes = {axis: n for axis, n in config.parallelism.items() if n > 1 or given.parallelism.get(axis, 1) != 1}
        overrides = [f"parallelism.{axis}={size}" for axis, size in sizes.items()]
        overrides += [f"dcn_parallelism.{axis}={size}" for axis, size in config.dcn_parallelism.items()]
        if schedule:
            overrides.append(f"pipeline.microbatches={schedule.microbatches}")
        overrides += [f"train.{key}={getattr(config.train, key)}" for key in ("batch_size", "grad_accum", "remat")]
        return overrides

    def rank(self, count: int) -> list[Candidate]:
        """The best setting of each of the best meshes. Those that fit come first, by speed; the rest by memory."""
        if self.config.model.layers > MOST_LAYERS:
            raise UserError(f"The planner takes models of up to {MOST_LAYERS} layers. Set parallelism yourself.")
        fit_batch(_changed(self.config, {}, grad_accum=1), self.alone.layout)  # refuses a batch that no mesh can take
        usable = self._search(self._free_devices())
        # Meshes that only swap the sizes of two axes which act alike are one choice.
        ranked: dict[Sizes, Candidate] = {}
        for sizes, candidate in itertools.islice(usable.items(), 10 * count):
            if len(ranked) == count:
                break
            swapped = (other for other_sizes, other in ranked.items() if sorted(other_sizes) == sorted(sizes))
            is_twin = any(math.isclose(candidate.step_seconds, other.step_seconds, rel_tol=0.01) for other in swapped)
            if not is_twin and self._is_allowed(candidate):
                ranked[sizes] = candidate
        if not ranked:
            raise UserError(f"No mesh of {self.topology.devices} devices suits this job. For one: {self.refusal}")
        return list(ranked.values())

    def fits(self, candidate: Candidate) -> bool:
        return candidate.peak_bytes <= self.limit

    def _free_devices(self) -> int:
        """The product of the sizes that the search chooses, once the pinned axes and the slices have theirs."""
        rest = dict.fromkeys(self.axes[:1], -1)  # the first free axis takes all the devices that are left
        layout = resolve_layout(_changed(self.config, {"parallelism": self.fixed | rest}), self.topology.devices)
        return layout.devices // math.prod([*self.fixed.values(), *layout.slices])

    def _search(self, devices: int) -> dict[Sizes, Candidate]:
        """The usable meshes, best first.

        The search starts from every mesh of one or two axes, and moves prime factors between the axes of the best.
        """
        tried: dict[Sizes, Candidate | None] = {}
        usable: dict[Sizes, Candidate] = {}
        expanded: set[Sizes] = set()
        waiting = list(_seeds(devices, len(self.axes)))
        while waiting and len(tried) < MOST_MESHES:
            for sizes in waiting:
                if sizes not in tried and len(tried) < MOST_MESHES:
                    tried[sizes] = self._best_setting(sizes)
            scored = sorted((self._score(each), sizes, each) for sizes, each in tried.items() if each)
            usable = {sizes: candidate for _, sizes, candidate in scored}
            best = list(usable)[:BEAM] or list(tried)
            waiting = [near for sizes in best if sizes not in expanded for near in _neighbours(sizes)]
            expanded.update(best)
        return usable

    def _score(self, candidate: Candidate) -> Score:
        # Each axis in use costs 10, and 1 more for each axis before it in the mesh.
        complexity = sum(10 + place for place, (_, size) in enumerate(candidate.plan.layout.mesh) if size > 1)
        return Score(max(candidate.peak_bytes, self.limit), candidate.step_seconds * (1 + AXIS_PENALTY * complexity))

    def _distinct_axes(self) -> list[str]:
        """The axes to size: those that split something in this model, less those that only repeat an earlier one."""
        tensors = describe_weights(self.alone, self.weights) + describe_activations(self.alone)
        names = {name for tensor in tensors for name in tensor.logical}
        rules = [rule for rule in self.alone.layout.rules if rule.name in names]
        free = [axis for axis in self.config.mesh_axes if axis not in self.fixed]
        # An axis's role is the rules that name it. Of the axes with one role, the first is kept.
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
        fit_batch(config, layout)  # refuses a batch that this mesh does not divide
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
            first = best(remat, accumulation_steps[0])
            yield first
            if not self.fits(first):
                # Accumulating adds a sum of gradients. After that, more steps need less memory, so bisection works.
                first_fitting = bisect.bisect_left(
                    accumulation_steps, True, lo=1, key=lambda count: self.fits(best(remat, count))
                )
                yield best(remat, accumulation_steps[min(first_fitting, len(accumulation_steps) - 1)])

    def _schedules(self, stages: int, rows: int, given: int | None) -> list[Schedule | None]:
        """For each likely number of microbatches, the schedule that a run would derive."""
        if stages == 1:
            return [None]
        if given:
            counts = [given]
        else:
            counts = [count for count in _divisors(rows) if min(stages, rows) <= count <= 8 * stages] or [1]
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
    """Every mesh that uses at most two of the axes."""
    if axes < 2:
        yield (devices,) * axes
    for size in reversed(_divisors(devices)):  # the plainest first, in case there are too many to try
        for first, second in itertools.combinations(range(axes), 2):
            sizes = [1] * axes
            sizes[first], sizes[second] = size, devices // size
            yield tuple(sizes)


def _neighbours(sizes: Sizes) -> Iterator[Sizes]:
    """Every mesh that comes of moving one prime factor from one axis to another."""
    for source, target in itertools.permutations(range(len(sizes)), 2):
        primes = [divisor for divisor in _divisors(sizes[source]) if len(_divisors(divisor)) == 2]
        for prime in primes:
            moved = {source: sizes[source] // prime, target: sizes[target] * prime}
            yield tuple(moved.get(axis, size) for axis, size in enumerate(sizes))
