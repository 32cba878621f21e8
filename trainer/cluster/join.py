"""Joins the other processes of a job through jax.distributed, and shares out a machine's GPUs."""

import os
import socket
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from llmtrain.presets.errors import StoreUnavailable, UserError
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.runtime import jax_internals
from llmtrain.trainer.runtime.accelerators import visible_gpus

LEAST_JOIN_SECONDS = 300
LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    """A process's place in a job, given by hand."""

    coordinator: str
    hosts: int
    host_id: int

    @property
    def is_loopback(self) -> bool:
        return self.coordinator.startswith(f"{LOOPBACK}:")


def scheduler() -> str | None:
    """Names the scheduler that started this process as one of several. It only reads the environment."""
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
    """Whether this is a Cloud TPU VM, which only Google's metadata server can tell whether it is part of a pod."""
    if not find_spec("libtpu") or os.environ.get("TPU_WORKER_HOSTNAMES"):
        return False
    return jax_internals.has_tpu() and "TPU_SKIP_MDS_QUERY" not in os.environ


def join(place: Address | str, timeout: float) -> Hosts:
    """Joins the job at an address, or the job that the named scheduler started. It must come before devices start."""
    import jax

    if place == "kubernetes" and not find_spec("kubernetes"):
        raise UserError("Joining a Kubernetes job needs llmtrain[k8s] installed. To train alone, add --hosts 1.")
    if isinstance(place, Address) and place.is_loopback:
        os.environ["no_grpc_proxy"] = LOOPBACK  # noqa: SIM112
        jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    join_seconds = max(timeout, LEAST_JOIN_SECONDS)
    try:
        jax.distributed.initialize(
            initialization_timeout=int(join_seconds),
            heartbeat_timeout_seconds=int(timeout) + 60,  # The watchdog comes first, since its message is clearer.
            **_cluster_options(place, join_seconds),
        )
    except (ValueError, RuntimeError, OSError) as error:
        raise UserError(
            f"This host could not join the job: {str(error).rstrip('.')}. "
            "Give --coordinator, --hosts and --host-id, or --hosts 1 to train alone."
        ) from None
    _leave_source_lines_out_of_programs()
    state = jax_internals.distributed_state()
    return Hosts(state.client, state.host_index, state.host_count)


def _cluster_options(place: Address | str, join_seconds: float) -> dict[str, Any]:
    """The arguments that tell `jax.distributed.initialize` where the other hosts are."""
    if isinstance(place, Address):
        return {
            "cluster_detection_method": "deactivate",
            "coordinator_address": place.coordinator,
            "coordinator_bind_address": place.coordinator if place.is_loopback else None,
            "num_processes": place.hosts,
            "process_id": place.host_id,
        }
    if place != "kubernetes":
        return {"cluster_detection_method": place}
    # JAX's detection of Kubernetes has no name, so JAX has to pick it by itself.
    if "JAX_COORDINATOR_ADDRESS" in os.environ:
        return {}
    return {"coordinator_address": _wait_for_first_pod(join_seconds)}


def _leave_source_lines_out_of_programs() -> None:
    """Makes every host build the very same program, although their call stacks and file paths differ.

    Hosts whose programs differ can wait for each other forever. CPU hosts tag their messages with the program's
    fingerprint, and GPU hosts share out its autotuning.
    """
    import jax

    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Without this, the cache could return a program that another job compiled with its source lines.
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)


def _wait_for_first_pod(seconds: float) -> str:
    """Returns the first pod's address once its name resolves, which can take as long as pulling an image."""
    address = jax_internals.kubernetes_coordinator(os.environ.get("JAX_COORDINATOR_PORT"))
    name, _, _ = address.rpartition(":")
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(socket.gaierror):
            socket.getaddrinfo(name, None)
            return address
        time.sleep(1)
    raise StoreUnavailable(  # Its exit code has the job restarted.
        f"The job's first pod, {name}, had no address after {seconds:,.0f} s. If it is slow to start, raise "
        "run.timeout. A plain Job needs a headless Service with the name of its pods' subdomain."
    )


def share_gpus(hosts: Hosts) -> None:
    """Processes that see the same GPUs split them evenly. JAX alone would give a Slurm or MPI task just one."""
    import jax

    gpus_by_host = hosts.gather(visible_gpus())
    gpus = gpus_by_host[hosts.index]
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return
    if not gpus:  # There may be GPUs all the same, as in a container without nvidia-smi.
        hosts_on_this_machine = list(hosts.names.values()).count(hosts.names[hosts.index])
        if hosts_on_this_machine == 1:
            jax.config.update("jax_cuda_visible_devices", "all")
        return
    sharing = [host for host, theirs in gpus_by_host.items() if theirs == gpus]
    per_host, left_over = divmod(len(gpus), len(sharing))
    if left_over and jax.config.values["jax_platforms"] != "cpu":
        raise UserError(
            f"{len(sharing)} processes cannot share {len(gpus)} GPUs evenly. "
            "Start one for each machine or one for each GPU, or simulate devices with --devices."
        )
    first = sharing.index(hosts.index) * per_host
    own_gpus = ",".join(str(number) for number in range(first, first + per_host))
    jax.config.update("jax_cuda_visible_devices", own_gpus or "all")
