"""Chooses the devices and the mesh's sizes for a job that leaves them open. JAX loads only if it is needed."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llmtrain.presets.hardware import Topology, find_topology
from llmtrain.presets.layout import fewest_devices
from llmtrain.presets.preset_file import load_preset, shipped_presets
from llmtrain.presets.resolve import flatten, parse_override
from llmtrain.presets.schema import Config
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.plan.without_data import plan_without_data
from llmtrain.trainer.store.record import read_record
from llmtrain.trainer.store.run_folder import RunFolder

Note = Callable[[str], None]  # tells the user of a choice


class Sized(NamedTuple):
    config: Config
    devices: int
    device_kind: str | None  # None if the devices were not started


def size_for_machine(
    presets: Sequence[str], overrides: Sequence[str], devices: int | None, hosts: int, note: Note
) -> Sized:
    """For a number of `devices` without starting them, or else for those of this machine or job."""
    config = resolve_config(presets, overrides)
    if devices:
        return Sized(config, devices, None)
    from llmtrain.trainer.runtime.devices import local_devices

    devices, kind = local_devices(math.lcm(hosts, fewest_devices(config)))
    if kind == "cpu" and devices > hosts:
        note(f"This machine has no accelerator: simulating {devices} devices on its CPU.")
    if chosen := fitting_sizes(config, presets, overrides, find_topology(kind, devices), note):
        config = resolve_config(presets, [*overrides, *chosen])
    return Sized(config, devices, kind)


def given_keys(presets: Sequence[str], overrides: Sequence[str]) -> set[str]:
    """The keys that the user wrote, on the command line or in a file, as against those of shipped presets."""
    keys = {key for name in presets if name not in shipped_presets() for key, _ in flatten(load_preset(name))}
    return keys | {key for override in overrides for key, _ in flatten(parse_override(override))}


def fitting_sizes(
    config: Config, presets: Sequence[str], overrides: Sequence[str], topology: Topology | None, note: Note
) -> list[str]:
    """A shipped mesh preset's sizes suit its small model. Where they cannot hold the job, these overrides do."""
    if not topology or not config.parallelism:
        return []
    pinned = given_keys(presets, overrides)
    if any(key.partition(".")[0] == "parallelism" for key in pinned):
        return []
    if kept := _sizes_of_the_run(config, pinned, topology.devices):
        note(f"No sizes were given, so the run keeps its own: {' '.join(kept)}")
        return kept

    from llmtrain.trainer.planner.search import Planner

    plan, planner = plan_without_data(config, topology.devices), Planner(config, topology, pinned)
    if planner.fits(planner.estimate(plan)):
        return []
    (best,) = planner.rank(1)
    if not planner.fits(best):
        return []
    chosen = planner.overrides(best)
    note(
        f"The preset's sizes are too small for this job, and none were given. On {topology}, train and compile-check "
        f"both take the planner's first choice: {' '.join(chosen)}"
    )
    return chosen


def _sizes_of_the_run(config: Config, pinned: set[str], devices: int) -> list[str]:
    """A resumed run inherits the planner's train.remat and train.grad_accum, so asking again may give another mesh."""
    folder = RunFolder(config.run.dir) if config.run.dir else None
    record = read_record(folder) if folder else None
    if not folder or not record:
        return []
    stored = record.config
    sizes, slices = stored["parallelism"], config.dcn_parallelism or stored["dcn_parallelism"]
    fills_the_devices = math.prod([*sizes.values(), *slices.values()]) == devices  # never with a preset's own -1
    if not (fills_the_devices and tuple(stored["mesh_axes"]) == config.mesh_axes and folder.has_trained()):
        return []
    sections = {
        "parallelism": dict.fromkeys(config.parallelism, 1) | sizes,
        "dcn_parallelism": slices,
        "pipeline": stored["pipeline"],
    }
    return [f"{key}={value}" for key, value in flatten(sections) if isinstance(value, int) and key not in pinned]
