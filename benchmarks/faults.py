"""Kills a host of a training job with SIGKILL at random moments, and compares the end with an unbroken run's.

    python benchmarks/faults.py [--kills 30] [--kills-a-run 3] [--hosts 2] [--seed 0] [key=value]...

It exits with 1 unless every run ends with the same state, bit for bit, and the same loss at every step.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

STEPS = 60
JOB = f"""model.layers=2 model.width=32 model.mlp_width=48 model.head_dim=8 train.seq_len=24 train.batch_size=8
    train.dtype=float32 train.steps={STEPS} train.eval_sequences=8 checkpoint.every=7 checkpoint.keep=1""".split()
MOMENTS = ("save", "step", "save", "start-up", "step")


def start(folder: Path, options: argparse.Namespace, restarts: int) -> psutil.Popen:
    command = [sys.executable, "-m", "llmtrain.cli.launch", "train", *JOB, *options.settings, f"run.dir={folder}"]
    sizes = ["--hosts", str(options.hosts), "--devices", str(options.hosts), "--restarts", str(restarts)]
    return psutil.Popen([*command, *sizes], stdout=subprocess.DEVNULL)


def losses(folder: Path) -> list[tuple[int, float]]:
    return [(line["step"], line["loss"]) for line in map(json.loads, (folder / "metrics.jsonl").open())]


def final_state(folder: Path) -> dict[str, bytes]:
    import numpy as np
    import orbax.checkpoint as ocp
    from etils import epath

    reader, path = ocp.PyTreeCheckpointHandler(), epath.Path(folder) / "checkpoints" / str(STEPS) / "state"
    as_numpy = dict.fromkeys(reader.metadata(path).tree, ocp.RestoreArgs(restore_type=np.ndarray))
    arrays = reader.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    return {name: array.tobytes() for name, array in arrays.items()}


def is_saving(folder: Path) -> bool:
    return any(folder.glob("checkpoints/*tmp*"))


def kill_once(job: psutil.Popen, folder: Path, hosts: int, moment: str, step: int, rng: random.Random) -> bool:
    """False if the job finished first."""

    def wait_until(ready: Callable[[], bool]) -> None:
        while job.poll() is None and not ready():
            time.sleep(0.005)

    def has_reached_step() -> bool:
        path = folder / "metrics.jsonl"
        return path.exists() and path.stat().st_mtime > began and path.read_bytes().count(b"\n") >= step

    began = time.time()
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: len(job.children()) == hosts)
        processes = job.children()
        if moment != "start-up":
            wait_until(has_reached_step)
        if moment == "save":
            wait_until(lambda: is_saving(folder))
        time.sleep(rng.uniform(0, 4 if moment == "start-up" else 0.1))
        if job.poll() is None and len(processes) == hosts:
            processes[host := rng.randrange(hosts)].kill()
            when = "during a save" if is_saving(folder) and moment != "start-up" else f"after step {step}"
            print(f"  killed process {host} {'during start-up' if moment == 'start-up' else when}", flush=True)
            wait_until(lambda: not any(process.is_running() for process in processes))
            return True
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"kills": 30, "kills-a-run": 3, "hosts": 2, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    rng, kills, runs, wrong = random.Random(options.seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = Path(scratch, "unbroken")
        if start(unbroken, options, 0).wait():
            return 1
        expected = final_state(unbroken), losses(unbroken)
        while kills < options.kills:
            runs += 1
            folder, planned = Path(scratch, str(runs)), min(options.kills_a_run, options.kills - kills)
            job = start(folder, options, planned)
            for step in sorted(rng.sample(range(1, STEPS - 5), planned)):
                kills += kill_once(job, folder, options.hosts, MOMENTS[kills % len(MOMENTS)], step, rng)
            same = job.wait() == 0 and (final_state(folder), losses(folder)) == expected
            wrong += not same
            print(f"run {runs}: {'identical' if same else 'DIFFERENT'}", flush=True)
    print(f"{kills} kills; {runs - wrong} of {runs} runs ended identical to the unbroken one")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
