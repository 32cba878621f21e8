"""Runs the compiler in a process of its own. XLA aborts on some faults, and reports others only in its log."""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


def run_isolated(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> tuple[Result | None, str]:
    """The result, or None if the process died, and all that it printed."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (log,)) as pool:
            try:
                result = pool.submit(function, *arguments).result()
            except BrokenProcessPool:
                result = None
        return result, log.read_text(errors="replace")


def _prepare(log: Path) -> None:
    """Runs before JAX is imported."""
    # A cached program, or a quieter log, would hide the partitioner's warnings.
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="1", JAX_ENABLE_COMPILATION_CACHE="false")
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for the compiler to finish
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
