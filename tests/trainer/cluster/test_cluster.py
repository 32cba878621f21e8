"""What differs on several hosts: their batch rows, their compile cache, and how they meet in Kubernetes."""

import json
import os
import re
import socket
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import jax
import pytest
import yaml
from commands import free_port, started
from formats import write
from helpers import arguments, plan_for, sizes

from llmtrain.presets.errors import UserError
from llmtrain.presets.failures import explain
from llmtrain.trainer.cluster import join
from llmtrain.trainer.plan.host_rows import host_lanes


def test_sixteen_hosts_share_one_row():
    plan = plan_for(*sizes("context=16 fsdp=1"), "train.batch_size=1", "data.path=synthetic", devices=16, hosts=16)
    assert host_lanes(plan.layout, plan.hosts, plan.config.train.rows) == [[range(1)]] * 16


@pytest.mark.parametrize(
    ("mesh", "devices"),
    [("context=2 train.batch_size=1", 2), ("fsdp=3 context=2 train.batch_size=3", 6)],
    ids=["the same row", "one of three rows in common"],
)
def test_hosts_that_hold_the_same_rows_train_as_one_device_does(llmtrain, read_metrics, mesh, devices):
    path = write("a.jsonl", [f"row {index} " * (1 + index % 5) for index in range(16)])
    job = ["train", *arguments("llama", "model.layers=1", "model.width=48", "train.dtype=float32", sizes(mesh)[-1])]
    job += [f"data.path={path}", f"data.eval_path={path}", "data.epochs=1", "train.eval_sequences=3"]
    llmtrain(*job, "run.dir=alone")
    llmtrain(*job, *sizes(mesh), "run.dir=shared", "--hosts", 2, "--devices", devices)
    alone, shared = read_metrics("alone"), read_metrics("shared")
    assert len(alone) > 3 and [line["tokens"] for line in shared] == [line["tokens"] for line in alone]
    assert [line["loss"] for line in shared] == pytest.approx([line["loss"] for line in alone], rel=1e-4)
    assert shared[-1]["eval_loss"] == pytest.approx(alone[-1]["eval_loss"], rel=1e-4)


COMPILE_TWICE = """
import json, os, sys, jax
from llmtrain.trainer.cluster import join
from llmtrain.trainer.runtime import compile_cache
from llmtrain.trainer.runtime import devices
join.share_gpus(join.join(join.Address(sys.argv[1], 2, int(sys.argv[2])), 600))
devices.start_platform = lambda: sys.argv[3]
devices.local_devices(2)
compile_cache.use_compile_cache("auto")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
for _ in range(2):
    jax.jit(lambda x: x + 1).lower(1.0).compile()
    jax.clear_caches()
print(json.dumps([any("cache_hits" in event for event in events), os.environ["XLA_FLAGS"]]))
"""


@pytest.mark.parametrize(("platform", "cached"), [("tpu", True), ("gpu", False)])
def test_gpu_hosts_all_compile_and_keep_sharded_autotuning(platform, cached):
    """Host 0 has JAX's own cache, and host 1 has ours."""
    command = [sys.executable, "-c", COMPILE_TWICE, f"127.0.0.1:{free_port()}"]
    own = [{"XLA_FLAGS": "", "JAX_COMPILATION_CACHE_DIR": "theirs"}, {"XLA_FLAGS": ""}]
    with started(*(([*command, host, platform], own[host]) for host in range(2))) as hosts:
        assert [json.loads(host.communicate()[0].splitlines()[-1]) for host in hosts] == [[cached, ""]] * 2


def documented(kind):
    blocks = re.findall(r"```yaml\n(.*?)```", (Path(__file__).parents[3] / "docs/clusters.md").read_text(), re.DOTALL)
    return next(each for block in blocks for each in yaml.safe_load_all(block) if each.get("kind") == kind)


def test_the_documented_jobset_mounts_its_files_and_restarts_only_what_may_pass():
    job = documented("JobSet")["spec"]["replicatedJobs"][0]["template"]["spec"]
    (container,), volumes = job["template"]["spec"]["containers"], job["template"]["spec"]["volumes"]
    by_name = {volume["name"]: volume for volume in volumes}
    mounts = {mount["mountPath"]: by_name[mount["name"]] for mount in container["volumeMounts"]}
    assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory" and "persistentVolumeClaim" in mounts["/shared"]
    assert all("/shared/" in word for word in container["command"] if ".yml" in word or "run.dir" in word)
    (rule,) = job["podFailurePolicy"]["rules"]
    assert explain(UserError())[1] in rule["onExitCodes"]["values"] and 5 not in rule["onExitCodes"]["values"]


def test_the_documented_service_is_headless_and_the_slurm_script_asks_for_all_memory():
    service = documented("Service")
    assert service["spec"]["clusterIP"] == "None" and service["spec"]["publishNotReadyAddresses"]
    assert service["spec"]["selector"] == {"job-name": service["metadata"]["name"]}
    assert re.search(r"^#SBATCH .*--mem=0", (Path(__file__).parents[3] / "docs/clusters.md").read_text(), re.MULTILINE)


@pytest.fixture
def pod(monkeypatch):
    """Pod 1 of the documented JobSet, on a clock that only sleeping moves. Pod 0 gets its name at `starts_at`."""
    from jax._src.clusters.k8s_cluster import K8sCluster

    state = SimpleNamespace(now=0.0, starts_at=0.0, joined={})
    name = documented("JobSet")["metadata"]["name"]
    metadata = SimpleNamespace(name=f"{name}-hosts-0", labels={"jobset.sigs.k8s.io/jobset-name": name})

    def look_up(host, *_):
        if state.now < state.starts_at:
            raise socket.gaierror(host)

    def initialize(**how):
        state.joined = how
        raise SystemExit

    monkeypatch.setitem(sys.modules, "kubernetes", MagicMock(__spec__=MagicMock()))
    monkeypatch.setattr(os, "environ", {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "1"})
    monkeypatch.setattr(K8sCluster, "_controller", lambda: SimpleNamespace(kind="Job"))
    monkeypatch.setattr(K8sCluster, "_job", lambda: SimpleNamespace(metadata=metadata))
    monkeypatch.setattr(K8sCluster, "_pod", lambda: None)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(socket, "gethostbyname", look_up)
    sleep = lambda seconds: setattr(state, "now", state.now + seconds)  # noqa: E731
    monkeypatch.setattr(join, "time", SimpleNamespace(monotonic=lambda: state.now, sleep=sleep))
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    return state


def test_a_pod_waits_for_the_first_one_to_start(pod):
    pod.starts_at = 590
    with pytest.raises(SystemExit):
        join.join(join.scheduler(), 600)
    assert pod.joined["coordinator_address"].startswith("llama-hosts-0-0.llama:") and pod.now >= 590


def test_a_first_pod_that_never_starts_is_named_and_the_job_restarts(pod):
    pod.starts_at = 10**6
    with pytest.raises(UserError, match=r"llama-hosts-0-0\.llama, had no address after 600 s") as raised:
        join.join(join.scheduler(), 600)
    assert explain(raised.value)[1] == 5
