"""Counts of parameters and operations, and the peak speed of known devices."""

import math
from typing import Any

from llmtrain.presets.hardware import find_topology, hardware_facts
from llmtrain.presets.schema import ModelConfig


def all_parameters(params: dict[str, Any]) -> int:
    return sum(math.prod(param.shape) for param in params.values())


def active_parameters(config: ModelConfig, params: dict[str, Any]) -> int:
    """The parameters that one token uses: of the routed experts, only its top_k."""

    def active(param: Any) -> int:
        size = math.prod(param.shape)
        return size // config.moe.experts * config.moe.top_k if config.moe and "exp" in param.logical else size

    return sum(map(active, params.values()))


def flops_per_token(config: ModelConfig, params: dict[str, Any], length: int) -> float:
    """Matrix products of the forward and backward passes. Recomputation and masked scores do not count."""
    matrices = {
        name: param
        for name, param in params.items()
        if "norm" not in param.logical and (name != "embedding" or config.tie_embeddings)
    }
    attention = config.layers * config.heads * (config.key_size + config.value_size) * (length + 1) / 2
    return 6 * (active_parameters(config, matrices) + attention)


def peak_flops(device_kind: str) -> float | None:
    if topology := find_topology(device_kind, 1):
        return topology.chip.flops
    others = hardware_facts()["other_flops"]
    return next((flops for start, flops in others.items() if device_kind.startswith(start)), None)
