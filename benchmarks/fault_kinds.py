"""The faults that faults.py injects. Each strikes one job once, at a random moment, and can be mended."""

import random
import resource
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from fault_job import STEPS, Job

from fake_bucket import LOST_REPLY, SILENCE  # isort: skip, as fault_job puts it on the path


class Fault:
    cause: str | None = None  # a pattern for its report; None if the job must ride it out
    restarts = 0  # with none, a failed job is started again as a user would

    def __init__(self, job: Job, rng: random.Random, usual_requests: Counter[str]) -> None:
        self.job, self.rng, self.usual_requests = job, rng, usual_requests
        self.step = rng.randrange(1, STEPS - 8)
        self.moment = f"after step {self.step}"
        self.struck_at: float | None = None
        self.is_mended = False

    @contextmanager
    def prepared(self) -> Iterator[None]:
        yield

    def inject(self) -> None:
        """Called once the job has been started."""
        if self.job.wait_for_step(self.step):
            self.struck_at = time.monotonic()
            self.strike()

    def strike(self) -> None:
        pass

    def keep_up(self) -> None:
        """Called again and again until the job has reported it."""

    def mend(self) -> None:
        self.is_mended = True


class Kill(Fault):
    cause, restarts = r"Host \d+ was killed by SIGKILL", 1

    def inject(self) -> None:
        job, when = self.job, self.rng.choice(["start-up", "step", "step", "save", "save"])
        if when == "start-up":
            self.moment = "during start-up"
            job.wait_until(lambda: len(job.process.children()) == job.hosts)
            time.sleep(self.rng.uniform(0, 4))
        else:
            job.wait_for_step(self.step)
        if when == "save":
            self.moment = f"in the first save {self.moment}"
            job.wait_until(lambda: any(job.local_folder.glob("checkpoints/*tmp*")), 0.001)
        with suppress(psutil.NoSuchProcess, IndexError):
            self.rng.choice(job.process.children()).kill()
            self.struck_at = time.monotonic()


class FullDisk(Fault):
    """The run's folder is on a small tmpfs, and another file takes all the room that is left or that comes free."""

    cause = r"/disk/run.*No space left on device"

    @contextmanager
    def prepared(self) -> Iterator[None]:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", self.job.disk], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", self.job.disk], check=True)

    def keep_up(self) -> None:
        with suppress(OSError), (self.job.disk / "ballast").open("ab", buffering=0) as file:
            while file.write(bytes(1 << 20)):
                pass

    strike = keep_up

    def mend(self) -> None:
        (self.job.disk / "ballast").unlink(missing_ok=True)


class FailedWrite(Fault):
    """One host may write no file past its first kilobyte."""

    cause = r"/disk/run.*File too large"

    def strike(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in self.victims():
                process.rlimit(resource.RLIMIT_FSIZE, (1024, 1024))

    def victims(self) -> list[psutil.Process]:
        return [self.rng.choice(self.job.host_processes())]


class FailedWrites(FailedWrite):
    """Stands in for a full disk where nothing can be mounted."""

    def victims(self) -> list[psutil.Process]:
        return self.job.host_processes()


class RequestFault(Fault):
    """Strikes a random one of the requests of one kind that an unbroken run makes."""

    request: str
    answer: str

    @contextmanager
    def prepared(self) -> Iterator[None]:
        job = self.job
        job.data_in_bucket, job.run_in_bucket = self.request == "data read", self.request != "data read"
        self.number = self.rng.randint(1, self.usual_requests[self.request])
        self.moment = f"at {self.request} {self.number}"
        job.on_request = self.on_request
        yield

    def inject(self) -> None:
        self.job.wait_until(lambda: self.struck_at)

    def on_request(self, kind: str) -> str | None:
        if kind != self.request or self.job.requests[kind] < self.number or self.is_mended:
            return None
        self.struck_at = self.struck_at or time.monotonic()
        self.is_mended = self.cause is None
        return self.answer


class ReadTimeout(RequestFault):
    request, answer = "data read", SILENCE


class LastingReadTimeout(ReadTimeout):
    cause, restarts = r"data\.jsonl.*(Timeout|timed out)", 1


class LostLeaseReply(RequestFault):
    request, answer = "lease write", LOST_REPLY


class LostCheckpointReply(RequestFault):
    request, answer = "checkpoint write", LOST_REPLY


class SilentBucket(Fault):
    """The bucket that holds the run answers no request."""

    cause, restarts = r"gs://bucket/run.*(Timeout|timed out)", 1

    @contextmanager
    def prepared(self) -> Iterator[None]:
        self.job.run_in_bucket = True
        self.job.on_request = lambda kind: SILENCE if self.struck_at and not self.is_mended else None
        yield


KINDS: dict[str, type[Fault]] = {
    "kill": Kill,
    "full-disk": FullDisk,
    "failed-write": FailedWrite,
    "read-timeout": ReadTimeout,
    "lasting-read-timeout": LastingReadTimeout,
    "silent-bucket": SilentBucket,
    "lost-lease-reply": LostLeaseReply,
    "lost-checkpoint-reply": LostCheckpointReply,
}
