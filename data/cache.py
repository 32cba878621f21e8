"""The folder that keeps tokenized data between runs. Hosts may share it, and deleting any of it is safe."""

import hashlib
import io
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from llmtrain.data.files import ReadFailure
from llmtrain.data.token_file import TokenFile
from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import cache_folder, local_path
from llmtrain.presets.retry import may_pass, retried, unavailable

MAX_BYTES = 32 << 30
SPARED_SECONDS = 3600  # other hosts of the job have other clocks, and may have started earlier


def digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


class _Draft(io.FileIO):
    def write(self, content: Any) -> int:
        """A call that fails has written nothing, so it can be repeated."""
        return retried(partial(super().write, content))


class Cache:
    def __init__(self, folder: str | None) -> None:
        self.folder = (local_path(folder) if folder else cache_folder()) / "tokens"
        self._started = time.time()
        self.last_opened: TokenFile | None = None  # held, so that asking one part many questions opens it once

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """So that of the processes that want an entry, one writes it."""
        from filelock import FileLock

        with self._writing():
            self._make_folder()
            lock = retried(FileLock(self.folder / f"{name}.lock").acquire)
        with lock:
            yield

    @contextmanager
    def create(self, name: str | None) -> Iterator[BinaryIO]:
        """An entry that appears once it is whole. One without a name is gone once its last reader has closed it."""
        draft = self.folder / f"{name}.{secrets.token_hex(8)}.draft"  # its own, as locks may not reach other hosts
        try:
            with self._writing():
                self._make_folder()
                with io.BufferedRandom(retried(lambda: _Draft(draft, "w+"))) as file:
                    if not name:
                        draft.unlink(missing_ok=True)
                    yield file
                if name:
                    with suppress(FileNotFoundError):  # the cache was deleted meanwhile
                        retried(lambda: draft.replace(self.folder / name))
        finally:
            with suppress(OSError):
                draft.unlink()

    def mark_used(self, name: str) -> None:
        with suppress(OSError):  # it may be gone, or another user's
            os.utime(self.folder / name)

    def open(self, name: str) -> BinaryIO:
        self.mark_used(name)
        return (self.folder / name).open("rb")

    def prune(self) -> None:
        """Drops the entries that went unused the longest, down to MAX_BYTES, but none that was used of late."""
        with suppress(OSError):  # another process may be pruning too
            entries = [(entry.stat(), Path(entry.path)) for entry in os.scandir(self.folder)]
            held = 0
            for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                held += stat.st_size
                is_old = stat.st_mtime < self._started - SPARED_SECONDS
                if is_old and (held > MAX_BYTES or path.suffix == ".draft"):  # a killed job leaves its drafts
                    path.unlink()

    def _make_folder(self) -> None:
        retried(lambda: self.folder.mkdir(parents=True, exist_ok=True))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, ReadFailure) or error.errno is None:  # from reading the data
                raise
            if may_pass(error):
                raise unavailable(self.folder, error) from error
            message = f"Cannot write to {self.folder}: {error.strerror}. Set data.cache_dir to another folder."
            raise UserError(message) from None
