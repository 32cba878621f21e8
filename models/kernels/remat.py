"""Marks the values that the backward pass keeps; it recomputes the rest of a layer."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Routing is always kept: recomputed scores may round differently, and a near tie would then send the gradient to
# an expert that the token never visited.
KEPT = {"minimal": ("routing", "product"), "full": ("routing",)}


def rematerialize(layer: Callable[Arguments, Result], remat: str, scanned: bool) -> Callable[Arguments, Result]:
    """`remat` is the value of train.remat. `scanned` says that the layer is the body of a loop."""
    if remat == "none":
        return layer
    policy = jax.checkpoint_policies.save_only_these_names(*KEPT[remat])
    return jax.checkpoint(layer, policy=policy, prevent_cse=not scanned)


def keep_routing(indices: Result) -> Result:
    return checkpoint_name(indices, "routing")


def keep_product(x: Array) -> Array:
    return checkpoint_name(x, "product")
