"""Finds a machine's accelerators without JAX's plugins, and refuses to take the CPU for one that does not start."""

import logging
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmtrain.presets.errors import UserError

SYSTEM = Path("/")
LEAST_DRIVER = 580  # for CUDA 13, which the cuda extra installs
USE_THE_CPU = "To use the CPU all the same, set JAX_PLATFORMS=cpu."


def visible_gpus() -> list[str]:
    """A name for each that no other GPU in the cluster has, found without starting them."""
    gpus = [line for line in _nvidia_smi("-L") if line.startswith("GPU ")]
    if not gpus or (chosen := _chosen_gpus()) is None:
        return gpus
    return [f"{entry} from {gpus[0]}" for entry in chosen]


def start_platform() -> str:
    """Starts JAX's devices. When a plugin is missing or does not load, JAX only logs that and takes the CPU."""
    import jax
    from jax._src import hardware_utils

    has_tpu = hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0
    asked = jax.config.jax_platforms or ""  # type: ignore[attr-defined]
    if not asked and not has_tpu and _chosen_gpus() == []:
        jax.config.update("jax_platforms", asked := "cpu")
    logger, failure = logging.getLogger("jax._src.xla_bridge"), None
    with _held_back(logger) as records:
        try:
            platform = jax.default_backend()
        except (RuntimeError, AssertionError) as error:  # the second, if JAX_PLATFORMS leaves no platform at all
            platform, failure = "none", _one_line(error) or f"JAX_PLATFORMS={asked} finds no device"
    if platform not in ("cpu", "none"):
        for record in records:
            logger.handle(record)
        return platform
    if not asked.startswith("cpu"):
        logged = [each.exc_info[1] if each.exc_info else each.getMessage() for each in records if _is_failure(each)]
        cause = _one_line(logged[0]) if logged else failure
        if has_tpu:
            raise UserError(f"This machine has a TPU, but {_tpu_trouble(cause)} {USE_THE_CPU}")
        if _has_gpu():
            raise UserError(f"This machine has an NVIDIA GPU, but {_gpu_trouble(cause)} {USE_THE_CPU}")
    if failure:
        raise UserError(f"JAX cannot start its devices: {failure}. {USE_THE_CPU}")
    return platform


def _tpu_trouble(cause: str | None) -> str:
    if not cause:
        return "JAX has no runtime for it. Install llmtrain[tpu]."
    return f"its runtime did not start ({cause}). End any other process that holds it, or reinstall llmtrain[tpu]."


def _gpu_trouble(cause: str | None) -> str:
    if not cause:
        return "JAX has no CUDA plugin that finds it. Install llmtrain[cuda]."
    versions = _nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader")
    major = versions[0].partition(".")[0] if versions else ""
    if not major.isdigit():
        fix = f"Install or reload an NVIDIA driver, {LEAST_DRIVER} or newer, so that nvidia-smi lists the GPU."
    elif int(major) < LEAST_DRIVER:
        fix = (
            f"The driver is {versions[0]}, and CUDA 13 needs {LEAST_DRIVER}. Update it, or change to CUDA 12: "
            'pip uninstall jax-cuda13-plugin jax-cuda13-pjrt; pip install "jax[cuda12]".'
        )
    else:
        fix = "Check that the GPU is free, take other CUDA libraries off LD_LIBRARY_PATH, or reinstall llmtrain[cuda]."
    return f"JAX's CUDA plugin did not start ({cause}). {fix}"


def _has_gpu() -> bool:
    """A scheduler hides the GPUs that a job was not given, by denying access to their device files."""
    if _chosen_gpus() == []:
        return False
    if visible_gpus() or any(os.access(node, os.R_OK | os.W_OK) for node in SYSTEM.glob("dev/nvidia[0-9]*")):
        return True
    # A driver that is installed but not loaded, as after an update of the kernel, leaves only the card to be seen.
    if not shutil.which("nvidia-smi") or (SYSTEM / "proc/driver/nvidia").exists():
        return False
    return any(
        (card / "vendor").read_text().startswith("0x10de") and (card / "class").read_text().startswith("0x03")
        for card in SYSTEM.glob("sys/bus/pci/devices/*")
    )


def _chosen_gpus() -> list[str] | None:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return [entry for entry in chosen.split(",") if entry.strip() not in ("", "-1", "NoDevFiles")]  # Slurm's "none"


def _nvidia_smi(*options: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    return subprocess.run(["nvidia-smi", *options], capture_output=True, text=True).stdout.splitlines()


def _is_failure(record: logging.LogRecord) -> bool:
    return record.getMessage().startswith("Jax plugin configuration error")


def _one_line(error: object) -> str:
    return " ".join(str(error).split())[:400].rstrip(".")


@contextmanager
def _held_back(logger: logging.Logger) -> Iterator[list[logging.LogRecord]]:
    """Its warnings and errors, which come with tracebacks."""
    records: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            records.append(record)
        return record.levelno < logging.WARNING

    logger.addFilter(passes)
    try:
        yield records
    finally:
        logger.removeFilter(passes)
