"""Every use of a private name of JAX, each with the reason why no public feature serves.

A new release of JAX may change any of them, and `test_jax_internals.py` then says which. Each function imports what it
needs, so that importing this module does not load JAX and a job depends only on the hooks that it uses.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from jax.extend.core import Primitive


def devices_have_started() -> bool:
    """Every public function that could answer this would start the devices first."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def has_tpu() -> bool:
    """Whether the machine has TPU chips. `jax.devices` sees them only if their runtime is installed and starts."""
    from jax._src import hardware_utils

    chips, _ = hardware_utils.num_available_tpu_chips_and_device_id()
    return chips > 0


def plugin_logger() -> logging.Logger:
    """When a plugin fails to load, JAX raises nothing and carries on with the CPU. Only this logger gets the cause."""
    return logging.getLogger("jax._src.xla_bridge")


def is_plugin_failure(record: logging.LogRecord) -> bool:
    """Only its wording tells such a failure from the other records of `plugin_logger`."""
    return record.getMessage().startswith("Jax plugin configuration error")


class KeyValueStore(Protocol):
    """The store that `jax.distributed` runs in host 0. Its methods raise RuntimeError when it cannot be reached."""

    def key_value_set(self, key: str, value: str, allow_overwrite: bool = False) -> None: ...

    def blocking_key_value_get(self, key: str, timeout_in_ms: int) -> str: ...

    def key_value_dir_get(self, key: str) -> list[tuple[str, str]]: ...

    def key_value_delete(self, key: str) -> None: ...

    def wait_at_barrier(self, barrier_id: str, timeout_in_ms: int) -> None: ...


class DistributedState(NamedTuple):
    """This process's place in its job. A process that has joined no job has no client and no coordinator."""

    client: KeyValueStore | None
    coordinator: str | None
    host_index: int
    host_count: int


def distributed_state() -> DistributedState:
    """JAX has no public way to its key-value store, and `jax.process_index` and `process_count` start the devices."""
    from jax._src.distributed import global_state as state

    return DistributedState(state.client, state.coordinator_address, state.process_id, state.num_processes)


def kubernetes_coordinator(port: str | None) -> str:
    """The address of a Kubernetes job's first pod.

    `jax.distributed.initialize` finds it too, but gives its name only 56 s to resolve, and no setting raises that.
    """
    from jax._src.clusters.k8s_cluster import K8sCluster

    K8sCluster.is_env_present()  # This connects the class to the Kubernetes API.
    return K8sCluster.get_coordinator_address(None, port)


def bind_gloo_to(address: str) -> None:
    """Has Gloo listen on `address`. It must come after joining a job, and before the devices start.

    JAX has no setting for this. It takes the address of the machine's name, which may be public or may not resolve.
    """
    from jax._src import xla_bridge
    from jax._src.distributed import global_state
    from jax._src.lib import _jax
    from jax.extend.backend import register_backend_factory

    def make_cpu_client() -> _jax.Client:
        assert global_state.client, "the process has joined a job"
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(global_state.client, hostname=address))

    register_backend_factory("cpu", make_cpu_client, fail_quietly=False)


def reduce_scatter_primitive() -> "Primitive":
    """The primitive behind `lax.psum_scatter` and the gradient of `lax.all_gather`, which JAX does not export."""
    from jax._src.lax.parallel import reduce_scatter_p

    return reduce_scatter_p


class CacheStore(Protocol):
    """What JAX asks of the object that holds its compiled programs."""

    _path: Path

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...


@contextmanager
def caching_in(store: CacheStore) -> Iterator[None]:
    """Has JAX keep its compiled programs in `store`, for which it has no setting.

    JAX's own store writes an entry in place and never replaces one, so a killed writer leaves a damaged entry that
    every later launch warns about and compiles again. With a size limit it also takes one lock for all hosts, and it
    stops writing if its folder is deleted.
    """
    from jax._src import compilation_cache

    with _replaced(compilation_cache, "get_file_cache", lambda path: (store, path)):
        yield


@contextmanager
def caching_on_every_host() -> Iterator[None]:
    """Has every host write each program that it compiles to the cache.

    JAX writes on host 0 alone. But hosts need not share the folder, and on CPUs each host has keys of its own, so the
    other hosts would compile again at every launch.
    """
    from jax._src import compilation_cache, compiler

    def write(key: str, seconds: float, name: str, backend: Any, executable: Any, host_callbacks: Any = ()) -> None:
        if host_callbacks:  # JAX 0.10 passes these because it cannot restore them. JAX 0.12 can, and passes none.
            return
        with suppress(RuntimeError):  # Some programs cannot be serialized.
            compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))

    with _replaced(compiler, "_cache_write", write):
        yield


@contextmanager
def _replaced(module: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, replacement)
    try:
        yield
    finally:
        setattr(module, name, original)
