"""The mesh's shape, and how the rules map a tensor's logical axes onto it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llmtrain.presets.errors import UserError, suggest
from llmtrain.presets.rules import BATCHES, MeshAxes, Rule, with_inherited, without
from llmtrain.presets.schema import Config

LogicalAxes = Sequence[str | None]
Spec = tuple[MeshAxes, ...]


class DeviceCountError(UserError):
    """The mesh's sizes do not multiply to the number of devices."""

    def __init__(self, message: str, config: Config, devices: int) -> None:
        self.fitting, self.fewest = _sizes_that_fit(config, devices), fewest_devices(config)
        super().__init__(f"{message} Choose sizes that multiply to {devices}, such as {' '.join(self.fitting)}.")


@dataclass(frozen=True)
class Layout:
    mesh: tuple[tuple[str, int], ...]
    rules: tuple[Rule, ...]
    data_sharding: MeshAxes = ()
    slices: tuple[int, ...] = ()  # for each mesh axis, the factor of its size that crosses slices

    @property
    def devices(self) -> int:
        return math.prod(size for _, size in self.mesh)

    @property
    def within_a_slice(self) -> dict[str, int]:
        return {axis: size // across for (axis, size), across in zip(self.mesh, self.slices, strict=True)}

    @property
    def data_axes(self) -> MeshAxes:
        """The axes over which hosts divide the rows of a batch."""
        return self.splitting(self.data_sharding)

    @property
    def stage_axes(self) -> MeshAxes:
        return self.get_logical_rule_contents("layers")

    def get_mesh_axes_size(self, axes: Iterable[str]) -> int:
        """The number of shards over `axes`. An axis that the mesh lacks counts as 1."""
        return math.prod([self._sizes.get(axis, 1) for axis in axes])

    def get_logical_rule_contents(self, name: str) -> MeshAxes:
        """The mesh axes that split a dimension called `name` when no other dimension competes."""
        return self.spec([name])[0]

    def splitting(self, axes: Iterable[str]) -> MeshAxes:
        return tuple(axis for axis in axes if self._sizes.get(axis, 1) > 1)

    def winning_rules(self, logical: LogicalAxes) -> list[Rule | None]:
        """For each dimension, the first of its rules whose axes no earlier rule has taken in this tensor."""
        winners: list[Rule | None] = [None] * len(logical)
        taken: set[str] = set()
        for rule in (rule for rule in self.rules if rule.name in logical):
            for dimension, name in enumerate(logical):
                if name == rule.name and not winners[dimension] and taken.isdisjoint(self.splitting(rule.axes)):
                    winners[dimension] = rule
                    taken.update(rule.axes)
        return winners

    def spec(self, logical: LogicalAxes) -> Spec:
        if (key := tuple(logical)) not in self._specs:
            self._specs[key] = tuple(self.splitting(rule.axes) if rule else () for rule in self.winning_rules(key))
        return self._specs[key]

    def without_axes(self, axes: MeshAxes) -> "Layout":
        return replace(self, rules=tuple(rule._replace(axes=without(rule.axes, axes)) for rule in self.rules))

    def inside_a_stage(self) -> "Layout":
        return self._inside

    def outside_the_pipeline(self) -> "Layout":
        """The stages would all repeat the work that is not pipelined, so they divide its batch.

        They come last, so that entering the pipeline is a plain gather. The rules keep their places, so that every
        other dimension gets the same axes as it does inside a stage.
        """
        return self._outside

    # The planner asks these of a thousand layouts, many times each.
    @cached_property
    def _sizes(self) -> dict[str, int]:
        return dict(self.mesh)

    @cached_property
    def _specs(self) -> dict[tuple[str | None, ...], Spec]:
        return {}

    @cached_property
    def _inside(self) -> "Layout":
        return self.without_axes(self.stage_axes) if self.stage_axes else self

    @cached_property
    def _outside(self) -> "Layout":
        rules, stage = (*self.inside_a_stage().rules, *(Rule(name, (), -1) for name in BATCHES)), self.stage_axes
        return replace(
            self, rules=tuple(rule._replace(axes=rule.axes + stage * (rule.name in BATCHES)) for rule in rules)
        )


def fewest_devices(config: Config) -> int:
    """The smallest mesh on which every size given is real. Beside other sizes, a -1 counts as 2."""
    sizes = [*config.parallelism.values(), *config.dcn_parallelism.values()]
    given = math.prod(size for size in sizes if size > 0)
    return given * 2 if given > 1 and -1 in sizes else given


def _sizes_that_fit(config: Config, devices: int) -> list[str]:
    """Overrides that shrink the given sizes until they divide the devices, and leave one axis to take the rest."""
    overrides = [f"dcn_parallelism.{axis}=1" for axis, size in config.dcn_parallelism.items() if size > 1]
    open_axis = next(
        (axis for axis, size in config.parallelism.items() if size == -1),
        _first_axis(config, "embed", "activation_batch"),
    )
    for axis, size in config.parallelism.items():
        if axis != open_axis:
            devices //= (fitted := math.gcd(size, devices))
            overrides += [f"parallelism.{axis}={fitted}"] * (fitted != size)
    # Widths seldom divide by an odd number, and a batch can be made to.
    if (odd := devices // (devices & -devices)) > 1 and (data := _first_axis(config, "activation_batch")) != open_axis:
        overrides += [f"parallelism.{data}={odd}"] * (data not in config.parallelism)
    return overrides + [f"parallelism.{open_axis}=-1"] * (config.parallelism.get(open_axis, -1) != -1)


def _first_axis(config: Config, *names: str) -> str:
    first_rules = dict(reversed(config.logical_axis_rules))
    preferred = [axis for name in names for axis in first_rules.get(name, ())[:1]]
    return next(axis for axis in (*preferred, *config.mesh_axes) if axis in config.mesh_axes)


def resolve_layout(config: Config, devices: int) -> Layout:
    given = []
    for section in ("parallelism", "dcn_parallelism"):
        for axis, size in getattr(config, section).items():
            given.append(f"{section}.{axis}={size}")
            if size != 1 and axis not in config.mesh_axes:
                raise UserError(
                    f"{given[-1]} names an axis that is not in mesh_axes. {suggest(axis, config.mesh_axes)}"
                )
    within = {axis: config.parallelism.get(axis, 1) for axis in config.mesh_axes}
    slices = tuple(config.dcn_parallelism.get(axis, 1) for axis in config.mesh_axes)
    open_axes = [axis for axis, size in within.items() if size == -1]
    if len(open_axes) > 1 or any(size < 1 and size != -1 for size in within.values()):
        raise UserError(f"{' '.join(given)}: sizes must be 1 or more, and at most one may be -1.")

    # Without a -1, spare devices go to the axis that first shards the weights, or else the batch.
    if (
        config.parallelism.get(
            axis := open_axes[0] if open_axes else _first_axis(config, "embed", "activation_batch"), -1
        )
        == -1
    ):
        within[axis] = 1
        within[axis] = max(1, devices // (math.prod(within.values()) * math.prod(slices)))
    mesh = tuple((axis, size * across) for (axis, size), across in zip(within.items(), slices, strict=True))
    layout = Layout(mesh, with_inherited(config.logical_axis_rules), config.data_sharding[0], slices)
    if layout.devices != devices:
        sizes = " ".join(given) or "no sizes given"
        takes = f"a multiple of {layout.devices // within[axis]}" if open_axes else layout.devices
        raise DeviceCountError(f"The mesh ({sizes}) takes {takes} devices, not {devices}.", config, devices)
    length_axes = next((rule.axes for rule in layout.rules if rule.name == "activation_length"), ())
    if config.context_sharding and config.context_sharding not in length_axes:
        raise UserError(
            f"context_sharding={config.context_sharding} has no effect, because the rule for activation_length "
            "chooses the context axes. Add the axis to that rule."
        )
    return layout
