"""Counts of parameters and operations, and the peak speed of known devices."""

from llmtrain.models.pattern import layer_kinds
from llmtrain.models.weights import Role, Weight, Weights
from llmtrain.presets.hardware import find_topology, hardware_facts
from llmtrain.presets.schema import Config, ModelConfig

TRAINING_PASSES = 3  # the backward pass costs twice the forward pass


def all_parameters(weights: Weights) -> int:
    return sum(weight.size for weight in weights.values() if weight.trains)


def active_parameters(weights: Weights) -> int:
    """The parameters that one token uses. Of the routed experts, only its top_k count."""
    return sum(_active_size(weight) for weight in weights.values() if weight.trains)


def _active_size(weight: Weight) -> int:
    if weight.role is Role.EXPERTS and weight.layer and (moe := weight.layer.moe):
        return weight.size // moe.experts * moe.top_k
    return weight.size


def flops_per_token(model: ModelConfig, weights: Weights, length: int) -> float:
    """The matrix products of the forward and backward passes. Recomputation and masked scores do not count."""
    multiplied = [weight for weight in weights.values() if weight.is_matrix]
    if not model.tie_embeddings:  # the embedding is then only looked up
        multiplied = [weight for weight in multiplied if weight.role is not Role.EMBEDDING]
    products = 2 * sum(map(_active_size, multiplied))
    attention = sum(len(kind.layers) * kind.attention.flops_per_token(length) for kind in layer_kinds(model))
    return TRAINING_PASSES * (products + attention)


def peak_flops(device_kind: str) -> float | None:
    """In bfloat16."""
    if topology := find_topology(device_kind, 1):
        return topology.chip.flops
    others = hardware_facts()["other_flops"]
    return next((flops for start, flops in others.items() if device_kind.startswith(start)), None)


def peak_tokens_per_second(config: Config, weights: Weights, device_kind: str, devices: int) -> float | None:
    """The speed at an MFU of 100%, if it is known."""
    peak = peak_flops(device_kind) if config.train.dtype == "bfloat16" else None
    return peak and peak * devices / flops_per_token(config.model, weights, config.train.seq_len)
