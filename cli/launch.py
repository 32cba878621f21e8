"""The `llmtrain` executable. It imports little, because it may restart the process."""

import gc
import io
import os
import sys
from importlib.util import find_spec
from pathlib import Path

DEVICE_FILES = Path("/dev")


def main() -> None:
    if _needs_huge_pages(sys.argv[1:]):
        # glibc reads the request for huge pages only when a process starts.
        environment = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An ASCII locale has no block characters.

    gc.set_threshold(50_000)  # By default, a quarter of importing and tracing is spent looking for garbage.

    from llmtrain.cli.app import app

    app()


def _needs_huge_pages(arguments: list[str]) -> bool:
    """XLA:CPU maps its temporaries anew each step, and faulting them in as small pages takes a fifth of the step."""
    if sys.platform != "linux" or arguments[:1] not in (["train"], ["eval"]) or "GLIBC_TUNABLES" in os.environ:
        return False
    if any(word == "--devices" or word.startswith("--devices=") for word in arguments):
        return True
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.startswith("cpu")
    return not _sees_accelerator()


def _sees_accelerator() -> bool:
    """Looks only at device files, which is quicker than `runtime.accelerators`. A wrong answer only costs speed."""
    gpus_are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if not gpus_are_hidden and (_can_open("nvidia[0-9]*") or _can_open("dxg")):  # The second is a GPU under WSL.
        return True
    # Other hardware has such files too, so they count as a TPU only beside its runtime.
    return (_can_open("accel[0-9]*") or _can_open("vfio/[0-9]*")) and find_spec("libtpu") is not None


def _can_open(pattern: str) -> bool:
    return any(os.access(file, os.R_OK | os.W_OK) for file in DEVICE_FILES.glob(pattern))


if __name__ == "__main__":
    main()
