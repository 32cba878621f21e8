"""Keeps compiled programs between launches.

JAX makes the keys and the contents, and `ProgramStore` keeps the files. `jax_internals.caching_in` and
`caching_on_every_host` say why JAX's own cache does not serve.
"""

import hashlib
import os
import platform
import secrets
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from llmtrain.presets.paths import cache_folder, local_path
from llmtrain.trainer.runtime import jax_internals

MAX_BYTES, MAX_ENTRIES = 2 << 30, 2000
SUFFIX = ".program"
CHECKSUM_BYTES = 4

_lock = threading.Lock()
_folder_in_use: Path | None = None
_changes_to_jax = ExitStack()  # Closing it gives JAX its own cache back.


def use_compile_cache(setting: str | None) -> None:
    """Applies `run.compile_cache` to the programs that this process compiles from here on. It may be called again."""
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    global _folder_in_use
    with _lock:
        folder = _choose_folder(setting)
        if folder == _folder_in_use:
            return
        _changes_to_jax.close()
        if folder:
            _changes_to_jax.enter_context(jax_internals.caching_in(ProgramStore(folder, _describe_cpu())))
            _changes_to_jax.enter_context(jax_internals.caching_on_every_host())
            _changes_to_jax.enter_context(_jax_option("jax_compilation_cache_dir", str(folder)))
            # XLA's own caches would grow without a bound.
            _changes_to_jax.enter_context(_jax_option("jax_persistent_cache_enable_xla_caches", "none"))
        _folder_in_use = folder
        reset_cache()  # JAX holds on to the first store that it opens.


def compile_every_program() -> None:
    """Turns off every cache, JAX's own too, as a job of several GPU hosts needs.

    Such hosts share out XLA's autotuning, so one that compiles would wait forever for one that had the program in its
    cache. And programs that were tuned apart may order their collectives differently, which also hangs.
    """
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()  # JAX reads that option once.


def _choose_folder(setting: str | None) -> Path | None:
    """`auto` gives way to JAX's own cache where the user has set that up."""
    import jax

    if setting is None:
        return None
    if setting != "auto":
        return local_path(setting).absolute()
    jax_folder = jax.config.values["jax_compilation_cache_dir"]
    if "JAX_COMPILATION_CACHE_DIR" in os.environ or (jax_folder and jax_folder != str(_folder_in_use)):
        return None
    return (cache_folder() / "compiled").absolute()


@contextmanager
def _jax_option(name: str, value: str) -> Iterator[None]:
    """Sets an option for all threads, and sets it back at the end unless the user has changed it since."""
    import jax

    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        if jax.config.values[name] == value:
            jax.config.update(name, before)


class ProgramStore:
    """A folder with one file for each program, which holds a checksum and then the program.

    It only saves time, so a folder that cannot be read or written counts as empty.
    """

    def __init__(self, folder: Path, cpu: str) -> None:
        self._path = folder  # JAX reads it by this name.
        self._cpu = cpu

    def get(self, key: str) -> bytes | None:
        file = self._file(key)
        with suppress(OSError):
            stored = file.read_bytes()
            checksum, program = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
            if program and checksum == _checksum(program):
                with suppress(OSError):
                    file.touch()  # Pruning drops the files that went unused the longest.
                return program
            file.unlink()
        return None

    def put(self, key: str, value: bytes) -> None:
        # A draft that a killed writer leaves behind is pruned like any entry.
        draft = self._path / f"draft-{secrets.token_hex(8)}{SUFFIX}"
        with suppress(OSError):
            if self._file(key).exists():  # Another host was quicker.
                return
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)  # It is private, since its contents get executed.
            try:
                draft.write_bytes(_checksum(value) + value)
                draft.replace(self._file(key))
            finally:
                draft.unlink(missing_ok=True)
            self._prune()

    def _file(self, key: str) -> Path:
        return self._path / (hashlib.sha256(f"{self._cpu} {key}".encode()).hexdigest()[:40] + SUFFIX)

    def _prune(self) -> None:
        stats = {path: path.stat() for path in self._path.glob(f"*{SUFFIX}")}
        newest_first = sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True)
        total_bytes = 0
        for count, path in enumerate(newest_first, start=1):
            total_bytes += stats[path].st_size
            if total_bytes > MAX_BYTES or count > MAX_ENTRIES:
                path.unlink(missing_ok=True)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES)


def _describe_cpu() -> str:
    """Programs for a CPU use all of its instructions, and a home folder may be shared with CPUs that have fewer."""
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return platform.machine() + platform.node()
    first_core, _, _ = cpuinfo.read_text().partition("\n\n")
    instruction_sets = [line for line in first_core.splitlines() if line.startswith(("flags", "Features"))]
    return platform.machine() + "".join(instruction_sets)
