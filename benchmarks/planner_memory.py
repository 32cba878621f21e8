"""Compares the planner's memory figure with the GPU compiler's. It needs the cuda extra, and no GPU.

    python benchmarks/planner_memory.py [NUMBER]...

prints a row for each job, or for the numbered ones, and fails if a figure is more than 15% off or a
first choice does not fit.
"""

import sys

from llmtrain.presets.hardware import parse_topology
from llmtrain.trainer.aot.compile_check import check_compile
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.plan.without_data import plan_without_data
from llmtrain.trainer.planner.search import Planner

TOLERANCE = 0.15

# Presets, topology and settings. A word without a section is a key of train, or else an axis.
GIVEN = """
llama3-70b+pure-fsdp h100:256 seq_len=4096
llama3-70b+pure-fsdp h100:256 seq_len=8192 batch_size=512 remat=full
llama3-8b h100:32 seq_len=8192 batch_size=32 tensor=2
llama3-8b a100:8 seq_len=4096 batch_size=32 grad_accum=4
llama3-8b h100:64 seq_len=131072 batch_size=8 context=8 remat=full
llama3-70b h100:512 seq_len=8192 batch_size=512 stage=4 tensor_sequence=8
llama3-70b h200:256 seq_len=4096 batch_size=1024 data=2 stage=8 remat=full grad_accum=2
llama2-7b+2d-fsdp h100:16 seq_len=2048 batch_size=16 remat=none
smollm2-135m a100:1 seq_len=2048 batch_size=32
qwen3-8b h100:8 seq_len=4096 batch_size=8 optimizer.name=muon remat=full
mixtral-8x7b h100:64 seq_len=4096 batch_size=64 expert=8
qwen3-235b-a22b h100:256 seq_len=1024 remat=full
qwen3-30b-a3b b200:16 seq_len=4096 batch_size=32
qwen3-30b-a3b+ep-as-cp h100:32 seq_len=32768 batch_size=4 expert=8 remat=full
deepseek3-671b+ds3-large-pp h100:2048 seq_len=4096 batch_size=4096 data=2 stage=8 expert=32 remat=full
deepseek3-671b+ds3-large-pp h100:2048 seq_len=128
deepseek3-671b h100:2048 seq_len=4096 batch_size=15360 context=2 expert=2 tensor_sequence=2 grad_accum=2 remat=full
"""
# The planner chooses the rest.
PLANNED = """
deepseek3-671b+ds3-large-pp h100:2048 seq_len=4096
deepseek3-671b h200:512 seq_len=4096 batch_size=2048
qwen3-235b-a22b h100:256 seq_len=4096 batch_size=1024
deepseek3-671b h100:2048 seq_len=4096 batch_size=15360
mixtral-8x7b a100:32 seq_len=8192
llama3-70b h100:256 seq_len=8192 batch_size=128
llama3-70b h100:32 seq_len=4096 batch_size=256
llama3.1-8b h100:16 seq_len=65536 batch_size=4
llama3-8b h100:8 seq_len=8192 batch_size=64
"""
# The memory model is fitted to the jobs above, and to none of those below.
HELD_OUT_GIVEN = """
qwen3-30b-a3b h100:128 seq_len=32768 batch_size=16 stage=8 context=8 tensor_sequence=2
mixtral-8x7b h100:32 seq_len=4096 batch_size=32 expert=4 tensor=2
"""
HELD_OUT_PLANNED = """
qwen3-30b-a3b h100:64 seq_len=8192 batch_size=256
mixtral-8x7b+ep-as-cp h200:16 seq_len=16384 batch_size=16
qwen3-235b-a22b+ds3-large-pp b200:128 seq_len=4096 batch_size=512
qwen3-8b a100:16 seq_len=32768 batch_size=8
llama2-70b+2d-fsdp h200:64 seq_len=4096 batch_size=128
"""
LISTS = (GIVEN, False), (PLANNED, True), (HELD_OUT_GIVEN, False), (HELD_OUT_PLANNED, True)
JOBS = [(line, planned) for text, planned in LISTS for line in text.strip().splitlines()]


def overrides_from(words: list[str]) -> list[str]:
    train = ("seq_len", "batch_size", "grad_accum", "remat", "dtype")
    return [word if "." in word else f"{'train' if word.startswith(train) else 'parallelism'}.{word}" for word in words]


def compare(line: str, planned: bool) -> bool:
    names, cluster, *words = line.split()
    presets, topology, overrides = names.split("+"), parse_topology(cluster), overrides_from(words)
    planner = Planner(resolve_config(presets, overrides), topology)
    if planned:
        overrides += planner.overrides(planner.rank(1)[0])
    plan = plan_without_data(resolve_config(presets, overrides), topology.devices, topology.hosts)
    report, estimate = check_compile(plan.config, topology), planner.estimate(plan).peak_bytes
    if report.backend != "gpu" or not report.peak_bytes_per_device:
        sys.exit(f"{line}: {report.error or 'the cuda extra is not installed'}")
    error = estimate / report.peak_bytes_per_device - 1
    settings = " ".join(dict.fromkeys(each.partition(".")[2] for each in overrides if not each.endswith("=1")))
    print(
        f"| {' + '.join(presets)} | {cluster} | {'first choice: ' * planned}{settings} | {estimate / 1e9:.1f} "
        f"| {report.peak_bytes_per_device / 1e9:.1f}{'' if report.fits else ', too large'} | {error:+.0%} |",
        flush=True,
    )
    return abs(error) <= TOLERANCE and (bool(report.fits) or not planned)


if __name__ == "__main__":
    chosen = [JOBS[int(number) - 1] for number in sys.argv[1:]] or JOBS
    sys.exit(0 if all([compare(*job) for job in chosen]) else 1)  # noqa: C419 - every row is wanted
