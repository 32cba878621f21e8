"""Jobs of several real processes, on this machine's loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import typer
from commands import by_hand, free_port, started
from fake_bucket import fake_bucket
from formats import write
from helpers import arguments, plan_for, sizes
from runs import steps_of

from llmtrain.cli.commands.local_job import launch
from llmtrain.cli.output import make_console
from llmtrain.presets.errors import UserError
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.run import open_run
from llmtrain.trainer.step import Trainer
from llmtrain.trainer.store.run_folder import RunFolder

JOB = ["train", *arguments("llama", "train.dtype=float32", "train.eval_sequences=8", "run.dir=run")]
ENDLESS = [*JOB, "--devices", "2", "train.steps=100000"]  # one program for most tests, so that it compiles once


def under_slurm(command, local_ids, own=None):
    port = free_port()
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": str(len(local_ids))}
    job |= {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    tasks = [{"SLURM_PROCID": str(task), "SLURM_LOCALID": str(local)} for task, local in enumerate(local_ids)]
    return started(*((command, job | task | (own[index] if own else {})) for index, task in enumerate(tasks)))


def wait_for_steps(process, count=3):
    metrics = Path("run/metrics.jsonl")
    while not metrics.exists() or metrics.read_text().count("\n") < count:
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)


def host_of(launcher, index):
    return next(child for child in launcher.children() if f"--host-id {index} " in " ".join(child.cmdline()))


def test_a_run_moves_between_host_counts_and_ends_with_the_data(llmtrain, read_metrics):
    """The first quarter of the rows is short, so the first host has more rows than the last."""
    path = write("a.parquet", [f"row {index} " * (1 if index < 16 else 6) for index in range(64)])
    job = [*JOB, f"data.path={path}", "data.epochs=1"]
    plan = plan_for(*job[3:], "run.dir=alone")
    with open_run(Trainer(plan), RunFolder("alone"), Hosts()) as run:
        alone = steps_of(run)

    pipelined = [*job, "--hosts", 2, "--devices", 2, *sizes("stage=2")]
    llmtrain(*pipelined, "--stop-at", 2)
    shown = llmtrain(*job, "--hosts", 4, "--devices", 4, *sizes("tensor=2"), "--stop-at", 5).stdout
    assert shown.count("a.parquet [0, 39)") == 2 and shown.count("Row plan") == 1 and "Gloo" not in shown
    assert "where data.epochs=1 ends" in llmtrain(*pipelined).stdout
    lines = read_metrics("run")
    assert [line["tokens"] for line in lines] == [metrics["tokens"] for metrics in alone]
    assert [line["loss"] for line in lines] == pytest.approx([metrics["loss"] for metrics in alone], rel=1e-5)
    assert all("step 5/" in Path(f"run/logs/host-{host}.log").read_text() for host in range(4))


def test_a_signal_to_one_host_saves_on_all_and_a_killed_launcher_leaves_no_process(executable, read_metrics):
    command = [executable, *ENDLESS, "--hosts", 2, "--restarts", 1]
    with started((command, {})) as (launcher,):
        wait_for_steps(launcher)
        hosts = launcher.children()
        assert {each.laddr.ip.removeprefix("::ffff:") for host in hosts for each in host.net_connections()} == {
            "127.0.0.1"
        }
        host_of(launcher, 1).terminate()
        shown, errors = launcher.communicate()
    step = len(read_metrics("run"))
    assert (launcher.returncode, errors, RunFolder("run").saved_steps()) == (143, "", [step])
    assert f"Stopped at step {step}." in shown and "--hosts 2" in shown.rpartition("Resume with:")[2]
    assert not any(host.is_running() for host in hosts)

    with started((command, {})) as (launcher,):
        wait_for_steps(launcher, step + 1)
        hosts = launcher.children()
        launcher.kill()
        launcher.communicate()  # the first host holds the pipe
    for host in hosts:
        while host.is_running() and host.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)


def test_a_dead_host_is_named_by_the_others(executable):
    with by_hand(executable, ENDLESS, ENDLESS) as (first, second):
        wait_for_steps(first)
        second.kill()
        errors = first.communicate()[1]
    assert first.returncode == 5
    assert f"Error: Host 1 ({socket.gethostname()}) stopped answering." in errors and "Traceback" not in errors


def test_a_frozen_host_is_named_and_ended(executable):
    with started(([executable, *ENDLESS, "--hosts", 2, "run.timeout=12"], {})) as (launcher,):
        wait_for_steps(launcher)
        (frozen := host_of(launcher, 0)).send_signal(signal.SIGSTOP)
        errors = launcher.communicate()[1]
    assert launcher.returncode == 5 and not frozen.is_running()
    assert errors.startswith(f"Error: Host 0 ({socket.gethostname()}) stopped answering.")


def test_a_killed_host_and_a_failed_write_are_named_and_the_run_ends_bit_for_bit(executable):
    script = Path(__file__).parents[2] / "benchmarks/faults.py"
    options = ["--trials", "2", "--kinds", "kill,failed-write"]
    result = subprocess.run([sys.executable, script, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 of 2 trials passed" in result.stdout


def test_a_launcher_holds_the_folder_between_launches_and_restarts_only_what_may_pass():
    def launched(code, restarts):
        refusals = []

        def command(_):  # no host is running at this moment
            with pytest.raises(UserError, match="Another job") as refusal:
                RunFolder("new/run").locked().__enter__()
            refusals.append(refusal)
            return [sys.executable, "-c", f"raise SystemExit({code})"]

        with pytest.raises(typer.Exit) as end:
            launch(make_console(), command, 1, restarts, RunFolder("new/run"), "")
        return end.value.exit_code, len(refusals)

    assert [launched(code, 2) for code in (0, 2, 5, 6)] == [(0, 1), (2, 1), (5, 3), (6, 1)]
    assert not Path("new").exists()


FAILING_HOST = """
import sys, time
from contextlib import ExitStack
from llmtrain.trainer.cluster.job import joined
from llmtrain.presets.errors import Diverged, StoreUnavailable
from llmtrain.trainer.api.observer import Observer
from llmtrain.trainer.cluster import watchdog
from llmtrain.trainer.cluster.join import Address
case, coordinator, index = sys.argv[1], sys.argv[2], int(sys.argv[3])
watchdog.BEAT_SECONDS = 0.3
job = joined(Address(coordinator, 2, index), 600, True, Observer())
with job as hosts, ExitStack() as cleanup, hosts.noting_error():
    hosts.gather()
    if case == "alike":
        if index == 0:
            cleanup.callback(print, "freed the folder", flush=True)
            cleanup.callback(time.sleep, 1)
        raise Diverged("The loss is not finite.")
    if index == 1:
        cleanup.callback(*{"waits": (time.sleep, 600), "fails": (int, "x")}[case])
        raise StoreUnavailable("a.jsonl timed out.")
    hosts.gather()
"""


@pytest.mark.parametrize("case", ["waits", "fails", "alike"])
def test_an_error_ends_all_hosts_whatever_its_cleanup_does(case):
    command = [sys.executable, "-c", FAILING_HOST, case, f"127.0.0.1:{free_port()}"]
    with started(*(([*command, index], {}) for index in range(2))) as hosts:
        shown, errors = zip(*(host.communicate(timeout=120) for host in hosts), strict=True)
    alike = case == "alike"
    message = "The loss is not finite." if alike else f"Host 1 ({socket.gethostname()}): a.jsonl timed out."
    assert [host.returncode for host in hosts] == [6 if alike else 5] * 2
    assert all(f"Error: {message}" in each and "Traceback" not in each for each in errors)
    assert ("freed the folder" in shown[0]) == alike


def test_hosts_with_different_data_or_folders_refuse_to_train(executable):
    files = [write(f"{host}/a.jsonl", [f"text of {host}"] * 20) for host in range(2)]
    with by_hand(executable, *([*ENDLESS, f"data.path={file}"] for file in files)) as hosts:
        for host in hosts:
            assert "would train a different job" in (errors := host.communicate()[1]) and "data.path: a.jsonl" in errors
            assert host.returncode == 2
    assert not Path("run").exists()

    with by_hand(executable, *([*ENDLESS, f"run.dir={host}/run", "run.timeout=16"] for host in range(2))) as hosts:
        assert all("Host 1" in (errors := host.communicate()[1]) and "cannot see" in errors for host in hosts)
        assert [host.returncode for host in hosts] == [2, 2]


def test_a_run_in_a_bucket_resumes_on_another_machine_past_a_half_written_checkpoint(llmtrain, tmp_path):
    job = [*ENDLESS, "run.dir=gs://bucket/run", "checkpoint.every=2", "checkpoint.keep=2"]
    with fake_bucket() as (objects, variables):
        llmtrain(*job, "--stop-at", 3, **variables)
        first = objects["run/metrics.jsonl"][1].splitlines()
        del objects["run/checkpoints/3/commit_success.txt"]
        shutil.rmtree(tmp_path / ".cache/llmtrain/runs")
        assert "resuming after step 2" in llmtrain(*job, "--hosts", 2, "--stop-at", 5, **variables).stdout
    lines = [json.loads(line) for line in objects["run/metrics.jsonl"][1].splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]
    assert lines[2]["loss"] == pytest.approx(json.loads(first[2])["loss"], rel=1e-5)
    assert {name.split("/")[2] for name in objects if name.startswith("run/checkpoints/")} == {"4", "5"}
    assert "run/logs/host-1.log" in objects


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_a_job_starts_under_mpirun(executable, read_metrics):
    mpirun = ["mpirun", "-n", "2", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    with started(([*mpirun, executable, *ENDLESS, "--stop-at", 2], {})) as (job,):
        shown, errors = job.communicate()
    assert job.returncode == 0, errors
    assert shown.count("2 hosts") == shown.count("Stopped at step 2") == 1 and len(read_metrics("run")) == 2
    assert "\x1b" not in shown


def test_a_job_starts_under_slurm_in_one_new_folder(executable, read_metrics):
    with under_slurm([executable, *ENDLESS, "run.dir=null", "--stop-at", 2], [0, 0]) as tasks:
        shown = [task.communicate()[0] for task in tasks]
    assert [task.returncode for task in tasks] == [0, 0] and "2 hosts" in shown[0] and shown[1] == ""
    (folder,) = Path("runs").iterdir()
    assert len(read_metrics(folder)) == 2


CHOSEN_GPUS = """
import jax
from llmtrain.trainer.cluster import join
join.share_gpus(join.join(join.scheduler(), 600))
print(jax.config.read("jax_cuda_visible_devices"))
"""


@pytest.mark.parametrize(
    ("local_ids", "tasks", "chosen"),
    [
        ([0, 0], [("a", "0,1"), ("b", "0,1")], ["0,1", "0,1"]),  # one task a node
        ([0, 1], [("a", "0,1"), ("a", "0,1")], ["0", "1"]),  # one task a GPU
        ([0, 1], [("a", "0"), ("a", "1")], ["0", "0"]),  # the same, with each task shown only its own
    ],
)
def test_slurm_tasks_use_every_gpu(tmp_path, local_ids, tasks, chosen):
    Path("nvidia-smi").write_text('#!/bin/sh\nfor n in 0 1; do echo "GPU $n: H100 (UUID: GPU-$NODE$n)"; done\n')
    Path("nvidia-smi").chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    own = [{"NODE": node, "CUDA_VISIBLE_DEVICES": visible, "PATH": path} for node, visible in tasks]
    with under_slurm([sys.executable, "-c", CHOSEN_GPUS], local_ids, own) as processes:
        assert [process.communicate()[0].strip() for process in processes] == chosen


WITHOUT_SOCKETS = """
import json, sys, psutil
calls = []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname")
                 and calls.append(event))
from llmtrain.cli.app import app
app(standalone_mode=False)
import jax
print(json.dumps([calls, psutil.Process().net_connections(), jax.distributed.is_initialized()]))
"""


def test_a_single_machine_makes_no_network_call_and_compiles_once(executable):
    """It runs in a plain Kubernetes pod, within a Slurm allocation."""
    around = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "4", "JAX_LOG_COMPILES": "1"}
    for folder in ("cold", "warm"):
        command = [sys.executable, "-c", WITHOUT_SOCKETS, *JOB, "train.steps=1", f"run.dir={folder}"]
        with started((command, around)) as (job,):
            shown, errors = job.communicate()
        assert json.loads(shown.splitlines()[-1]) == [[], [], False]
    log = errors + Path("warm/logs/host-0.log").read_text()
    assert log.count("cache hit") == log.count("Finished XLA compilation") > 2


SUM_AND_SCATTER = """
import sys, jax, numpy as np
from llmtrain.trainer.cluster import join
from llmtrain.trainer.runtime.devices import simulate_devices
join.join(join.Address(sys.argv[1], 1, 0), 600)
simulate_devices(4)
mesh, x = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b")), np.arange(96.0).reshape(4, 8, 3)
scatter = lambda part: jax.lax.psum_scatter(part, ("b", "a"), scatter_dimension=1, tiled=True)
specs = {"in_specs": jax.P(("a", "b")), "out_specs": jax.P(None, ("b", "a"))}
program = jax.jit(jax.shard_map(scatter, mesh=mesh, **specs)).lower(x).compile()
assert "reduce-scatter(" not in program.as_text()
np.testing.assert_array_equal(program(x), x.sum(0, keepdims=True))
"""


def test_cpu_hosts_sum_and_scatter_without_gloos_faulty_collective():
    subprocess.run([sys.executable, "-c", SUM_AND_SCATTER, f"127.0.0.1:{free_port()}"], check=True)


FINGERPRINTS = """
import sys, jax
from llmtrain.trainer.cluster import join
from llmtrain.trainer.runtime.devices import simulate_devices
join.join(join.Address(sys.argv[1], 1, 0), 600)
simulate_devices(1)
here = jax.jit(lambda x: x * 2).lower(1.0)
there = (lambda: jax.jit(lambda x: x * 2).lower(1.0))()
assert here.as_text(debug_info=True) == there.as_text(debug_info=True)
assert len({each.compile().runtime_executable().fingerprint for each in (here, there)}) == 1
"""


def test_a_program_is_the_same_whatever_code_a_host_calls_it_from():
    subprocess.run([sys.executable, "-c", FINGERPRINTS, f"127.0.0.1:{free_port()}"], check=True)
