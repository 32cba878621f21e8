"""Compiles the step that `train` runs, from shapes alone, and compares its memory with a device's."""

import math
import time
from dataclasses import dataclass

import jax
import psutil

from llmtrain.trainer.step import Trainer


@dataclass(frozen=True)
class CompileReport:
    topology: str
    backend: str
    ok: bool
    error: str | None = None
    fits: bool | None = None
    peak_bytes_per_device: int | None = None
    state_bytes_per_device: int | None = None
    capacity_bytes_per_device: int | None = None
    compile_seconds: float | None = None


def check_compile(trainer: Trainer) -> CompileReport:
    device, devices = trainer.device, trainer.compute.layout.devices
    topology = f"{device.device_kind}:{devices}"
    started = time.perf_counter()
    try:
        memory = trainer.compile_step().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        return CompileReport(topology, device.platform, ok=False, error=str(error).partition("\n")[0])
    assert memory is not None
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes  # the new state overwrites the old
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes + outputs
    leaves = jax.tree.leaves(trainer.abstract_state)
    state = sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
    # Simulated devices share this machine's memory.
    capacity = (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total // devices
    seconds = time.perf_counter() - started
    return CompileReport(topology, device.platform, True, None, peak <= capacity, peak, state, capacity, seconds)
