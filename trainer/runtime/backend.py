"""What a run takes from the kind of device that it is on: its kernels and compiler options."""

from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from llmtrain.models.kernels.choice import fused_kernels, portable_kernels
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.schedule import Schedule
from llmtrain.presets.layout import Layout
from llmtrain.presets.schema import Config
from llmtrain.trainer.runtime.kernel_check import without_faulty

CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,  # AVX-512 where there is any
    "xla_backend_optimization_level": 1,  # the higher ones only take longer to compile
    "xla_disable_hlo_passes": ",".join(
        [
            "cse_barrier_expander",  # so that optimization barriers also stop fusion, as they do in newer JAX
            "small-while-loop-hoisting",  # which cannot compile a loop that holds such a barrier
            "float-normalization-bf16",  # which widens a whole array each time that a loop touches a part of it
        ]
    ),
}

COMBINED_BYTES = 256 << 20  # large enough to send a layer's weights together

# The scheduler runs collectives beside the products that do not wait for them.
GPU_OVERLAP = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_all_gather_combine_threshold_bytes": COMBINED_BYTES,
    "xla_gpu_all_reduce_combine_threshold_bytes": COMBINED_BYTES,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": COMBINED_BYTES,
}


def make_compute(config: Config, layout: Layout, schedule: Schedule | None, mesh: Mesh | AbstractMesh) -> Compute:
    train, device = config.train, mesh.abstract_mesh.abstract_device
    assert device, "a mesh knows its kind of device"
    platform = device.platform
    kernels = portable_kernels(platform)
    compute = Compute(mesh, layout, schedule, platform, kernels, train.dtype, train.remat, train.scan_layers)
    if platform == "cpu" or train.kernels == "portable" or train.dtype == "float32":
        return compute
    kernels = fused_kernels(platform)
    if isinstance(mesh, Mesh) and mesh.devices.flat[0] in jax.devices():  # they are here, and not only described
        kernels = without_faulty(kernels, compute, config.model)
    return replace(compute, kernels=kernels)


def compiler_options(compute: Compute) -> dict[str, Any]:
    if compute.platform == "cpu":
        return CPU_OPTIONS
    return GPU_OVERLAP if compute.platform == "gpu" and compute.layout.devices > 1 else {}
