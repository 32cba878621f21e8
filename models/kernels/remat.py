"""Marks the values that the backward pass keeps; it recomputes the rest of a layer."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

# Routing is always kept: recomputed scores may round differently, and a near tie would then send the gradient to
# an expert that the token never visited.
KEPT = {"minimal": ("routing", "product"), "full": ("routing",)}


def rematerialize(layer: Callable[..., Any], remat: str, scanned: bool) -> Callable[..., Any]:
    if remat == "none":
        return layer
    policy = jax.checkpoint_policies.save_only_these_names(*KEPT[remat])
    return jax.checkpoint(layer, policy=policy, prevent_cse=not scanned)


def keep_routing(indices: Any) -> Any:
    return checkpoint_name(indices, "routing")


def keep_product(x: Array, platform: str) -> Array:
    return _keep_bits(x) if platform == "cpu" and x.itemsize == 2 else checkpoint_name(x, "product")


@jax.custom_vjp
def _keep_bits(x: Array) -> Array:
    """XLA:CPU widens a whole stack of bfloat16 values to write one layer's into it; integers it updates in place."""
    return x


def _forward(x: Array) -> tuple[Array, None]:
    bits = checkpoint_name(lax.bitcast_convert_type(x, "uint16"), "product")
    return lax.bitcast_convert_type(bits, x.dtype), None


_keep_bits.defvjp(_forward, lambda _, d_out: (d_out,))
