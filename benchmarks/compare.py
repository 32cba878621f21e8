"""Alternates `llmtrain train` with its peers, then rewrites the table and the chart of docs/benchmarks.md.

python benchmarks/compare.py                  # every CPU workload; installs the peers on first use
python benchmarks/compare.py dense --rounds 1
python benchmarks/compare.py --gpu            # the GPU tests too, with this environment's PyTorch and no network
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
import report
import yaml
from timing import temporary_bytes, time_llmtrain, time_peer

HERE = Path(__file__).resolve().parent

HUGE_PAGES = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"]  # which `llmtrain train` gives itself
PLAIN = "PyTorch, usual setup"

COMPILED = "--compile layers --narrow-copy"
DENSE = {"MaxText": "remat_policy=minimal_with_context", "PyTorch": COMPILED}
UNROLLED = "remat_policy=none scan_layers=false"
MOE = {"MaxText": f"{UNROLLED} capacity_factor=-1", "PyTorch": COMPILED}
PIPELINE = "custom_mesh_and_rule=pipeline-large-moe num_layers_per_pipeline_stage=1 pipeline_parallel_layers=4"

# For each workload, each peer's fastest settings.
CPU = {
    "dense": DENSE | {PLAIN: "--compile model"},
    "moe": MOE | {"MaxText, dropping tokens": f"{UNROLLED} capacity_factor=1.25", PLAIN: ""},
    "pipeline": {"MaxText": f"{PIPELINE} capacity_factor=-1"},
    "long-context": DENSE,
    "large-vocabulary": DENSE,
    "many-experts": MOE,
}
GPU = {
    "gpu-dense": {"PyTorch": COMPILED},
    "gpu-moe": {"PyTorch": COMPILED, "PyTorch, not compiled": "--narrow-copy", PLAIN: ""},
}


def run_gpu_tests() -> None:
    """Without conftest.py, which keeps the suite on CPUs."""
    tests = "tests/models/kernels/test_fused_kernels.py", "tests/test_on_accelerator.py"
    sharing = os.environ | {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-m", "pytest", "--noconftest", "--quiet", "--numprocesses=8", *tests]
    if subprocess.run(command, cwd=HERE.parent, env=sharing).returncode:
        sys.exit("The GPU tests failed, so nothing was timed.")


def one_round(name: str, settings: dict[str, str], scratch: Path) -> dict[str, dict]:
    preset = HERE / "workloads" / f"{name}.yml"
    workload = yaml.safe_load(preset.read_text())
    devices, cache = math.prod(workload.get("parallelism", {}).values()), scratch / "compiled"
    job = ["--preset", preset] + ["--devices", str(devices)] * (name in CPU)
    ours = time_llmtrain(job, scratch / "cold", cache)
    if name in CPU:
        ours["warm_first_step_seconds"] = time_llmtrain(job, scratch / "warm", cache, True)["first_step_seconds"]
        ours["temporary_bytes"] = temporary_bytes(preset, devices)
    results = {"llmtrain": ours}
    for peer, options in settings.items():
        (folder := scratch / str(len(results))).mkdir()
        if peer.startswith("MaxText"):
            command = peers.maxtext(workload, options, devices, folder)
        else:
            command = peers.pytorch(workload, options, on_gpu=name in GPU)
        results[peer] = time_peer(command if peer == PLAIN else [*HUGE_PAGES, *command], folder)
    for result in results.values():
        tokens = workload["train"]["batch_size"] * workload["train"]["seq_len"]
        result["tokens_per_second"] = tokens / result.pop("step_seconds")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(CPU | GPU))
    parser.add_argument("--gpu", action="store_true", help="the GPU tests, then one round of the GPU workloads")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(CPU | GPU):
        parser.error(f"{unknown.pop()} is not a workload. Choose from: {', '.join(CPU | GPU)}.")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]  # one card each
    if options.gpu:
        run_gpu_tests()
    stored = HERE / "results.json"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    for name in options.workloads or (GPU if options.gpu else CPU):
        results[name] = []
        for _ in range(options.rounds or (1 if name in GPU else 3)):
            with tempfile.TemporaryDirectory() as scratch:
                results[name].append(one_round(name, (CPU | GPU)[name], Path(scratch)))
            print(
                name, {who: round(result["tokens_per_second"]) for who, result in results[name][-1].items()}, flush=True
            )
        results = {name: results[name] for name in CPU | GPU if name in results}
        stored.write_text(
            json.dumps(json.loads(json.dumps(results), parse_float=lambda x: round(float(x), 1)), indent=1) + "\n"
        )
        report.write(results, HERE.parent / "docs")


if __name__ == "__main__":
    main()
