"""Keeps compiled programs between launches.

JAX makes the keys and the contents. Its own store writes in place, under one lock for all hosts, and never replaces
an entry that a killed writer left short, so the files are kept here.
"""

import hashlib
import os
import platform
import secrets
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from llmtrain.presets.paths import cache_folder, local_path

MAX_BYTES, MAX_ENTRIES = 2 << 30, 2000
SUFFIX = ".program"


class ProgramStore:
    """It only saves time, so a folder that cannot be read or written counts as empty."""

    def __init__(self, folder: Path, machine: str) -> None:
        self._path, self.machine = folder, machine  # JAX reads _path

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            stored = self._file(key).read_bytes()
            if stored[4:] and stored[:4] == _checksum(stored[4:]):
                with suppress(OSError):
                    self._file(key).touch()
                return stored[4:]
            self._file(key).unlink()
        return None

    def put(self, key: str, value: bytes) -> None:
        draft = self._path / f"draft-{secrets.token_hex(8)}{SUFFIX}"  # pruned like any entry, if it is left behind
        with suppress(OSError):
            if self._file(key).exists():  # another host was quicker
                return
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)  # its contents get executed
            try:
                draft.write_bytes(_checksum(value) + value)
                draft.replace(self._file(key))
            finally:
                draft.unlink(missing_ok=True)
            self._prune()

    def _file(self, key: str) -> Path:
        return self._path / (hashlib.sha256(f"{self.machine} {key}".encode()).hexdigest()[:40] + SUFFIX)

    def _prune(self) -> None:
        entries = [(path.stat(), path) for path in self._path.glob(f"*{SUFFIX}")]
        total = 0
        for rank, (stat, path) in enumerate(sorted(entries, key=lambda entry: -entry[0].st_mtime_ns)):
            total += stat.st_size
            if total > MAX_BYTES or rank >= MAX_ENTRIES:
                path.unlink(missing_ok=True)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _processor() -> str:
    """Programs for a CPU use all of its instructions, and a home folder may be shared with CPUs that have fewer."""
    info = Path("/proc/cpuinfo")
    first = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else [platform.node()]
    return platform.machine() + "".join(
        line for line in first if line.startswith(("flags", "Features")) or ":" not in line
    )


def use_compile_cache(setting: str | None) -> None:
    """Must come before the first compile. `auto` gives way to JAX's own cache, where that is set up."""
    import jax
    from jax._src import compilation_cache, compiler

    def write(key: str, seconds: float, name: str, backend: Any, executable: Any, *callbacks: Any) -> None:
        """JAX's own writes on host 0 alone, but hosts need not share the folder, and on CPUs their keys differ."""
        if not any(callbacks):  # which later releases of JAX do not pass
            with suppress(RuntimeError):  # a program that cannot be serialized
                compilation_cache.put_executable_and_time(key, name, executable, backend, int(seconds))

    if setting is None or (setting == "auto" and "JAX_COMPILATION_CACHE_DIR" in os.environ):
        return
    folder = (cache_folder() / "compiled" if setting == "auto" else local_path(setting)).absolute()
    store = ProgramStore(folder, _processor())
    compilation_cache.get_file_cache = lambda path: (store, path)  # type: ignore[assignment,return-value]
    compiler._cache_write = write  # type: ignore[assignment]
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # they would grow without a bound


def compile_every_program() -> None:
    """Turns off every cache, JAX's own too. It is for several GPU hosts, and must come before the first compile.

    They share out XLA's autotuning, so one that compiles would wait forever for one that had the program in its cache.
    And programs that were tuned apart may order their collectives differently, which also hangs.
    """
    import jax

    jax.config.update("jax_enable_compilation_cache", False)
