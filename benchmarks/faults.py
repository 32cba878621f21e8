"""Breaks a training job at random moments, mends the cause, and compares the end with an unbroken run's.

    python benchmarks/faults.py [--trials 50] [--seed 0] [--kinds KIND,...] [--hosts 2] [--at-once 2] [key=value]...

It exits with 1 unless every run ends with the same state, bit for bit, and the same loss at every step, and every
failure is reported with its cause within 30 s. A single timeout or lost reply must cause no failure at all.
It needs Linux and gcsfs. The bucket is a mock on loopback, and the full disk is a tmpfs in a namespace of its own.
"""

import argparse
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from fault_job import Job, Line, Result
from fault_kinds import KINDS, FailedWrites, Fault

REPORT_SECONDS = 30
DRAWS = 5  # a job may end before its fault strikes, and such a draw is no trial
OWN_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]


class Reference(NamedTuple):
    result: Result
    requests: Counter[str]


class Trial(NamedTuple):
    kind: str
    identical: bool
    report_seconds: float | None
    problem: str | None


def unbroken_run(scratch: Path, options: argparse.Namespace) -> Reference:
    with Job(scratch / "unbroken", options.hosts, options.settings).with_bucket() as job:
        job.data_in_bucket = job.run_in_bucket = True
        with job.launched(restarts=0):
            pass
        if job.process.returncode:
            sys.exit("\n".join(["The unbroken run failed:", *(line.text for line in job.lines[-20:])]))
        return Reference(job.result(), job.requests)


def report_of(fault: Fault) -> Line | None:
    return next((line for line in fault.job.lines if fault.cause and re.search(fault.cause, line.text)), None)


def break_and_mend(fault: Fault) -> None:
    job = fault.job
    with job.launched(fault.restarts):
        fault.inject()
        if fault.struck_at and fault.cause:
            job.wait_until(lambda: report_of(fault) or fault.keep_up())
        fault.mend()
    if job.process.returncode and fault.cause and not fault.restarts:
        with job.launched(restarts=0):
            pass


def judge(kind: str, fault: Fault, expected: Result) -> Trial:
    code, report = fault.job.process.returncode, report_of(fault)
    identical = code == 0 and fault.job.result() == expected
    seconds = report.time - fault.struck_at if report and fault.struck_at else None
    problems = {
        f"ended with exit code {code}": code != 0,
        "ended different from the unbroken run": not identical,
        "did not report the cause": fault.cause and not report,
        f"took over {REPORT_SECONDS} s to report it": seconds and seconds > REPORT_SECONDS,
        "showed a traceback": any("Traceback" in line.text for line in fault.job.lines),
    }
    return Trial(kind, identical, seconds, next((problem for problem, holds in problems.items() if holds), None))


def run_trial(number: int, kind: str, scratch: Path, reference: Reference, options: argparse.Namespace) -> Trial:
    rng = random.Random(f"{options.seed} {number}")
    for draw in range(DRAWS):
        with Job(scratch / f"{number}-{draw}", options.hosts, options.settings).with_bucket() as job:
            fault = KINDS[kind](job, rng, reference.requests)
            with fault.prepared():
                break_and_mend(fault)
                if not fault.struck_at and job.process.returncode == 0:
                    continue
                trial = judge(kind, fault, reference.result)
        reported = "" if trial.report_seconds is None else f", reported after {trial.report_seconds:.1f} s"
        output = [f"    {line.text}" for line in job.lines[-15:]] if trial.problem else []
        summary = f"trial {number}: {kind} {fault.moment}{reported}: {trial.problem or 'identical'}"
        print("\n".join([summary, *output]), flush=True)
        return trial
    return Trial(kind, False, None, "was never struck")


def print_table(trials: list[Trial]) -> None:
    print("\n| Fault | Trials | Identical | Slowest report |\n| --- | --- | --- | --- |")
    for kind in KINDS:
        if own := [trial for trial in trials if trial.kind == kind]:
            seconds = [trial.report_seconds for trial in own if trial.report_seconds is not None]
            slowest = f"{max(seconds):.1f} s" if seconds else "none"
            print(f"| {kind} | {len(own)} | {sum(trial.identical for trial in own)} | {slowest} |")


def allow_mounts() -> None:
    """Starts this script again in a mount namespace, which goes when it ends."""
    if "--own-mounts" in sys.argv:
        return
    probe = [*OWN_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", tempfile.gettempdir()]
    if shutil.which("unshare") and subprocess.run(probe, capture_output=True).returncode == 0:
        os.execvp("unshare", [*OWN_MOUNTS, sys.executable, *sys.argv, "--own-mounts"])
    print("No tmpfs can be mounted here, so full-disk limits the size of every host's files instead.")
    KINDS["full-disk"] = FailedWrites


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in {"trials": 50, "seed": 0, "hosts": 2, "at-once": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--kinds", type=lambda text: text.split(","), default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--own-mounts", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"{', '.join(unknown)} is no kind of fault. Choose from: {', '.join(KINDS)}.")
    if "full-disk" in options.kinds:
        allow_mounts()
    os.environ["JAX_PLATFORMS"] = "cpu"
    kinds = [options.kinds[number % len(options.kinds)] for number in range(options.trials)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.at_once) as pool:
        reference = unbroken_run(Path(scratch), options)
        running = [
            pool.submit(run_trial, number, kind, Path(scratch), reference, options)
            for number, kind in enumerate(kinds, 1)
        ]
        trials = [trial.result() for trial in running]
    print_table(trials)
    passed = sum(trial.problem is None for trial in trials)
    print(f"\n{passed} of {len(trials)} trials passed")
    return int(passed < len(trials))


if __name__ == "__main__":
    sys.exit(main())
