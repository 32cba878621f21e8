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
    return _keep_product(x, platform) if platform == "cpu" else keep_residual(x, platform)


def keep_residual(x: Array, platform: str) -> Array:
    """For a kernel's own forward pass, which is not differentiated."""
    if platform != "cpu" or x.itemsize != 2:
        return checkpoint_name(x, "product")
    # XLA:CPU widens a whole stack of bfloat16 values to write one layer's into it; integers it updates in place.
    return lax.bitcast_convert_type(checkpoint_name(lax.bitcast_convert_type(x, "uint16"), "product"), x.dtype)


_keep_product = jax.custom_vjp(lambda x, platform: x, nondiff_argnums=(1,))
_keep_product.defvjp(lambda x, platform: (keep_residual(x, platform), None), lambda platform, _, d_out: (d_out,))
