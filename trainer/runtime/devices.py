"""Starts JAX's devices, and arranges them as a mesh."""

import math
import os
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from llmtrain.presets.errors import UserError
from llmtrain.presets.hardware import GPU_MEMORY_FRACTION
from llmtrain.presets.layout import Layout
from llmtrain.trainer.runtime import gloo, jax_internals
from llmtrain.trainer.runtime.accelerators import start_platform, will_use_accelerator
from llmtrain.trainer.runtime.compile_cache import compile_every_program

MAX_SIMULATED_DEVICES = 4096  # Each one is a thread.

_lock = threading.Lock()  # It keeps one thread from starting the devices while another chooses them.


def local_devices(wanted: int) -> tuple[int, str]:
    """Returns the number and kind of the job's devices, and starts them unless they have started.

    Without an accelerator, `wanted` CPU devices stand in, if their number is still open.
    """
    with _lock:
        if not jax_internals.devices_have_started():
            _prepare_devices(wanted)
        platform = start_platform()
    if platform == "cpu":
        gloo.avoid_reduce_scatter()
    elif platform == "gpu" and jax.process_count() > 1:
        compile_every_program()
    return jax.device_count(), jax.devices()[0].device_kind


def _prepare_devices(wanted: int) -> None:
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # That is the older name, and JAX refuses to have both.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(GPU_MEMORY_FRACTION))
    count_is_set = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if 1 < wanted <= MAX_SIMULATED_DEVICES and not count_is_set:
        jax.config.update("jax_num_cpu_devices", wanted // jax_internals.distributed_state().host_count)
    if jax.distributed.is_initialized():
        gloo.keep_local_job_on_loopback(on_cpus=not will_use_accelerator())


def simulate_devices(count: int) -> None:
    """Makes sure that the job runs on CPU devices, and that all its hosts together have at least `count` of them.

    Devices that have started cannot be changed, so it only checks those.
    """
    if count > MAX_SIMULATED_DEVICES:
        raise UserError(f"At most {MAX_SIMULATED_DEVICES} devices can be simulated. shard-plan takes larger meshes.")
    hosts = jax_internals.distributed_state().host_count
    per_host = count // hosts
    with _lock:
        if jax_internals.devices_have_started():
            _check_started_devices(count, per_host)
        else:
            if hosts == 1:  # The user, or another thread, may have asked for more.
                per_host = max(per_host, jax.config.values["jax_num_cpu_devices"])
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_num_cpu_devices", per_host)
            gloo.keep_local_job_on_loopback(on_cpus=True)
    gloo.avoid_reduce_scatter()


def _check_started_devices(count: int, per_host: int) -> None:
    platform = jax.default_backend()
    if platform == "cpu" and jax.device_count() >= count:
        return
    fix = f'jax.config.update("jax_num_cpu_devices", {per_host})'
    if platform == "cpu":
        started = f"with only {jax.device_count()}"
    else:
        started = f"on a {platform.upper()}"
        fix = f'jax.config.update("jax_platforms", "cpu") and {fix}'
    needed = "a simulated CPU device" if count == 1 else f"{count} simulated CPU devices"
    raise UserError(
        f"This needs {needed}, but JAX has already started {started}. "
        f"Use a new process, or call {fix} before the first JAX call."
    )


def make_mesh(layout: Layout, available: Sequence[Any]) -> Mesh:
    """Builds the layout's mesh from the first of the `available` devices.

    Axes of size 1 are left out: no spec names them, and they would only add collectives that do nothing.
    """
    sizes = dict(layout.mesh)
    first_axis = next(iter(sizes))
    names = layout.splitting(sizes) or (first_axis,)  # A mesh of one device still needs an axis.
    devices = arrange(layout, available[: layout.devices])
    return Mesh(devices.reshape([sizes[name] for name in names]), names, (AxisType.Auto,) * len(names))


def arrange(layout: Layout, devices: Sequence[Any]) -> np.ndarray:
    """Returns the devices in the mesh's shape. Only the dcn_parallelism factor of an axis crosses slices."""
    mesh_shape = [size for _, size in layout.mesh]
    slice_shape = list(layout.within_a_slice.values())
    wanted_slices = math.prod(layout.slices)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    hosts = len({device.process_index for device in devices})
    platform = devices[0].platform
    if wanted_slices == 1 and (slices == 1 or platform != "tpu"):
        return mesh_utils.create_device_mesh(mesh_shape, devices, allow_split_physical_axes=True)
    if wanted_slices > 1 and wanted_slices in (slices, hosts):
        hosts_are_slices = wanted_slices != slices
        return mesh_utils.create_hybrid_device_mesh(
            slice_shape, layout.slices, devices, process_is_granule=hosts_are_slices, allow_split_physical_axes=True
        )
    if platform != "cpu":
        raise UserError(
            f"dcn_parallelism multiplies to {wanted_slices}, but the number of slices is {slices}. Make them equal."
        )
    # Simulated slices are runs of consecutive devices. Each axis joins its factor across slices to that within one.
    rank = len(mesh_shape)
    paired = [dimension for axis in range(rank) for dimension in (axis, rank + axis)]
    return np.array(devices).reshape(*layout.slices, *slice_shape).transpose(paired).reshape(mesh_shape)
