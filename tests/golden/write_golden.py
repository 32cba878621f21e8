"""Writes the loss curves and sharding dumps that test_golden.py compares with.

    python tests/golden/write_golden.py

Run it when a change is meant to alter them, and read the diff. It uses only the `llmtrain` command.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
SMALL = """model.width=32 model.mlp_width=48 model.head_dim=8 train.seq_len=24 train.batch_size=8 train.dtype=float32
    train.steps=12 train.eval_every=6 train.eval_sequences=8 optimizer.learning_rate=0.01 run.compile_cache=null"""
# Each is a preset, a number of devices and settings.
CURVES = {
    "one-device": ("llama-tiny", 1, f"{SMALL} model.layers=2"),
    "fsdp": ("pure-fsdp", 4, f"{SMALL} model.layers=2 model.moe.experts=4 train.grad_accum=2 optimizer.name=muon"),
    "ds3-large-pp": ("ds3-large-pp", 8, SMALL),
}
CURVE_FIELDS = ("loss", "grad_norm", "learning_rate", "balance_loss", "eval_loss")
# The sizes that give each of a mesh preset's roles an axis.
MESHES = {
    "default": "parallelism.data=2 parallelism.fsdp=2 parallelism.tensor=2 parallelism.expert=2 parallelism.context=2",
    "pure-fsdp": "parallelism.fsdp=8",
    "2d-fsdp": "parallelism.fsdp=4 parallelism.fsdp_transpose=2",
    "ep-as-cp": "parallelism.fsdp=2 parallelism.expert=4",
    "ds3-large-pp": "parallelism.stage=2 parallelism.fsdp=2 parallelism.expert=2 parallelism.tensor=2",
}
DEVICES = {"default": 32, "ds3-large-pp": 16}
MODELS = ("qwen3-8b", "deepseek3-671b")


def data_settings():
    """Writes uneven documents into the working folder. The built-in text would not do, as it changes with Python."""
    rng = random.Random(0)
    words = [rng.randbytes(rng.randint(1, 3)).hex() for _ in range(20)]
    for name, rows in (("train", 200), ("held-out", 10)):
        texts = (" ".join(rng.choices(words, k=rng.randint(1, 12))) for _ in range(rows))
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return ["data.path=train.jsonl", "data.eval_path=held-out.jsonl"]


def curve_of(steps):
    return [{field: step[field] for field in CURVE_FIELDS if field in step} for step in steps]


def sharding_dump(mesh, run_command):
    lines = []
    for model in MODELS:
        job = ["--preset", mesh, "--preset", model, *MESHES[mesh].split(), "data.path=synthetic", "train.batch_size=64"]
        report = json.loads(run_command("shard-plan", *job, "--devices", DEVICES.get(mesh, 8), "--tensors", "--json"))
        lines.append(f"# {model} on {' '.join(f'{axis}={size}' for axis, size in report['mesh'].items() if size > 1)}")
        for tensor in report["tensors"] + report["activations"]:
            axes = (f"{name or '_'}/{'+'.join(on)}" for name, on in zip(tensor["logical"], tensor["spec"], strict=True))
            lines.append(f"{tensor['name']} {tensor['shape']} {' '.join(axes)} -> {tensor['shard_shape']}")
    return "\n".join(lines) + "\n"


def llmtrain(*words):
    command = [sys.executable, "-P", "-m", "llmtrain.cli.launch", *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


if __name__ == "__main__":
    import contextlib

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for mesh in MESHES:
            (HERE / f"sharding-{mesh}.txt").write_text(sharding_dump(mesh, llmtrain))
        for name, (preset, devices, settings) in CURVES.items():
            llmtrain(
                "train",
                "--preset",
                preset,
                "--devices",
                devices,
                *settings.split(),
                *data_settings(),
                f"run.dir={name}",
            )
            steps = map(json.loads, Path(name, "metrics.jsonl").read_text().splitlines())
            (HERE / f"curve-{name}.jsonl").write_text("".join(json.dumps(step) + "\n" for step in curve_of(steps)))
