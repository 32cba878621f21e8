"""Sets the planner's step times beside measured ones. It prints a table of docs/planning.md, which has the sources."""

from planner_memory import overrides_from

from llmtrain.presets.hardware import parse_topology
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.plan.without_data import plan_without_data
from llmtrain.trainer.planner.search import Planner

# The trainer, the job as in planner_memory.py, and the seconds a step. Some sources give tokens a second a GPU.
RUNS = [
    ("llmtrain", "benchmarks/workloads/gpu-dense.yml h100:1", 0.581),
    ("llmtrain", "benchmarks/workloads/gpu-moe.yml h100:1", 0.164),
    ("MaxText", "llama2-7b h100:8 seq_len=4096 batch_size=16", 0.721),
    ("MaxText", "llama2-70b h100:64 seq_len=4096 batch_size=128 remat=full", 6.999),
    ("MaxText", "llama2-70b h100:2048 seq_len=4096 batch_size=4096 data=16 remat=full", 7.066),
    ("MaxText", "llama2-70b v6e:256 seq_len=4096 batch_size=512 remat=full", 9.052),
    ("torchtitan", "llama3.1-8b h100:128 seq_len=8192 batch_size=256", 2 * 8192 / 6514),
    ("torchtitan", "llama3-8b a100:64 seq_len=8192 batch_size=64", 8192 / 2973),
    ("torchtitan", "llama3-70b a100:64 seq_len=8192 batch_size=64 remat=full", 8192 / 331),
    (
        "DeepSeek",
        "deepseek3-671b h100:2048 seq_len=4096 batch_size=16384 data=2 stage=16 expert=64",
        16384 * 4096 * 180e3 * 3600 / 1e12 / 2048,
    ),
]

if __name__ == "__main__":
    for trainer, line, seconds in RUNS:
        preset, cluster, *words = line.split()
        config, topology = resolve_config([preset], overrides_from(words)), parse_topology(cluster)
        estimate = Planner(config, topology).estimate(plan_without_data(config, topology.devices)).step_seconds
        print(
            f"| {trainer} | {config.model.name} | {cluster} | {' '.join(words)} | {seconds:.3g} | {estimate:.3g} "
            f"| {estimate / seconds - 1:+.0%} |"
        )
