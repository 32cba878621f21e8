"""Describes the devices of a cluster that is not here, so that its own compiler can build programs for it."""

import importlib.metadata
import importlib.util
import os
import re
from typing import Any

from jax.experimental import topologies

from llmtrain.presets.hardware import Chip, Topology

EXTRAS = {"gpu": "cuda", "tpu": "tpu"}  # also JAX's names for lowering

# The same on every GPU from the A100 on.
GPU_LIMITS = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49152,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
}


def has_compiler(platform: str) -> bool:
    if platform == "tpu":
        return importlib.util.find_spec("libtpu") is not None
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any(re.match(r"xla_cuda\d", plugin.name) for plugin in plugins)


def describe_devices(topology: Topology, slices: int) -> list[Any]:
    chip = topology.chip
    if chip.platform == "gpu":
        shape = f"1x{topology.nodes}x{topology.devices // topology.nodes}"
        return topologies.get_topology_desc(platform="cuda", target_config=_gpu_target(chip), topology=shape).devices
    # libtpu would ask the cloud's metadata server where it runs, and lock the chips of this machine.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    sides = topology.slice_shape(slices)
    return topologies.get_topology_desc(
        f"{topology.name}:{'x'.join(map(str, sides))}",
        platform="tpu",
        chip_config_name="megacore" if chip.torus == 3 else "default",
        chips_per_host_bounds=(min(sides[0], 2), min(sides[1], 2), 1),
        num_slices=slices,
    ).devices


def _gpu_target(chip: Chip) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    facts = {**GPU_LIMITS, **chip.compiler}
    major = facts.pop("capability")
    facts |= {"device_memory_size": chip.memory, "memory_bandwidth": int(chip.memory_bandwidth)}
    fields = " ".join(f"{name}: {value}" for name, value in facts.items())
    return (
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: {major} }} }} "
        f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{chip.kind}"'
    )
