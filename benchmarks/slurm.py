"""Runs the script of docs/clusters.md under a real Slurm, through its time limit's signal, a requeue and a resume.

    python benchmarks/slurm.py [--steps 2000] [key=value]...

It needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2. The cluster is this machine, with temporary
settings and a loopback network of its own. The script exits with 1 unless the requeued job ends with the state of an
unbroken one, bit for bit, and the same loss at every step.
"""

import argparse
import ctypes
import json
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from omegaconf import OmegaConf

PAGE = Path(__file__).parents[1] / "docs/clusters.md"
SUBSTITUTES = {
    "--nodes=8 --ntasks-per-node=1 --gpus-per-node=8": "--nodes=1 --ntasks-per-node=2",
    "--preset llama3-8b": "--preset llama-tiny",
    "/shared/job.yml": "job.yml",
    "run.dir=/shared/runs/llama": "run.dir=run",
}
JOB = """model.layers=1 model.width=32 model.mlp_width=48 model.head_dim=8 train.seq_len=24 train.batch_size=8
    train.dtype=float32 train.eval_sequences=8 checkpoint.every=1000"""
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")
PATIENCE_SECONDS = 1200
CLONE_NEWUTS, CLONE_NEWNET = 0x04000000, 0x40000000

SETTINGS = """
ClusterName=llmtrain
SlurmctldHost=localhost
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10  # a requeued job waits this long
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost CPUs=2 RealMemory=4000
PartitionName=all Nodes=localhost Default=YES State=UP
"""


def documented_script() -> str:
    (script,) = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", PAGE.read_text(), re.DOTALL)
    for theirs, ours in SUBSTITUTES.items():
        if script.count(theirs) != 1:
            sys.exit(f"The script in {PAGE} no longer has {theirs}. Update SUBSTITUTES.")
        print(f"Substituted: {theirs}  ->  {ours}")
        script = script.replace(theirs, ours)
    return script


def call(*command: str, folder: Path | None = None) -> str:
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_until(ready: Callable[[], object], what: str, seconds: float = PATIENCE_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not ready():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.5)


def enter_private_network() -> None:
    """This Slurm runs anyone's job as root, and srun listens on every address, so nothing else may reach them."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUTS | CLONE_NEWNET):
        sys.exit(f"Cannot make a network namespace: {os.strerror(ctypes.get_errno())}. Run this as root.")
    socket.sethostname("localhost")
    call("ip", "link", "set", "lo", "up")
    call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # with 127.0.0.1 alone, Slurm's lookups find no IPv4


@contextmanager
def cluster(folder: Path) -> Iterator[None]:
    enter_private_network()
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ.update(SLURM_CONF=str(folder / "slurm.conf"), PATH=path, JAX_PLATFORMS="cpu")
    with ExitStack() as daemons:
        for command in (["slurmctld", "-D"], ["slurmd", "-D"]):
            log = daemons.enter_context((folder / f"{command[0]}.log").open("w"))
            daemon = daemons.enter_context(subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True))
            daemons.callback(daemon.terminate)
        wait_until(lambda: call("sinfo", "--noheader", "--format=%T") == "idle", "Slurm to start", 60)
        try:
            yield
        finally:
            call("scancel", "--partition=all")
            wait_until(lambda: not call("squeue", "--noheader"), "the jobs to end", 90)


class Job:
    def __init__(self, folder: Path, script: str, settings: list[str]) -> None:
        folder.mkdir()
        (folder / "train.sh").write_text(script)
        OmegaConf.save(OmegaConf.from_dotlist(settings), folder / "job.yml")
        self.number = call("sbatch", "--parsable", "train.sh", folder=folder)
        self.run, self.output = folder / "run", folder / f"slurm-{self.number}.out"

    def field(self, name: str) -> str:
        return re.findall(rf"\b{name}=(\S+)", call("scontrol", "show", "job", self.number))[0]

    def wait_for(self, ready: Callable[[], object], what: str) -> None:
        wait_until(lambda: ready() or self.field("JobState") in ENDED, what)
        if not ready():
            sys.exit(f"{self.output.read_text()[-3000:]}\nThe job ended as {self.field('JobState')} before {what}.")

    def finish(self) -> None:
        self.wait_for(lambda: self.field("JobState") == "COMPLETED", "its last step")

    def losses(self) -> list[float]:
        return [json.loads(line)["loss"] for line in (self.run / "metrics.jsonl").read_text().splitlines()]

    def state(self, step: int) -> dict[str, bytes]:
        """Read by Orbax alone."""
        import numpy as np
        import orbax.checkpoint as ocp

        logging.getLogger("absl").setLevel(logging.ERROR)  # it looks for the metadata of a step, which is a folder up
        reader, path = ocp.PyTreeCheckpointer(), self.run / f"checkpoints/{step}/state"
        wanted = {name: ocp.RestoreArgs(np.ndarray) for name in reader.metadata(path).item_metadata.tree}
        return {name: array.tobytes() for name, array in reader.restore(path, restore_args=wanted).items()}

    def limit_time(self, limit: str) -> None:
        call("scontrol", "update", f"JobId={self.number}", f"TimeLimit={limit}")


def run_out_of_time(job: Job) -> None:
    """Brings the time limit so near that Slurm sends the script's --signal at its next check, within 30 s."""
    metrics, limit = job.run / "metrics.jsonl", job.field("TimeLimit")
    job.wait_for(lambda: metrics.exists() and metrics.stat().st_size, "its first step")
    minutes_used = int(job.field("RunTime").split(":")[1])
    job.limit_time(str(minutes_used + 5))
    job.wait_for(lambda: job.field("Restarts") == "1", "a requeue. If it finished first, raise --steps")
    job.limit_time(limit)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000, help="enough to train for over 30 s")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "ip"])):
        sys.exit("Run this as root, after apt-get install slurmctld slurmd slurm-client iproute2.")
    script, settings = documented_script(), [*JOB.split(), f"train.steps={options.steps}", *options.settings]
    print(f"job.yml holds: {' '.join(settings)}\n{call('slurmd', '-V')}", flush=True)
    with tempfile.TemporaryDirectory() as scratch, cluster(Path(scratch)):
        requeued = Job(Path(scratch, "requeued"), script, settings)
        run_out_of_time(requeued)
        requeued.finish()
        shown = requeued.output.read_text()
        stopped, resumed = (
            re.findall(rf"{words} step ([\d,]*\d)", shown) for words in ("Stopped at", "resuming after")
        )
        print(f"Stopped by the signal at step {stopped}, requeued, and resumed after step {resumed}", flush=True)
        unbroken = Job(Path(scratch, "unbroken"), script, settings)
        unbroken.finish()
        state, losses = unbroken.state(options.steps), unbroken.losses()
        checks = {
            "It resumed from the step that it stopped at": len(stopped) == 1 and stopped == resumed,
            f"The {len(state)} arrays of its last state are identical": requeued.state(options.steps) == state,
            f"Its {len(losses):,} losses are identical": requeued.losses() == losses,
            "The unbroken job was not requeued": unbroken.field("Restarts") == "0",
            "--mem=0 gave it all of the node's memory": "mem=4000M" in unbroken.field("TRES"),
        }
    for claim, holds in checks.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
