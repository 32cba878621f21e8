"""Installs the peers from their packages, and turns a workload into each one's command line."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "llmtrain-peers"
MAXTEXT, MAXTEXT_JAX = "maxtext==0.2.7", ["jax==0.12.1", "jaxlib==0.12.1"]
PYTORCH = ["torch==2.13.0", "transformers==5.27.1"]
# MaxText lists its needs under its TPU extra. These are for TPUs, other models or its own development.
UNUSED = "libtpu|nvidia|pytype|pylint|importlab|pre-commit|auditwheel|libclang|diffusers|keras|xprof|tensorboard-plugin"
UNUSED += "|httpx2-jsfetch|scipy-stubs|optype|numpy-typing|google-benchmark"

# Our key, and MaxText's.
MAXTEXT_NAMES = {
    "vocab_size": "vocab_size",
    "layers": "base_num_decoder_layers",
    "width": "base_emb_dim",
    "mlp_width": "base_mlp_dim",
    "heads": "base_num_query_heads",
    "kv_heads": "base_num_kv_heads",
    "q_rank": "q_lora_rank",
    "kv_rank": "kv_lora_rank",
    "rope_dim": "qk_rope_head_dim",
    "value_dim": "v_head_dim",
    "experts": "num_experts",
    "top_k": "num_experts_per_tok",
    "dense_layers": "first_num_dense_layers",
    "seq_len": "max_target_length",
    "steps": "steps",
    "stage": "ici_pipeline_parallelism",
    "fsdp": "ici_fsdp_parallelism",
    "expert": "ici_expert_parallelism",
    "microbatches": "num_pipeline_microbatches",
}


def _output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def interpreter(peer: str) -> Path:
    """That of the peer's own environment, which is made on first use."""
    folder = HOME / peer
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        _output("python3.12" if peer == "maxtext" else sys.executable, "-m", "venv", folder)
        install = python, "-m", "pip", "install"
        if peer == "maxtext":
            _output(*install, "--no-deps", MAXTEXT, "uv")
            listed = _output(
                python, "-c", "from importlib.metadata import requires; print(*requires('maxtext'), sep='\\n')"
            )
            needs = [line.partition(";")[0] for line in listed.splitlines() if re.search("extra == .tpu.$", line)]
            wanted = (need for need in needs if not re.match(UNUSED, need))
            _output(
                python, "-m", "uv", "pip", "install", "--compile-bytecode", "--python", python, *MAXTEXT_JAX, *wanted
            )
        else:
            _output(*install, *PYTORCH)
        (folder / "ready").touch()
    return python


def pytorch(workload: dict, options: str, on_gpu: bool) -> list:
    python, device = (sys.executable, "cuda") if on_gpu else (interpreter("pytorch"), "cpu")
    return [python, Path(__file__).with_name("pytorch_peer.py"), json.dumps(workload), device, *options.split()]


def maxtext(workload: dict, options: str, devices: int, scratch: Path) -> list:
    model, train = workload["model"], workload["train"]
    moe = model.get("moe", {})
    ours = {"kv_heads": model["heads"], **moe, **model, **model.get("mla", {}), **train}
    ours |= workload.get("parallelism", {}) | workload.get("pipeline", {})
    settings = {theirs: ours[key] for key, theirs in MAXTEXT_NAMES.items() if key in ours}
    settings["qk_nope_head_dim" if moe else "head_dim"] = model["head_dim"]
    settings["per_device_batch_size"] = train["batch_size"] // devices
    words = f"""run_name=peer base_output_directory={scratch} jax_cache_dir={scratch}/cache hardware=cpu
        skip_jax_distributed_system=true dataset_type=synthetic enable_checkpointing=false log_config=false
        attention=dot_product {options}"""
    if moe:
        words += f" model_name=deepseek3-tiny override_model_config=true base_moe_mlp_dim={moe['width']}"
        words += " megablox=false sparse_matmul=false"
    python = interpreter("maxtext")
    (base,) = python.parents[1].glob("lib/*/site-packages/maxtext/configs/base.yml")
    environment = [
        "JAX_PLATFORMS=cpu",
        "DECOUPLE_GCLOUD=TRUE",
        f"XLA_FLAGS=--xla_force_host_platform_device_count={devices}",
    ]
    program = [python, "-m", "maxtext.trainers.pre_train.train", base]
    return ["env", *environment, *program, *(f"{key}={value}" for key, value in settings.items()), *words.split()]
