"""What a run takes from the kind of device that it is on: its kernels and compiler options."""

from typing import Any

from jax.sharding import Mesh

from llmtrain.models.compute import Compute
from llmtrain.models.kernels.choice import fused_kernels, portable_kernels
from llmtrain.trainer.plan import Plan


def make_compute(plan: Plan, mesh: Mesh) -> Compute:
    train, platform = plan.config.train, mesh.devices.flat[0].platform
    kernels = (fused_kernels if platform != "cpu" and train.kernels == "auto" else portable_kernels)(platform)
    return Compute(mesh, plan.layout, plan.schedule, platform, kernels, train.dtype, train.remat, train.scan_layers)


def compiler_options(compute: Compute) -> dict[str, Any]:
    return {}
