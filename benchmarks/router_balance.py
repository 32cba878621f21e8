"""Measures how evenly a job's routers spread the tokens, and its validation loss, over several seeds.

python benchmarks/router_balance.py --preset deepseek3-tiny
python benchmarks/router_balance.py --preset deepseek3-tiny model.moe.bias_rate=0.001
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from timing import LLMTRAIN


class Result(NamedTuple):
    worst_load: float  # the busiest expert of any layer over the mean, at the worst step after the first fifth
    eval_loss: float  # after the last step


def measure(arguments: list[str], seed: int, folder: Path) -> Result:
    command = [*LLMTRAIN, "train", *arguments, f"run.seed={seed}", f"run.dir={folder}"]
    if (job := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(f"llmtrain failed:\n{job.stdout[-2000:]}{job.stderr[-2000:]}")
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if not {"max_expert_load", "eval_loss"} <= steps[-1].keys():
        sys.exit("The job needs experts and validation data. Try --preset deepseek3-tiny.")
    return Result(max(step["max_expert_load"] for step in steps[len(steps) // 5 :]), steps[-1]["eval_loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", default="0,1,2", help="with commas between them; every other word goes to train")
    parser.add_argument("--keep", type=Path, help="a new folder in which the runs stay")
    options, arguments = parser.parse_known_args()
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in map(int, options.seeds.split(",")):
            result = measure(arguments, seed, Path(options.keep or scratch) / f"seed-{seed}")
            print(
                f"seed {seed}: worst load {result.worst_load:.2f}, validation loss {result.eval_loss:.3f}", flush=True
            )
            results.append(result)
    worst, loss = max(each.worst_load for each in results), statistics.mean(each.eval_loss for each in results)
    print(f"all: worst load {worst:.2f}, mean validation loss {loss:.3f}")


if __name__ == "__main__":
    main()
