"""Finds a machine's accelerators without JAX's plugins, and refuses to fall back to the CPU if they do not start."""

import logging
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmtrain.presets.errors import UserError
from llmtrain.trainer.runtime import jax_internals

SYSTEM = Path("/")
LEAST_DRIVER = 580  # for CUDA 13, which the cuda extra installs
USE_THE_CPU = "To use the CPU all the same, set JAX_PLATFORMS=cpu."
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"  # how a GPU shows on the PCI bus

# JAX tries to start its devices once, and from then on offers the CPU. A later call must refuse as the first one did.
_refusal: str | None = None


def visible_gpus() -> list[str]:
    """Names the GPUs that this process may use, without starting them. No two GPUs in a cluster share a name."""
    gpus = [line for line in _nvidia_smi("-L") if line.startswith("GPU ")]
    chosen = _chosen_gpus()
    if not gpus or chosen is None:
        return gpus
    return [f"{entry} from {gpus[0]}" for entry in chosen]


def will_use_accelerator() -> bool:
    """Says, without starting any device, whether this process is to compute on a GPU or a TPU."""
    return not _cpu_is_chosen() and (jax_internals.has_tpu() or _has_gpu())


def start_platform() -> str:
    """Starts JAX's devices unless they have started, and returns "cpu", "gpu" or "tpu"."""
    import jax

    global _refusal
    if not jax_internals.devices_have_started():
        _refusal = _start_devices()
    elif _cpu_is_chosen():
        _refusal = None
    if _refusal:
        raise UserError(f"{_refusal} {USE_THE_CPU}")
    return jax.default_backend()


def _start_devices() -> str | None:
    """Returns what went wrong, if anything. When a plugin is missing or does not load, JAX silently takes the CPU."""
    import jax

    if not _chosen_platforms() and not jax_internals.has_tpu() and _chosen_gpus() == []:
        jax.config.update("jax_platforms", "cpu")
    logger, platform, failure = jax_internals.plugin_logger(), None, None
    with _warnings_held_back(logger) as records:
        try:
            platform = jax.default_backend()
        except (RuntimeError, AssertionError) as error:  # JAX asserts that JAX_PLATFORMS leaves it a platform.
            failure = _one_line(error) or f"JAX_PLATFORMS={_chosen_platforms()} finds no device"
    if platform not in ("cpu", None):
        for record in records:
            logger.handle(record)
        return None
    if will_use_accelerator():
        cause = _plugin_failure(records) or failure
        if jax_internals.has_tpu():
            return f"This machine has a TPU, but {_tpu_trouble(cause)}"
        return f"This machine has an NVIDIA GPU, but {_gpu_trouble(cause)}"
    return f"JAX cannot start its devices: {failure}." if failure else None


def _chosen_platforms() -> str:
    import jax

    return jax.config.jax_platforms or ""  # type: ignore[attr-defined]


def _cpu_is_chosen() -> bool:
    return _chosen_platforms().startswith("cpu")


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
    """Whether the job has a GPU, even a broken one. A scheduler hides others by denying access to their files."""
    if _chosen_gpus() == []:
        return False
    if visible_gpus() or any(os.access(node, os.R_OK | os.W_OK) for node in SYSTEM.glob("dev/nvidia[0-9]*")):
        return True
    # A driver that is installed but not loaded, as after an update of the kernel, leaves only the card to be seen.
    if not shutil.which("nvidia-smi") or (SYSTEM / "proc/driver/nvidia").exists():
        return False
    return any(_is_nvidia_gpu(card) for card in SYSTEM.glob("sys/bus/pci/devices/*"))


def _is_nvidia_gpu(card: Path) -> bool:
    vendor, pci_class = (card / "vendor").read_text(), (card / "class").read_text()
    return vendor.startswith(NVIDIA_VENDOR) and pci_class.startswith(DISPLAY_CLASS)


def _chosen_gpus() -> list[str] | None:
    """The entries of CUDA_VISIBLE_DEVICES, or None if it is not set. Slurm writes NoDevFiles for no GPU."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return None
    return [entry for entry in chosen.split(",") if entry.strip() not in ("", "-1", "NoDevFiles")]


def _nvidia_smi(*options: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    return subprocess.run(["nvidia-smi", *options], capture_output=True, text=True).stdout.splitlines()


def _plugin_failure(records: list[logging.LogRecord]) -> str | None:
    for record in filter(jax_internals.is_plugin_failure, records):
        if record.exc_info:
            _, error, _ = record.exc_info
            return _one_line(error)
        return _one_line(record.getMessage())
    return None


def _one_line(error: object) -> str:
    return " ".join(str(error).split())[:400].rstrip(".")


@contextmanager
def _warnings_held_back(logger: logging.Logger) -> Iterator[list[logging.LogRecord]]:
    """Collects the logger's warnings and errors in place of showing them, since they come with tracebacks."""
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
