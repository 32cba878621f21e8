"""Times one training run of llmtrain or of a peer, each in a process of its own."""

import functools
import json
import re
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

LLMTRAIN = [sys.executable, "-c", "from llmtrain.cli.launch import main; main()"]
WARM_UP_STEPS = 2


def time_peer(command: list, scratch: Path) -> dict:
    """Both peers print a line when a step has finished."""
    started, finished, log = time.monotonic(), [], ""
    with subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as peer:
        for line in peer.stdout:
            log += line
            if "completed step:" in line:
                finished.append(time.monotonic() - started)
    if peer.returncode:
        sys.exit(f"The peer failed:\n{log[-3000:]}")
    steps = [later - earlier for earlier, later in pairwise([0, *finished])]
    result = {"step_seconds": statistics.median(steps[WARM_UP_STEPS:]), "first_step_seconds": finished[0]}
    if gibibytes := re.search(r"estimated temp size: ([\d.]+)", log):
        result["temporary_bytes"] = float(gibibytes[1]) * 2**30
    return result


def time_llmtrain(arguments: list, folder: Path, cache: Path, until_first_step: bool = False) -> dict:
    """Trains in a new `folder`. The job is killed after its last step, since peers write no checkpoint."""
    metrics, started = folder / "metrics.jsonl", time.monotonic()
    command = [*LLMTRAIN, "train", *arguments, f"run.dir={folder}", f"run.compile_cache={cache}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        while not (metrics.exists() and metrics.stat().st_size) and job.poll() is None:
            time.sleep(0.02)
        result, shown = {"first_step_seconds": time.monotonic() - started}, ""
        for line in () if until_first_step else job.stdout:
            shown += line
            if re.match(r"step (\d+)/\1 ", line):
                break
        job.kill()
    if until_first_step and metrics.exists():
        return result
    if not re.search(r"^step (\d+)/\1 ", shown, re.MULTILINE) or re.search("skipped|portable one", shown):
        sys.exit(f"llmtrain did not run as it should:\n{shown}")
    steps = [json.loads(line)["step_seconds"] for line in metrics.read_text().splitlines()]
    return result | {"step_seconds": statistics.median(steps[WARM_UP_STEPS:])}


@functools.cache
def temporary_bytes(preset: Path, devices: int, *overrides: str) -> int:
    command = [*LLMTRAIN, "compile-check", "--preset", preset, "--topology", f"cpu:{devices}", "--json", *overrides]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return report["results"][0]["memory"]["temporaries"]
