"""The mesh's shape, and how the rules map a tensor's logical axes onto it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llmtrain.presets.errors import UserError, suggest
from llmtrain.presets.rules import BATCHES, NOT_WRITTEN, MeshAxes, Rule, with_inherited, without
from llmtrain.presets.schema import Config

LogicalAxes = Sequence[str | None]
Spec = tuple[MeshAxes, ...]  # for each dimension of a tensor, the mesh axes that split it


class DeviceCountError(UserError):
    """The mesh's sizes do not multiply to the number of devices."""

    def __init__(self, message: str, config: Config, devices: int) -> None:
        self.fitting, self.fewest = _sizes_that_fit(config, devices), fewest_devices(config)
        super().__init__(f"{message} Choose sizes that multiply to {devices}, such as {' '.join(self.fitting)}.")


@dataclass(frozen=True)
class Layout:
    mesh: tuple[tuple[str, int], ...]  # each axis's name and size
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
        (axes,) = self.spec([name])
        return axes

    def splitting(self, axes: Iterable[str]) -> MeshAxes:
        """Those of `axes` that really split something, because their size is above 1."""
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
        key = tuple(logical)
        if key not in self._specs:
            self._specs[key] = tuple(self.splitting(rule.axes) if rule else () for rule in self.winning_rules(key))
        return self._specs[key]

    def without_axes(self, axes: MeshAxes) -> "Layout":
        return replace(self, rules=tuple(rule._replace(axes=without(rule.axes, axes)) for rule in self.rules))

    def inside_a_stage(self) -> "Layout":
        """The layout within one pipeline stage, whose rules do not use the stage axes."""
        return self._inside

    def outside_the_pipeline(self) -> "Layout":
        """The layout for work that is not pipelined. The stage axes split its batch, or every stage would repeat it.

        They come last among the batch's axes, so that entering the pipeline is a plain gather. The rules keep their
        order, so that every other dimension gets the same axes as it does inside a stage.
        """
        return self._outside

    # These are cached because the planner queries a thousand layouts, many times each.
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
        fallbacks = [Rule(name, (), NOT_WRITTEN) for name in BATCHES]  # for a batch dimension that no rule splits
        rules = []
        for rule in (*self.inside_a_stage().rules, *fallbacks):
            rules.append(rule._replace(axes=rule.axes + self.stage_axes) if rule.name in BATCHES else rule)
        return replace(self, rules=tuple(rules))


def fewest_devices(config: Config) -> int:
    """The fewest devices that the given sizes need. Beside other sizes, a -1 counts as 2 so that its axis is used."""
    sizes = [*config.parallelism.values(), *config.dcn_parallelism.values()]
    given = math.prod(size for size in sizes if size > 0)
    return given * 2 if given > 1 and -1 in sizes else given


def _sizes_that_fit(config: Config, devices: int) -> list[str]:
    """Overrides that shrink the given sizes until they divide the devices, and leave one axis to take the rest."""
    overrides = [f"dcn_parallelism.{axis}=1" for axis, size in config.dcn_parallelism.items() if size > 1]
    open_axis = next((axis for axis, size in config.parallelism.items() if size == -1), _default_open_axis(config))
    devices_left = devices
    for axis, size in config.parallelism.items():
        if axis == open_axis:
            continue
        fitted = math.gcd(size, devices_left)
        devices_left //= fitted
        if fitted != size:
            overrides.append(f"parallelism.{axis}={fitted}")
    # An odd factor goes to the batch axis: widths seldom divide by one, but the batch can be chosen to.
    odd_factor = devices_left
    while odd_factor > 1 and odd_factor % 2 == 0:
        odd_factor //= 2
    batch_axis = _first_axis(config, "activation_batch")
    if odd_factor > 1 and batch_axis != open_axis and batch_axis not in config.parallelism:
        overrides.append(f"parallelism.{batch_axis}={odd_factor}")
    if config.parallelism.get(open_axis, -1) != -1:
        overrides.append(f"parallelism.{open_axis}=-1")
    return overrides


def _default_open_axis(config: Config) -> str:
    """The axis that takes spare devices if no size is -1: the one that first shards the weights, or else the batch."""
    return _first_axis(config, "embed", "activation_batch")


def _first_axis(config: Config, *names: str) -> str:
    """The leading mesh axis in the first rule of one of these logical names, or else the mesh's first axis."""
    first_rules = dict(reversed(config.logical_axis_rules))  # reversed, so that a name's first rule wins
    for name in names:
        axes = first_rules.get(name, ())
        if axes and axes[0] in config.mesh_axes:
            return axes[0]
    return config.mesh_axes[0]


def resolve_layout(config: Config, devices: int) -> Layout:
    """Gives every mesh axis a size, so that the sizes multiply to `devices`."""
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

    open_axis = open_axes[0] if open_axes else _default_open_axis(config)
    if config.parallelism.get(open_axis, -1) == -1:  # it takes the spare devices, unless its size is given
        other_sizes = [size for axis, size in within.items() if axis != open_axis]
        within[open_axis] = max(1, devices // (math.prod(other_sizes) * math.prod(slices)))
    mesh = tuple((axis, size * across) for (axis, size), across in zip(within.items(), slices, strict=True))
    layout = Layout(mesh, with_inherited(config.logical_axis_rules), config.data_sharding[0], slices)
    if layout.devices != devices:
        sizes = " ".join(given) or "no sizes given"
        takes = f"a multiple of {layout.devices // within[open_axis]}" if open_axes else layout.devices
        raise DeviceCountError(f"The mesh ({sizes}) takes {takes} devices, not {devices}.", config, devices)
    length_axes = next((rule.axes for rule in layout.rules if rule.name == "activation_length"), ())
    if config.context_sharding and config.context_sharding not in length_axes:
        raise UserError(
            f"context_sharding={config.context_sharding} has no effect, because the rule for activation_length "
            "chooses the context axes. Add the axis to that rule."
        )
    return layout
