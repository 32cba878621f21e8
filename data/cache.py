"""The folder that keeps tokenized data between runs. Hosts may use the same one, and deleting any of it is safe."""

import hashlib
import io
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from llmtrain.data.files import ReadFailure
from llmtrain.data.token_file import TokenFile
from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import cache_folder, local_path
from llmtrain.presets.retry import may_pass, retried, unavailable

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

MAX_BYTES = 32 << 30
# Entries used this long before the process started are never pruned: other hosts may have started earlier.
SPARED_SECONDS = 3600


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


class _Draft(io.FileIO):
    """The temporary file of an entry that is being written."""

    def write(self, content: "ReadableBuffer") -> int:
        """A call that fails has written nothing, so it can be repeated."""
        return retried(partial(super().write, content))


class Cache:
    def __init__(self, folder: str | None) -> None:
        self.folder = (local_path(folder) if folder else cache_folder()) / "tokens"
        self._started = time.time()
        self.last_opened: TokenFile | None = None  # kept open, so that repeated Part.open calls are cheap

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Holds the entry's lock, so that only one of the processes that need the entry writes it."""
        from filelock import FileLock

        with self._writing():
            self._make_folder()
            lock = retried(FileLock(self.folder / f"{name}.lock").acquire)
        with lock:
            yield

    @contextmanager
    def create(self, name: str | None) -> Iterator[BinaryIO]:
        """Gives a file to write, which appears under `name` once it is complete.

        Without a name the file is temporary, and disappears when its last reader closes it.
        """
        # Each writer has its own draft, because locks may not reach other hosts.
        draft = self.folder / f"{name}.{secrets.token_hex(8)}.draft"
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
        """Deletes the least recently used entries down to MAX_BYTES, but spares those that this job may be using."""
        with suppress(OSError):  # another process may be pruning too
            newest_first = sorted(os.scandir(self.folder), key=lambda entry: -entry.stat().st_mtime)
            held = 0
            for entry in newest_first:
                stat, path = entry.stat(), Path(entry.path)  # the entry remembers its first stat
                held += stat.st_size
                is_old = stat.st_mtime < self._started - SPARED_SECONDS
                if is_old and (held > MAX_BYTES or path.suffix == ".draft"):  # a killed job leaves its drafts
                    path.unlink()

    def _make_folder(self) -> None:
        retried(lambda: self.folder.mkdir(parents=True, exist_ok=True))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turns an error from writing to the cache into advice for the user."""
        try:
            yield
        except OSError as error:
            if isinstance(error, ReadFailure) or error.errno is None:  # from reading the data
                raise
            if may_pass(error):
                raise unavailable(self.folder, error) from error
            message = f"Cannot write to {self.folder}: {error.strerror}. Set data.cache_dir to another folder."
            raise UserError(message) from None
