"""Joins the other processes of a job through jax.distributed, and shares out a machine's GPUs."""

import os
import socket
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from llmtrain.presets.errors import StoreUnavailable, UserError
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.runtime.accelerators import visible_gpus

LEAST_JOIN_SECONDS = 300
LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    """A process's place in a job, given by hand."""

    coordinator: str
    hosts: int
    host_id: int


def scheduler() -> str | None:
    """What started this process as one of several. It looks at the environment, and calls nobody."""
    get = os.environ.get
    if get("OMPI_COMM_WORLD_SIZE", "1") != "1":
        return "ompi"
    if get("SLURM_STEP_NODELIST") and get("SLURM_STEP_NUM_TASKS", get("SLURM_NTASKS", "1")) != "1":
        return "slurm"
    if workers := get("TPU_PROCESS_ADDRESSES") or get("TPU_WORKER_HOSTNAMES"):
        return "gketpu" if "," in workers or get("MEGASCALE_NUM_SLICES", "1") != "1" else None
    if get("KUBERNETES_SERVICE_HOST") and get("JOB_COMPLETION_INDEX"):
        return "kubernetes"
    return None


def on_tpu_vm() -> bool:
    """Only Google's metadata server can tell such a machine whether it is part of a pod."""
    if not find_spec("libtpu") or os.environ.get("TPU_WORKER_HOSTNAMES"):
        return False
    from jax._src import cloud_tpu_init

    return cloud_tpu_init.running_in_cloud_tpu_vm and "TPU_SKIP_MDS_QUERY" not in os.environ


def join(place: Address | str, timeout: float) -> Hosts:
    """`place` is an address, or the name of one of JAX's cluster detections. It must come before any device starts."""
    import jax
    from jax._src.distributed import global_state  # JAX has no public way to its key-value store

    from llmtrain.trainer.runtime import gloo

    if place == "kubernetes" and not find_spec("kubernetes"):
        raise UserError("Joining a Kubernetes job needs llmtrain[k8s] installed. To train alone, add --hosts 1.")
    how: dict[str, Any] = {"cluster_detection_method": None if place == "kubernetes" else place}  # it has no name
    local = isinstance(place, Address) and place.coordinator.startswith(f"{LOOPBACK}:")
    if isinstance(place, Address):
        how = dict(zip(("coordinator_address", "num_processes", "process_id"), place, strict=True))
        how |= {"cluster_detection_method": "deactivate", "coordinator_bind_address": place[0] if local else None}
    if local:
        os.environ["no_grpc_proxy"] = LOOPBACK  # noqa: SIM112
        jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    patience = max(timeout, LEAST_JOIN_SECONDS)
    try:
        if place == "kubernetes" and "JAX_COORDINATOR_ADDRESS" not in os.environ:
            how["coordinator_address"] = _first_pod(patience)
        jax.distributed.initialize(
            initialization_timeout=int(patience),
            heartbeat_timeout_seconds=int(timeout) + 60,  # after the watchdog, whose message is the clearer
            **how,
        )
    except (ValueError, RuntimeError, OSError) as error:
        raise UserError(
            f"This host could not join the job: {str(error).rstrip('.')}. "
            "Give --coordinator, --hosts and --host-id, or --hosts 1 to train alone."
        ) from None
    if local:
        gloo.listen_on(LOOPBACK, global_state.client)
    gloo.avoid_reduce_scatter()
    gloo.name_programs_alike()
    return Hosts(global_state.client, global_state.process_id, global_state.num_processes)


def _first_pod(patience: float) -> str:
    """Its address, once its name resolves. JAX gives up within 56 s, and pulling an image can take longer."""
    from jax._src.clusters.k8s_cluster import K8sCluster

    K8sCluster.is_env_present()  # which connects it to the API
    address = K8sCluster.get_coordinator_address(None, os.environ.get("JAX_COORDINATOR_PORT"))
    name, deadline = address.rpartition(":")[0], time.monotonic() + patience
    while time.monotonic() < deadline:
        with suppress(socket.gaierror):
            socket.getaddrinfo(name, None)
            return address
        time.sleep(1)
    raise StoreUnavailable(  # for its exit code, which restarts the job
        f"The job's first pod, {name}, had no address after {patience:,.0f} s. If it is slow to start, raise "
        "run.timeout. A plain Job needs a headless Service with the name of its pods' subdomain."
    )


def share_gpus(hosts: Hosts) -> None:
    """Processes that see the same GPUs split them evenly. JAX alone would give a Slurm or MPI task just one."""
    import jax

    seen = hosts.gather(visible_gpus())
    gpus = seen[hosts.index]
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return
    if not gpus:
        if list(hosts.names.values()).count(hosts.names[hosts.index]) == 1:
            jax.config.update("jax_cuda_visible_devices", "all")
        return
    sharing = [host for host, theirs in seen.items() if theirs == gpus]
    each, rest = divmod(len(gpus), len(sharing))
    if rest and jax.config.jax_platforms != "cpu":  # type: ignore[attr-defined]
        raise UserError(
            f"{len(sharing)} processes cannot share {len(gpus)} GPUs evenly. "
            "Start one for each machine or one for each GPU, or simulate devices with --devices."
        )
    first = sharing.index(hosts.index) * each
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(first, first + each))) or "all")
