"""Each step's metrics, from the arrays that the devices return to plain numbers. Importing it loads no JAX."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from llmtrain.models.pattern import layer_kinds
from llmtrain.presets.schema import ModelConfig

if TYPE_CHECKING:
    from jax import Array

Metrics = dict[str, Any]  # numbers, by the names in metrics.jsonl
OnStep = Callable[[Metrics], object]

# An objective may not report a metric of its own under one of these, or one that begins with eval_.
RESERVED_NAMES = {
    *("step", "loss", "grad_norm", "learning_rate", "skipped", "tokens", "scored_tokens", "tokens_seen"),
    *("input_seconds", "step_seconds", "tokens_per_second", "mfu", "max_expert_load", "dead_experts", "balance_loss"),
}


class DeviceMetrics(NamedTuple):
    scalars: dict[str, "Array"]
    by_layer: dict[str, list["Array"]]  # an array of [layers] for each kind of layer with experts


def router_health(loads: list["Array"]) -> dict[str, list["Array"]]:
    """From arrays of [layers, experts], which count each expert's tokens."""
    if not loads:
        return {}
    return {
        "max_expert_load": [load.max(-1) / load.mean(-1) for load in loads],
        "dead_experts": [(load == 0).sum(-1) for load in loads],
    }


def fetch_metrics(on_device: DeviceMetrics, model: ModelConfig) -> Metrics:
    """Waits for the step."""
    import jax

    scalars, by_layer = jax.device_get(on_device)
    metrics = {name: scalars[name].item() for name in ("step", "loss", *scalars)}  # these two lead each line
    if not metrics["scored_tokens"]:
        metrics["loss"] = math.nan  # a mean of nothing, which 0 would misreport
    layers = [layer for kind in layer_kinds(model) if kind.moe for layer in kind.layers]
    for name, arrays in by_layer.items():
        values = [value for array in arrays for value in array.tolist()]
        metrics[name] = max(values)
        for layer, value in sorted(zip(layers, values, strict=True)):
            metrics[f"{name}/{layer}"] = round(value, 3)  # a line may hold hundreds
    return metrics


class Meter:
    """Adds the tokens seen and the speed to each step's metrics."""

    def __init__(self, model: ModelConfig, tokens_seen: int, peak_tokens_per_second: float | None) -> None:
        self.model, self.tokens_seen, self.peak_tokens_per_second = model, tokens_seen, peak_tokens_per_second
        self.start()

    def start(self) -> None:
        self._last_finish = time.perf_counter()

    def measure(self, on_device: DeviceMetrics, input_seconds: float) -> Metrics:
        metrics = fetch_metrics(on_device, self.model)
        now = time.perf_counter()
        seconds, self._last_finish = now - self._last_finish, now
        self.tokens_seen += metrics["tokens"]
        metrics |= {"tokens_seen": self.tokens_seen, "input_seconds": input_seconds, "step_seconds": seconds}
        metrics["tokens_per_second"] = metrics["tokens"] / seconds
        if self.peak_tokens_per_second:
            metrics["mfu"] = metrics["tokens_per_second"] / self.peak_tokens_per_second
        return metrics
