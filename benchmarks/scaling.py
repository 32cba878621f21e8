"""How the step's memory grows with the length of a sequence, and its time with the number of experts."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import optax
from timing import temporary_bytes, time_llmtrain

from llmtrain.models.kernels.cpu import fusion_barrier
from llmtrain.trainer.optimizer import make_optimizer
from llmtrain.trainer.plan.plan import make_plan
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.runtime.backend import compiler_options
from llmtrain.trainer.step import Trainer

WORKLOADS = Path(__file__).with_name("workloads")
LENGTHS = (4096, 8192, 16384, 32768)


def update_seconds(experts: int) -> float:
    """Clipping and AdamW alone, as the step applies them."""
    trainer = Trainer(make_plan(resolve_config([str(WORKLOADS / "moe.yml")], [f"model.moe.experts={experts}"]), 1))
    optimizer = make_optimizer(trainer.config.optimizer, trainer.trained_weights, trainer.compute, 1e-3)
    _, params, _, moments = trainer.new_state()
    grads, seconds = optax.tree.scale(0.5, params), []

    @partial(jax.jit, donate_argnums=(0, 1), compiler_options=compiler_options(trainer.compute))
    def update(params: dict, moments: dict, grads: dict) -> tuple[dict, dict]:
        updated, moments = fusion_barrier(
            (optax.apply_updates(params, optimizer.update(grads, moments, params)[0]), moments)
        )
        return updated, optimizer.update(grads, moments, params)[1]

    for _ in range(8):
        started = time.perf_counter()
        params, moments = jax.block_until_ready(update(params, moments, grads))
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[2:])


def main() -> None:
    for workload in ("dense", "moe"):
        preset = WORKLOADS / f"{workload}.yml"
        needs = {n: temporary_bytes(preset, 1, "train.batch_size=1", f"train.seq_len={n}") for n in LENGTHS}
        sizes = (f"{size / 1e9:.2f} GB at {length}" for length, size in needs.items())
        print(f"Temporaries of {workload}, for one sequence:", ", ".join(sizes), flush=True)
    steps: dict[int, list[float]] = {32: [], 128: []}
    with tempfile.TemporaryDirectory() as scratch:
        for number, experts in enumerate([*steps] * 3):
            job = ["--preset", WORKLOADS / "moe.yml", f"model.moe.experts={experts}", "--devices", "1"]
            steps[experts].append(time_llmtrain(job, Path(scratch, str(number)), Path(scratch))["step_seconds"])
    for experts, seconds in steps.items():
        print(
            f"{experts} experts: a step {statistics.median(seconds):.3f} s, the update {update_seconds(experts):.3f} s"
        )


if __name__ == "__main__":
    main()
