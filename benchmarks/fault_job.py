"""The small job that faults.py breaks: how it is started, watched and read back."""

import json
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from fake_bucket import fake_bucket

STEPS = 40
SETTINGS = f"""model.layers=2 model.width=32 model.mlp_width=48 model.head_dim=8 train.seq_len=24 train.batch_size=8
    train.dtype=float32 train.steps={STEPS} checkpoint.every=7 checkpoint.keep=1""".split()
DATA = "".join(json.dumps({"text": random.Random(row).randbytes(40).hex()}) + "\n" for row in range(400)).encode()
GIVE_UP_SECONDS = 300


class Line(NamedTuple):
    time: float
    text: str


class Result(NamedTuple):
    state: dict[str, bytes]
    losses: list[tuple[int, float]]


def request_kind(method: str, name: str) -> str:
    if name.startswith("data"):
        return "data read"
    if method == "POST" and name.endswith("/.lock"):
        return "lease write"
    return "checkpoint write" if method == "POST" and "/checkpoints/" in name else "other"


class Job:
    """Its data and its run folder are both under `scratch`, until they are moved to the mock of a bucket."""

    def __init__(self, scratch: Path, hosts: int, settings: list[str]) -> None:
        self.scratch, self.hosts, self.settings = scratch, hosts, settings
        self.disk = scratch / "disk"
        self.disk.mkdir(parents=True)
        (scratch / "data.jsonl").write_bytes(DATA)
        self.data_in_bucket = self.run_in_bucket = False
        self.requests: Counter[str] = Counter()
        self.on_request: Callable[[str], object] = lambda kind: None  # returns the mock's fault
        self.lines: list[Line] = []
        self._counting = threading.Lock()

    @contextmanager
    def with_bucket(self) -> Iterator["Job"]:
        def fault(method: str, name: str) -> object:
            with self._counting:
                self.requests[kind := request_kind(method, name)] += 1
                return self.on_request(kind)

        with fake_bucket(fault) as (self._objects, self._variables):
            self._objects["data.jsonl"] = 1, DATA
            yield self

    @property
    def local_folder(self) -> Path:
        return self.scratch / "llmtrain/runs/bucket/run" if self.run_in_bucket else self.disk / "run"

    @contextmanager
    def launched(self, restarts: int) -> Iterator[None]:
        """Leaving it waits for the job to end."""
        places = [
            f"data.path={'gs://bucket' if self.data_in_bucket else self.scratch}/data.jsonl",
            f"run.dir={'gs://bucket/run' if self.run_in_bucket else self.local_folder}",
            f"run.compile_cache={self.scratch.parent / 'compiled'}",
        ]
        sizes = f"--hosts {self.hosts} --devices {self.hosts} --restarts {restarts}".split()
        self.process = psutil.Popen(
            [sys.executable, "-P", "-m", "llmtrain.cli.launch", "train", *SETTINGS, *self.settings, *places, *sizes],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | self._variables | {"XDG_CACHE_HOME": str(self.scratch), "JAX_PLATFORMS": "cpu"},
        )
        self._deadline = time.monotonic() + GIVE_UP_SECONDS
        listener = threading.Thread(target=self._listen)
        listener.start()
        try:
            yield
            self.wait_until(lambda: False)
        finally:
            if self.process.poll() is None:
                self.process.kill()  # and its hosts go with it
            self.process.wait()
            listener.join()

    def wait_until(self, is_ready: Callable[[], object], pause: float = 0.05) -> bool:
        """False if the job ends first, or hangs."""
        while self.process.poll() is None and time.monotonic() < self._deadline:
            if is_ready():
                return True
            time.sleep(pause)
        return False

    def wait_for_step(self, step: int) -> bool:
        metrics = self.local_folder / "metrics.jsonl"
        return self.wait_until(metrics.exists, 0.01) and self.wait_until(
            lambda: metrics.read_bytes().count(b"\n") >= step, 0.002
        )

    def host_processes(self) -> list[psutil.Process]:
        return self.process.children() or [self.process]

    def result(self) -> Result:
        """Read with Orbax, and with none of llmtrain's code."""
        import numpy as np
        import orbax.checkpoint as ocp
        from etils import epath

        for name, (_, content) in list(self._objects.items()):
            if name.startswith("run/") and not name.endswith("/"):
                (self.disk / name).parent.mkdir(parents=True, exist_ok=True)
                (self.disk / name).write_bytes(content)
        reader, path = ocp.PyTreeCheckpointHandler(), epath.Path(self.disk / f"run/checkpoints/{STEPS}/state")
        as_numpy = dict.fromkeys(reader.metadata(path).tree, ocp.RestoreArgs(restore_type=np.ndarray))
        arrays = reader.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
        lines = map(json.loads, (self.disk / "run/metrics.jsonl").read_text().splitlines())
        return Result(
            {name: array.tobytes() for name, array in arrays.items()}, [(line["step"], line["loss"]) for line in lines]
        )

    def _listen(self) -> None:
        with self.process.stdout as output:
            for text in output:
                self.lines.append(Line(time.monotonic(), text.rstrip()))
