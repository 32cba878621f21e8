"""The lock on a local folder. Child processes can inherit it, and it then lasts until the last of them has ended."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from llmtrain.presets.errors import UserError
from llmtrain.presets.retry import retried_at

LOCK = ".lock"
MARKER = ".lock-marker"  # its presence is the lock, on a file system without flock


class FolderTaken(UserError):
    def __init__(self, path: object) -> None:
        super().__init__(f"Another job is writing to {path}. Stop it, or choose another run.dir.")


@contextmanager
def lock_folder(folder: Path, shown_as: object) -> Iterator[int]:
    """Yields the lock's descriptor. Folders that were made only for the lock's sake are removed with it."""
    made = list(takewhile(lambda path: not path.exists(), [folder, *folder.parents]))
    with ExitStack() as held:
        while True:
            descriptor = retried_at(folder, lambda: _open(folder))
            held.callback(os.close, descriptor)
            if not retried_at(folder, lambda: _try_lock(descriptor, folder, held)):  # noqa: B023
                raise FolderTaken(shown_as)
            if os.fstat(descriptor).st_nlink:  # with no links, the file was just removed by its last holder
                break
        try:
            yield descriptor
        finally:
            with suppress(OSError):
                if {path.name for path in folder.iterdir()} <= {LOCK, MARKER}:
                    (folder / LOCK).unlink()
                    held.close()
                    for path in made:
                        path.rmdir()


def _open(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    return os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)


def _try_lock(descriptor: int, folder: Path, held: ExitStack) -> bool:
    from filelock import SoftFileLock, Timeout

    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOTSUP):  # as on Lustre without its flock option
                raise
            held.enter_context(SoftFileLock(folder / MARKER).acquire(blocking=False))
    except (BlockingIOError, Timeout):
        return False
    return True
