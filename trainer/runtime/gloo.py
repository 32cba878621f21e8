"""Adjusts Gloo, which carries the collectives between the hosts of a job that runs on CPUs."""

from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import mlir

from llmtrain.trainer.runtime import jax_internals

LOOPBACK = "127.0.0.1"


def keep_local_job_on_loopback(on_cpus: bool) -> None:
    """Keeps a job that joined over loopback from listening on any other address. It must come before devices start.

    JAX starts Gloo in every job, on the address of the machine's name. A job on accelerators can do without it.
    """
    coordinator = jax_internals.distributed_state().coordinator or ""
    if not coordinator.startswith(f"{LOOPBACK}:"):
        return
    if on_cpus:
        jax_internals.bind_gloo_to(LOOPBACK)
    else:
        jax.config.update("jax_cpu_collectives_implementation", None)


def avoid_reduce_scatter() -> None:
    """Has a process that has joined a job reduce-scatter by an all-to-all and a sum.

    Gloo's own now and then returns a few wrong values, at the end of a part that is too large to send in one write.
    """
    if jax.distributed.is_initialized():
        lowering = mlir.lower_fun(_all_to_all_and_sum, multiple_results=False)
        mlir.register_lowering(jax_internals.reduce_scatter_primitive(), lowering, platform="cpu")


def _all_to_all_and_sum(
    x: Array, *, axis_name: Any, scatter_dimension: int, axis_index_groups: Any, axis_size: int, tiled: bool, **_: Any
) -> Array:
    axis = scatter_dimension
    if tiled:
        x = x.reshape(*x.shape[:axis], axis_size, x.shape[axis] // axis_size, *x.shape[axis + 1 :])
    return lax.all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups, tiled=True).sum(axis)
