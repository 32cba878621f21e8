"""The parts of a launch that need no second process."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from helpers import plan_for, sizes
from hypothesis import given
from hypothesis import strategies as st

from llmtrain.cli import launch
from llmtrain.presets.errors import UserError
from llmtrain.trainer.cluster.job import find_place
from llmtrain.trainer.cluster.watchdog import Beat, Judge
from llmtrain.trainer.plan.host_rows import batch_parts
from llmtrain.trainer.step import Trainer


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        ("", None),
        ("OMPI_COMM_WORLD_SIZE=1", None),
        ("OMPI_COMM_WORLD_SIZE=2 SLURM_STEP_NODELIST=a SLURM_NTASKS=2", "ompi"),
        ("SLURM_NTASKS=8", None),  # a batch script, outside srun
        ("SLURM_STEP_NODELIST=a SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1", None),
        ("SLURM_STEP_NODELIST=a SLURM_NTASKS=8", "slurm"),
        ("KUBERNETES_SERVICE_HOST=a", None),
        ("KUBERNETES_SERVICE_HOST=a JOB_COMPLETION_INDEX=0", "kubernetes"),
        ("KUBERNETES_SERVICE_HOST=a JOB_COMPLETION_INDEX=0 TPU_WORKER_HOSTNAMES=a,b", "gketpu"),
        ("TPU_WORKER_HOSTNAMES=localhost", None),
    ],
)
def test_a_cluster_is_found_from_the_environment_alone(monkeypatch, variables, found):
    monkeypatch.setattr(os, "environ", dict(word.split("=") for word in ["TPU_SKIP_MDS_QUERY=1", *variables.split()]))
    assert find_place(None, None, None) == found
    assert find_place(1, None, None) is None


@pytest.mark.parametrize(
    "flags", [(2, "a:1", None), (None, "a:1", 0), (2, None, 0), (2, "a", 0), (2, "a:99999", 0), (2, "a:1", 2)]
)
def test_a_wrong_address_is_refused(flags):
    with pytest.raises(UserError):
        find_place(*flags)


def first_verdict(beat_of, timeout=100):
    """The second of the first verdict on three hosts, and its text."""
    judge = Judge(SimpleNamespace(count=3, patience=300, name=lambda hosts: f"Host {list(hosts)}"), timeout)
    verdicts = ((now, judge.verdict({host: Beat(*beat_of(host, now)) for host in range(3)})) for now in range(400))
    return next(((now, verdict[:30]) for now, verdict in verdicts if verdict), None)


def test_the_watchdog_names_the_host_at_fault_and_leaves_slow_work_alone():
    assert first_verdict(lambda host, now: [now, now // 90, True]) is None  # slow steps
    assert first_verdict(lambda host, now: [now, now // 290, False]) is None  # long compiles
    assert first_verdict(lambda host, now: [now, 4 + (now > 250 + 50 * host), False]) is None  # one is done sooner
    assert first_verdict(lambda host, now: [now, 4, False]) == (302, "No host made progress for 300 ")
    assert first_verdict(lambda host, now: [now, 4, True]) == (102, "No host made progress for 100 ")
    assert first_verdict(lambda host, now: [now, 4 + (host != 2), True]) == (102, "Host [2] made no progress for ")
    for training, limit in ((True, 60), (False, 100)):
        dead = first_verdict(lambda host, now: [0, 5, training] if host == 1 else [now, 4, training])  # noqa: B023
        assert dead == (limit, "Host [1] stopped answering.")


@given(st.permutations(["data", "fsdp", "expert"]), st.integers(1, 3), st.sampled_from([1, 2, 4, 8, 16]), st.booleans())
def test_the_planned_rows_are_those_that_the_devices_hold(order, count, hosts, slices):
    mesh = ["dcn_parallelism.fsdp=2", "parallelism.fsdp=1"] if slices else ["parallelism.fsdp=2"]
    axes = f"data_sharding=[[{','.join(order[:count])}]]"
    plan = plan_for(
        *sizes("data=2 expert=2 tensor=2"),
        *mesh,
        axes,
        "data.path=synthetic",
        presets=["deepseek3-tiny"],
        devices=16,
        hosts=hosts,
    )
    rows = range(plan.config.train.rows)
    held = Trainer(plan).batch_sharding.devices_indices_map((len(rows),))
    parts, planned = batch_parts(plan.layout, hosts)
    for host, own in enumerate(planned):
        devices = jax.devices()[16 // hosts * host : 16 // hosts * (host + 1)]
        assert own == sorted({row * parts // len(rows) for device in devices for row in rows[held[device][0]]})


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc takes the request")
@pytest.mark.parametrize(
    ("words", "variables", "device_file", "restarts"),
    [
        ("train", {}, None, True),
        ("eval", {"JAX_PLATFORMS": ""}, "nvidiactl", True),  # a container that was given no GPU
        ("generate", {}, None, False),
        ("train", {"GLIBC_TUNABLES": ""}, None, False),
        ("train", {}, "nvidia0", False),
        ("train", {}, "accel0", False),
        ("eval", {}, "vfio/0", False),
        ("train", {"JAX_PLATFORMS": "cuda"}, None, False),
        ("train", {"JAX_PLATFORMS": "cpu"}, "nvidia0", True),
        ("train", {"CUDA_VISIBLE_DEVICES": ""}, "nvidia0", True),
        ("train --devices 2", {"JAX_PLATFORMS": "cuda"}, "nvidia0", True),
        ("train --devices=2", {}, "accel0", True),
    ],
)
def test_only_a_job_on_cpus_restarts_for_huge_pages(monkeypatch, words, variables, device_file, restarts):
    Path("dev/vfio").mkdir(parents=True)
    if device_file:
        Path("dev", device_file).touch()
    monkeypatch.setattr(launch, "DEVICE_FILES", Path("dev"))
    monkeypatch.setattr(launch, "find_spec", lambda name: "installed")
    monkeypatch.setattr(os, "environ", dict(variables))
    assert launch._needs_huge_pages(words.split()) == restarts
