"""Marks the values that the backward pass keeps; it recomputes the rest of a layer."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from llmtrain.models.kernels.bfloat16 import as_bits

# Routing is always kept: recomputed scores may round differently, and a near tie would then send the gradient to
# an expert that the token never visited.
KEPT = {"minimal": ("routing", "input", "product"), "full": ("routing", "input")}


def rematerialize(layer: Callable[..., Any], remat: str, scanned: bool, platform: str) -> Callable[..., Any]:
    if remat == "none":
        return layer
    policy = jax.checkpoint_policies.save_only_these_names(*KEPT[remat])

    def from_its_input(x: Array, *others: Any) -> Any:
        return layer(_keep_bits(x, "input") if platform == "cpu" else x, *others)

    return jax.checkpoint(from_its_input, policy=policy, prevent_cse=not scanned)


def keep_routing(indices: Any) -> Any:
    return checkpoint_name(indices, "routing")


def keep_product(x: Array, platform: str) -> Array:
    return _keep_bits(x, "product") if platform == "cpu" else checkpoint_name(x, "product")


def keep_residual(x: Array, platform: str, name: str = "product") -> Array:
    """For a kernel's own forward pass, which is not differentiated."""
    return checkpoint_name(as_bits(x, platform), name).view(x.dtype)


_keep_bits = jax.custom_vjp(lambda x, name: x, nondiff_argnums=(1,))
_keep_bits.defvjp(lambda x, name: (keep_residual(x, "cpu", name), None), lambda name, _, d_out: (d_out,))
