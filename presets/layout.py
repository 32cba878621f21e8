"""The mesh's shape, and the rules that map a tensor's logical axes onto it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llmtrain.presets.errors import UserError, suggest
from llmtrain.presets.schema import Config

MeshAxes = tuple[str, ...]
LogicalAxes = Sequence[str | None]


@dataclass(frozen=True)
class Layout:
    mesh: tuple[tuple[str, int], ...]
    rules: tuple[tuple[str, MeshAxes], ...]
    data_axes: MeshAxes  # the axes over which hosts divide the rows of a batch

    @property
    def devices(self) -> int:
        return math.prod(size for _, size in self.mesh)

    def get_mesh_axes_size(self, axes: Iterable[str]) -> int:
        """The number of shards over `axes`. An axis that the mesh lacks counts as 1."""
        return math.prod(dict(self.mesh).get(axis, 1) for axis in axes)

    def get_logical_rule_contents(self, name: str | None, taken: Iterable[str] = ()) -> MeshAxes:
        """The mesh axes of the first rule for `name` that uses none of the `taken` axes."""
        used = set(taken)
        return next((axes for logical, axes in self.rules if logical == name and used.isdisjoint(axes)), ())

    def spec(self, logical: LogicalAxes) -> tuple[MeshAxes, ...]:
        """Mesh axes for each dimension. Where two dimensions want one axis, the earlier rule has it."""
        chosen: dict[int, MeshAxes] = {}
        for name, axes in self.rules:
            waiting = [index for index, wanted in enumerate(logical) if wanted == name and index not in chosen]
            if waiting and not any(set(axes) & set(taken) for taken in chosen.values()):
                chosen[waiting[0]] = axes
        return tuple(chosen.get(index, ()) for index in range(len(logical)))

    def shard_shape(self, tensor: str, shape: Sequence[int], logical: LogicalAxes) -> tuple[int, ...]:
        """The part of a tensor that one device holds. Refuses a dimension that does not divide."""
        sizes = []
        for size, name, axes in zip(shape, logical, self.spec(logical), strict=True):
            shards = self.get_mesh_axes_size(axes)
            if size % shards:
                raise UserError(
                    f"{tensor} has {size} along {name}/{'+'.join(axes)}, which does not divide into {shards} shards. "
                    f"Make it a multiple of {shards}, or change the mesh."
                )
            sizes.append(size // shards)
        return tuple(sizes)


def resolve_layout(config: Config, devices: int) -> Layout:
    _check_axis_names(config)
    data_axes = config.data_sharding[0] if config.data_sharding else ()
    unsized = Layout((), config.logical_axis_rules, data_axes)
    sizes = {axis: config.parallelism.get(axis, 1) for axis in config.mesh_axes}
    given = " ".join(f"parallelism.{axis}={size}" for axis, size in config.parallelism.items())
    open_axes = [axis for axis, size in sizes.items() if size == -1]
    if len(open_axes) > 1 or any(size < 1 and size != -1 for size in sizes.values()):
        raise UserError(f"{given}: sizes must be 1 or more, and at most one may be -1.")
    # Without a -1, spare devices go to an axis that shards the weights, or else to one that shards the batch.
    open_axes += [
        axis for axis in (*unsized.get_logical_rule_contents("embed"), *data_axes) if axis not in config.parallelism
    ]
    if open_axes:
        others = math.prod(size for axis, size in sizes.items() if axis != open_axes[0])
        sizes[open_axes[0]] = max(1, devices // others)
    if (needed := math.prod(sizes.values())) != devices:
        raise UserError(
            f"The mesh ({given or 'no sizes given'}) takes {needed} devices, not the {devices} here. "
            f"Choose sizes that multiply to {devices}, or simulate with --devices {needed}."
        )
    return Layout(tuple(sizes.items()), unsized.rules, data_axes)


def _check_axis_names(config: Config) -> None:
    if not config.mesh_axes or len(config.data_sharding) > 1:
        raise UserError("A mesh needs at least one axis, and data_sharding one list of axes, as in [[data, fsdp]].")
    uses = [
        ("mesh_axes", config.mesh_axes),
        ("parallelism", tuple(config.parallelism)),
        *(("data_sharding", axes) for axes in config.data_sharding),
        *((f"The rule for {name}", axes) for name, axes in config.logical_axis_rules),
    ]
    for place, axes in uses:
        if len(set(axes)) < len(axes):
            raise UserError(f"{place} names an axis twice: {', '.join(axes)}. Remove one.")
        for axis in axes:
            if axis not in config.mesh_axes:
                raise UserError(f"{place} names {axis}, which is not in mesh_axes. {suggest(axis, config.mesh_axes)}")
