"""Compares an accelerator's kernels with the portable ones before a run relies on them."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils

from llmtrain.models.kernels.interface import AllToAll, AttentionKernel, ExpertsKernel, Kernels
from llmtrain.models.layers.attention import causal_mask
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.sharding import expert_axes
from llmtrain.models.pattern import AttentionKind, layer_kinds
from llmtrain.presets.errors import first_line
from llmtrain.presets.schema import ModelConfig

TOLERANCE = 0.03  # of an array's largest entry; two right versions in bfloat16 differ by up to about 0.01
DOCUMENTS = [[3, 200, 1, 308], [512]]  # the lengths in each row


class _Trial(NamedTuple):
    run: Callable[..., Array]  # takes the kernel, and then random arrays of these shapes
    shapes: list[tuple[int, ...]]


def without_faulty(fused: Kernels, portable: Compute, model: ModelConfig) -> Kernels:
    """`fused`, with the portable version and a note in place of each kernel that fails on any host."""
    kinds = layer_kinds(model)
    trials = [("attention", _attention(kind)) for kind in dict.fromkeys(kind.attention for kind in kinds)]
    if model.moe:
        trials.append(("experts", _experts(model.width, model.moe.width)))
        if expert_axes(portable.layout).experts:
            trials.append(("all_to_all", _all_to_all(portable)))
    for name, trial in trials:
        safe = getattr(portable.kernels, name)
        fault = _fault(trial, getattr(fused, name), safe)
        if multihost_utils.process_allgather(bool(fault)).any():
            note = f"The fused {name} kernel {fault or 'failed on another host'}. Using the slower, portable one."
            fused = fused._replace(**{name: safe}, notes=(*fused.notes, note))
    return fused


def _fault(trial: _Trial, fused: object, portable: object) -> str | None:
    def results(kernel: object, inputs: tuple[Array, ...]) -> list[Array]:
        """The output and each gradient."""
        out, backward = jax.vjp(partial(trial.run, kernel), *inputs)
        return [x.astype(jnp.float32) for x in (out, *backward(out))]

    def relative_error(got: Array, expected: Array) -> Array:
        return jnp.where(jnp.isfinite(got), abs(got - expected), jnp.inf).max() / abs(expected).max()

    def errors(*inputs: Array) -> Array:
        return jnp.array(list(map(relative_error, results(fused, inputs), results(portable, inputs))))

    random = np.random.default_rng(0)
    inputs = [random.normal(size=shape).astype(jnp.bfloat16) for shape in trial.shapes]
    try:
        error = np.max(jax.device_get(jax.jit(errors)(*inputs)))
    except Exception as failure:  # compilers and drivers raise many kinds
        return f"does not run here ({first_line(failure):.160})"
    if not np.isfinite(error):
        return "gives values that are not finite on this device"
    return None if error <= TOLERANCE else f"is off by {error:.0%} on this device"


def _attention(kind: AttentionKind) -> _Trial:
    index_in_document = np.array([np.concatenate([np.arange(length) for length in row]) for row in DOCUMENTS])
    batch, length = index_in_document.shape
    index_in_row = np.tile(np.arange(length), (batch, 1))
    kv_heads = 2
    heads = kv_heads * kind.heads // kind.kv_heads

    def run(kernel: AttentionKernel, q: Array, k: Array, v: Array) -> Array:
        mask = causal_mask(kind, jnp.asarray(index_in_row), jnp.asarray(index_in_document))
        return kernel(q, k, v, mask, kind.key_size**-0.5, length)

    sizes = [(heads, kind.key_size), (kv_heads, kind.key_size), (kv_heads, kind.value_size)]
    return _Trial(run, [(batch, length, *each) for each in sizes])


def _experts(width: int, hidden: int) -> _Trial:
    width, hidden = (min(size, 1024 + size % 1024) for size in (width, hidden))  # smaller, but cut into the same blocks
    experts, tokens, top_k = 4, 512, 2
    chosen = np.random.default_rng(0).choice([0, 0, 0, 2, 3, experts], (tokens, top_k))  # an idle expert, and padding

    def run(kernel: ExpertsKernel, x: Array, gates: Array, gate_up: Array, down: Array) -> Array:
        return kernel(x, jnp.asarray(chosen), gates, gate_up / math.sqrt(width), down)

    return _Trial(run, [(tokens, width), (tokens, top_k), (experts, width, 2, hidden), (experts, hidden, width)])


def _all_to_all(compute: Compute) -> _Trial:
    axes, block = expert_axes(compute.layout).experts, 8
    devices = compute.layout.get_mesh_axes_size(axes)

    def rows_between(sender: Array, receiver: Array) -> Array:
        """An uneven count, which both ends can work out."""
        return (sender + 3 * receiver + 1) % (block + 1)

    def on_device(kernel: AllToAll, rows: Array) -> Array:
        me, others = lax.axis_index(axes), jnp.arange(devices)
        sent, received = rows_between(me, others), rows_between(others, me)
        is_filled = (jnp.arange(block) < sent[:, None]).reshape(-1, 1)
        return kernel(rows * is_filled, sent, received, axes)

    def run(kernel: AllToAll, rows: Array) -> Array:
        return compute.on_shards(partial(on_device, kernel), (axes,), (rows, (axes,)))

    return _Trial(run, [(devices * devices * block, 128)])
