"""The folder that keeps tokenized data between runs. Hosts may share it, and deleting any of it is safe."""

import errno
import hashlib
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from llmtrain.data.token_file import TokenFile
from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import cache_folder, local_path

MAX_BYTES = 32 << 30
SPARED_SECONDS = 3600  # other hosts of the job have other clocks, and may have started earlier
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: str | None) -> None:
        self.folder = (local_path(folder) if folder else cache_folder()) / "tokens"
        self._started = time.time()
        self.last_opened: TokenFile | None = None  # held, so that asking one part many questions opens it once

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """So that of the processes that want an entry, one writes it."""
        from filelock import FileLock

        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / f"{name}.lock").acquire()
        except OSError as error:
            raise self._cannot_write(error) from None
        with lock:
            yield

    @contextmanager
    def create(self, name: str | None) -> Iterator[BinaryIO]:
        """An entry that appears once it is whole. One without a name is gone once its last reader has closed it."""
        draft = self.folder / f"{name}.{secrets.token_hex(4)}.draft"  # its own, as locks may not reach other hosts
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            file = draft.open("w+b") if name else tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        except OSError as error:
            raise self._cannot_write(error) from None
        try:
            with file:
                yield file
            if name:
                with suppress(FileNotFoundError):  # the cache was deleted meanwhile
                    draft.replace(self.folder / name)
        except OSError as error:  # any other kind comes from reading the data
            raise (self._cannot_write(error) if error.errno in DISK_FULL else error) from None
        finally:
            draft.unlink(missing_ok=True)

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

    def _cannot_write(self, error: OSError) -> UserError:
        return UserError(f"Cannot write to {self.folder}: {error.strerror}. Set data.cache_dir to another folder.")
