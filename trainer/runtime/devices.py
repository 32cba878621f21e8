"""Starts JAX's devices, and arranges them as a mesh."""

import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from llmtrain.presets.errors import UserError
from llmtrain.presets.hardware import GPU_MEMORY_SHARE
from llmtrain.presets.layout import Layout
from llmtrain.trainer.runtime.accelerators import start_platform
from llmtrain.trainer.runtime.compile_cache import compile_every_program

MAX_SIMULATED_DEVICES = 4096  # each one is a thread


def local_devices(wanted: int) -> tuple[int, str]:
    """The number and kind of the job's accelerators. Without any, `wanted` CPU devices stand in."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name; JAX refuses to have both
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))
    count_is_set = jax.config.jax_num_cpu_devices > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")  # type: ignore[attr-defined]
    if 1 < wanted <= MAX_SIMULATED_DEVICES and not count_is_set:
        jax.config.update("jax_num_cpu_devices", wanted // global_state.num_processes)
    if start_platform() == "gpu" and global_state.num_processes > 1:
        compile_every_program()
    return jax.device_count(), jax.devices()[0].device_kind


def simulate_devices(count: int) -> None:
    """`count` is for all hosts together. It must come before anything else that starts JAX's devices."""
    if count > MAX_SIMULATED_DEVICES:
        raise UserError(f"At most {MAX_SIMULATED_DEVICES} devices can be simulated. shard-plan takes larger meshes.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count // global_state.num_processes)


def make_mesh(layout: Layout, available: Sequence[Any]) -> Mesh:
    """Axes of size 1 are left out: no spec names them, and they would only add collectives that do nothing."""
    names = layout.splitting(dict(layout.mesh)) or (layout.mesh[0][0],)
    devices = arrange(layout, available[: layout.devices])
    return Mesh(devices.reshape([dict(layout.mesh)[name] for name in names]), names, (AxisType.Auto,) * len(names))


def arrange(layout: Layout, devices: Sequence[Any]) -> np.ndarray:
    """The devices in the mesh's shape. Only the dcn_parallelism factor of an axis crosses slices."""
    sizes = [size for _, size in layout.mesh]
    within = list(layout.within_a_slice.values())
    wanted = math.prod(layout.slices)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    processes = len({device.process_index for device in devices})
    if wanted == 1 and (slices == 1 or devices[0].platform != "tpu"):
        return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    if wanted > 1 and wanted in (slices, processes):
        return mesh_utils.create_hybrid_device_mesh(
            within, layout.slices, devices, process_is_granule=wanted != slices, allow_split_physical_axes=True
        )
    if devices[0].platform != "cpu":
        raise UserError(
            f"dcn_parallelism multiplies to {wanted}, but the number of slices is {slices}. Make them equal."
        )
    # Simulated slices are runs of consecutive devices.
    paired = [dimension for axis in range(len(sizes)) for dimension in (axis, axis + len(sizes))]
    return np.array(devices).reshape(*layout.slices, *within).transpose(paired).reshape(sizes)
