"""Compares an accelerator's kernels with the portable ones before a run relies on them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils

from llmtrain.models.kernels.choice import Kernels
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.sharding import expert_axes
from llmtrain.presets.errors import first_line
from llmtrain.presets.schema import ModelConfig

TOLERANCE = 0.03  # of an array's largest entry; two right versions in bfloat16 differ by up to about 0.01
DOCUMENTS = [[3, 200, 1, 308], [512]]

# A function of the kernel and of some random arrays, and the shapes of those.
Trial = tuple[Callable[..., Array], list[tuple[int, ...]]]


def without_faulty(fused: Kernels, portable: Compute, model: ModelConfig) -> Kernels:
    """`fused`, with the portable version and a note in place of each kernel that fails on any host."""
    trials = {"attention": _attention(model)}
    if model.moe:
        trials["experts"] = _experts(model.width, model.moe.width)
        if expert_axes(portable.layout).experts:
            trials["swap"] = _swap(portable)
    for name, trial in trials.items():
        safe = getattr(portable.kernels, name)
        fault = _fault(trial, getattr(fused, name), safe)
        if multihost_utils.process_allgather(bool(fault)).any():
            note = f"The fused {name} kernel {fault or 'failed on another host'}. Using the slower, portable one."
            fused = fused._replace(**{name: safe}, notes=(*fused.notes, note))
    return fused


def _fault(trial: Trial, fused: Any, portable: Any) -> str | None:
    function, shapes = trial

    def errors(*inputs: Array) -> Array:
        def results(kernel: Any) -> list[Array]:
            out, backward = jax.vjp(partial(function, kernel), *inputs)
            return [x.astype(jnp.float32) for x in (out, *backward(out))]

        pairs = zip(results(fused), results(portable), strict=True)
        return jnp.array([jnp.where(jnp.isfinite(a), abs(a - b), jnp.inf).max() / abs(b).max() for a, b in pairs])

    random = np.random.default_rng(0)
    try:
        error = np.max(jax.device_get(jax.jit(errors)(*(random.normal(size=x).astype(jnp.bfloat16) for x in shapes))))
    except Exception as failure:  # compilers and drivers raise many kinds
        return f"does not run here ({first_line(failure):.160})"
    if not np.isfinite(error):
        return "gives values that are not finite on this device"
    return None if error <= TOLERANCE else f"is off by {error:.0%} on this device"


def _attention(model: ModelConfig) -> Trial:
    key_size, value_size = model.key_size, model.value_size
    first = np.array([np.repeat(np.cumsum([0, *row[:-1]]), row) for row in DOCUMENTS])
    batch, length = first.shape
    last = np.tile(np.arange(length), (batch, 1))
    heads = [(2 * model.heads // model.key_heads, key_size), (2, key_size), (2, value_size)]
    return lambda kernel, *qkv: kernel(*qkv, first, last, key_size**-0.5, length), [(batch, length, *x) for x in heads]


def _experts(width: int, hidden: int) -> Trial:
    width, hidden = (min(size, 1024 + size % 1024) for size in (width, hidden))  # these get the same blocks
    chosen = np.random.default_rng(0).choice([0, 0, 0, 2, 3, 4], (512, 2))  # an idle expert, and padding

    def run(kernel: Any, x: Array, gates: Array, gate_up: Array, down: Array) -> Array:
        return kernel(x, chosen, gates, gate_up / math.sqrt(width), down)

    return run, [(len(chosen), width), chosen.shape, (4, width, 2, hidden), (4, hidden, width)]


def _swap(compute: Compute) -> Trial:
    axes, block = expert_axes(compute.layout).experts, 8
    devices = compute.layout.get_mesh_axes_size(axes)

    def on_a_device(kernel: Any, rows: Array) -> Array:
        me, others = lax.axis_index(axes), jnp.arange(devices)
        sent, received = (me + 3 * others + 1) % (block + 1), (others + 3 * me + 1) % (block + 1)
        filled = (jnp.arange(block) < sent[:, None]).reshape(-1, 1)
        return kernel(rows * filled, sent, received, axes)

    def run(kernel: Any, rows: Array) -> Array:
        return compute.on_shards(partial(on_a_device, kernel), (axes,), (rows, (axes,)))

    return run, [(devices * devices * block, 128)]
