"""Row offsets for formats that do not store them: built once, and shared through a cache folder."""

import hashlib
import os
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from llmtrain.data.files import DataFile
from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import cache_folder, local_path

# Yields each row's offset, size in bytes, and the running checksum of the rows so far.
Scan = Callable[[], Iterator[tuple[int, int, int]]]

WORD = 8


def cache_entry(folder: str | None, file: DataFile, kind: str, write: Callable[[Path], None]) -> Path:
    """The path of something derived from `file`. Of the processes that share the folder, only one writes it."""
    from filelock import FileLock

    cache = local_path(folder) if folder else cache_folder()
    path = cache / hashlib.sha256(repr((file.name, file.size, file.stamp, kind)).encode()).hexdigest()[:32]
    if not path.exists():
        try:
            cache.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path.with_suffix(".lock")).acquire()
        except OSError as error:
            raise UserError(
                f"Cannot write to {cache}: {error.strerror}. Set data.cache_dir to another folder."
            ) from None
        with lock:
            if not path.exists():
                write(draft := path.with_suffix(".tmp"))
                file.check_unchanged()
                draft.replace(path)
    return path


class RowIndex:
    """On disk it is 64-bit words: each row's offset, then the rows' total size, then their checksum."""

    def __init__(self, folder: str | None, file: DataFile, kind: str, scan: Scan) -> None:
        kind = f"index 1 of {kind}, {file.sampled_checksum()}"  # a modification time may be preserved, or unknown
        self._locate = lambda: cache_entry(folder, file, kind, lambda path: _write_index(path, scan))
        path = self._locate()
        self.rows = path.stat().st_size // WORD - 2
        self.row_bytes, self.checksum = map(int, np.fromfile(path, "<i8", offset=self.rows * WORD))

    def offset(self, row: int) -> int:
        # Located each time, so that clearing the cache under a running job only costs another scan.
        return int(np.fromfile(self._locate(), "<i8", count=1, offset=row * WORD)[0])


def _write_index(path: Path, scan: Scan) -> None:
    words, total, last_checksum = array("q"), 0, 0
    with path.open("wb") as out:
        for offset, size, checksum in scan():
            words.append(offset)
            total, last_checksum = total + size, checksum
            if len(words) == 1 << 16:
                words.tofile(out)
                del words[:]
        words.extend((total, last_checksum))
        words.tofile(out)
        out.flush()
        os.fsync(out.fileno())  # a short index would read as a shorter file
