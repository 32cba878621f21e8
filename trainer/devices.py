"""Starts JAX, and arranges its devices as a mesh."""

import ctypes
import platform

import jax
from jax.sharding import AxisType, Mesh

from llmtrain.presets.layout import Layout


def start_devices(simulated: int | None) -> int:
    """Returns the number of devices. Must come before any other use of JAX."""
    if simulated:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", simulated)
    return jax.device_count()


def make_mesh(layout: Layout) -> Mesh:
    names, sizes = zip(*layout.mesh, strict=True)
    return jax.make_mesh(sizes, names, (AxisType.Auto,) * len(names), devices=jax.devices()[: layout.devices])


def keep_freed_memory() -> None:
    """XLA:CPU allocates its temporaries anew each step; glibc would unmap them and fault every page back in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
