"""Adjusts Gloo, which carries the collectives between CPU processes."""

from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax._src import xla_bridge
from jax._src.lax.parallel import reduce_scatter_p
from jax._src.lib import _jax
from jax.interpreters import mlir


def avoid_reduce_scatter() -> None:
    """Gloo's own now and then returns a few wrong values, at the end of a part too large to send in one write."""

    def exchange_and_sum(x: Array, *, axis_name: Any, scatter_dimension: int, tiled: bool, **params: Any) -> Array:
        at, parts = scatter_dimension, params["axis_size"]
        split = x.reshape(*x.shape[:at], parts, x.shape[at] // parts, *x.shape[at + 1 :]) if tiled else x
        groups = params["axis_index_groups"]
        return lax.all_to_all(split, axis_name, at, at, axis_index_groups=groups, tiled=True).sum(at)

    mlir.register_lowering(reduce_scatter_p, mlir.lower_fun(exchange_and_sum, multiple_results=False), platform="cpu")


def name_programs_alike() -> None:
    """Newer JAX tags a program's messages by its fingerprint, so hosts whose fingerprints differ wait forever.

    A fingerprint covers the Python call stack and its file paths, which differ between hosts.
    """
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)  # or a cached one could bring its own


def listen_on(address: str, client: Any) -> None:
    """It would take the address of the machine's name, which may be public or may not resolve."""
    collectives = _jax.make_gloo_tcp_collectives(client, hostname=address)
    xla_bridge.register_backend_factory("cpu", partial(xla_bridge.make_cpu_client, collectives), fail_quietly=False)
