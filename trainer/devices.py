"""Starts JAX's devices, and arranges them as a mesh."""

import jax
from jax.sharding import AxisType, Mesh

from llmtrain.presets.errors import UserError
from llmtrain.presets.layout import Layout

MAX_SIMULATED_DEVICES = 4096  # each one is a thread


def local_devices() -> tuple[int, str]:
    """The number and kind of this machine's devices."""
    return jax.device_count(), jax.devices()[0].device_kind


def simulate_devices(count: int) -> None:
    """Must come before anything else that starts JAX's devices."""
    if count > MAX_SIMULATED_DEVICES:
        raise UserError(f"At most {MAX_SIMULATED_DEVICES} devices can be simulated. shard-plan takes larger meshes.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)


def make_mesh(layout: Layout) -> Mesh:
    names, sizes = zip(*layout.mesh, strict=True)
    return jax.make_mesh(sizes, names, (AxisType.Auto,) * len(names), devices=jax.devices()[: layout.devices])
