"""A run's folder: its paths, who holds it, and the upload of its growing files to a bucket."""

import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from llmtrain.presets.errors import UserError, describe, naming
from llmtrain.presets.paths import cache_folder, local_path
from llmtrain.presets.remote import limit_waits
from llmtrain.presets.retry import REQUEST_SECONDS, may_pass, retried, retried_at, unavailable
from llmtrain.trainer.cluster.launcher import Hold
from llmtrain.trainer.store import bucket
from llmtrain.trainer.store.folder_lock import LOCK, FolderTaken, lock_folder

HOLDER_VARIABLE = "LLMTRAIN_FOLDER_HOLDER"  # a launcher sets it for its hosts
UPLOAD_SECONDS = 30.0
PARTING_SECONDS = 4.0  # how long the last requests to a bucket may hold up an error's report


class _FileStamp(NamedTuple):
    size: int
    modified_ns: int


class RunFolder:
    """Files that grow are written to `local`. That is the folder itself, unless the folder is in a bucket.

    In a bucket, a path's `glob`, `unlink` and `rename` read the whole path as a pattern, so none is used here.
    """

    def __init__(self, path: str) -> None:
        self.in_bucket = path.startswith("gs://")
        if "://" in path and not self.in_bucket:
            raise UserError(
                f"run.dir={path} is neither a local path nor a gs:// URL. Use a disk or a shared file system. "
                "A mounted S3 bucket will not do, as it cannot rename."
            )
        self.path: Path = _bucket_path(path) if self.in_bucket else local_path(path).absolute()
        self.local = cache_folder() / "runs" / path.removeprefix("gs://").strip("/") if self.in_bucket else self.path
        self.record = self.path / "run.json"
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.local / "metrics.jsonl"
        self.tensorboard = self.local / "tensorboard"
        self._lease: bucket.Lease | None = None
        self._uploaded: dict[Path, _FileStamp] = {}
        self._uploading = threading.Lock()

    @classmethod
    def new(cls, model_name: str) -> "RunFolder":
        """A new folder under runs/, named after the time and the model."""
        name = "".join(character if character.isalnum() else "-" for character in model_name[:40])
        return cls(f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(2)}")

    def is_run(self) -> bool:
        return retried_at(self.record, self.record.exists)

    def has_trained(self) -> bool:
        """A checkpoint that was set aside counts, since it holds this run's weights."""
        metrics = self.path / self.metrics.name
        has_metrics = retried_at(metrics, lambda: metrics.exists() and _size(metrics) > 0)
        return has_metrics or bool(self.names_in(self.checkpoints))

    def saved_steps(self) -> list[int]:
        """The steps of the whole checkpoints, in order."""
        steps = sorted(int(name) for name in self.names_in(self.checkpoints) if re.fullmatch("0|[1-9][0-9]*", name))
        if not self.in_bucket:
            return steps
        # In a bucket a checkpoint is written in place, and its last file marks it as whole.
        marks = {step: self.checkpoints / str(step) / "commit_success.txt" for step in steps}
        return [step for step, mark in marks.items() if retried_at(mark, mark.exists)]

    def names_in(self, folder: Path) -> list[str]:
        """Empty if there is no such folder."""
        with suppress(FileNotFoundError, NotADirectoryError):
            # A bucket may list a marker for the folder itself.
            return retried_at(folder, lambda: [path.name for path in folder.iterdir() if path != folder])
        return []

    def read_whole(self, path: Path) -> bytes | None:
        """None if there is no such file."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return retried_at(path, path.read_bytes)
        return None

    def write_whole(self, path: Path, content: bytes) -> None:
        """A reader finds the old content or the new, even after a crash."""
        self.confirm_held()
        write = path.write_bytes if self.in_bucket else partial(_replace, path)  # an object appears whole
        retried_at(path, lambda: write(content))

    def remove_file(self, path: Path) -> None:
        if self.in_bucket:
            store, key = bucket.open_store(str(self.path)), str(path.relative_to(self.path))
            retried_at(path, lambda: store.write(key, None).result(REQUEST_SECONDS))
        else:
            retried_at(path, partial(path.unlink, missing_ok=True))

    @contextmanager
    def held(self) -> Iterator[Hold]:
        """Keeps other jobs out, for this process and for children that are given the Hold."""
        holder = secrets.token_hex(16)
        with lock_folder(self.local, self.path) as descriptor, self._leased(holder, release=True):
            yield Hold(descriptor, {HOLDER_VARIABLE: holder})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder for training, unless this process's launcher does, and keeps a bucket's logs up to date."""
        launcher = os.environ.get(HOLDER_VARIABLE)
        holding = self._leased(launcher, release=False) if launcher else self.held()
        mirroring = self._mirrored() if self.in_bucket else nullcontext()
        with holding, mirroring:
            yield

    def check_held(self) -> None:
        """Raises once another job has taken the folder. It is cheap enough for every step."""
        if self._lease and self._lease.is_lost():
            raise self._lost()

    def confirm_held(self) -> None:
        """Renews the lease, so that the folder stays this job's for a while. Call it before a write or a removal."""
        if self._lease and not retried_at(self.path, self._lease.renew):
            raise self._lost()

    def make_durable(self) -> None:
        """Flushes or uploads what has been written. Call it before a checkpoint is committed and older ones go."""
        if self.in_bucket:
            return self._upload()
        for path in (self.metrics, *self.checkpoints.glob("*.orbax-checkpoint-tmp*/**/*")):
            with suppress(FileNotFoundError):
                _flush(path)

    @contextmanager
    def _leased(self, holder: str, release: bool) -> Iterator[None]:
        if not self.in_bucket:
            yield
            return
        lease = self._lease = bucket.Lease(bucket.open_store(str(self.path)), LOCK, holder)
        with _reaching(self.path):
            is_acquired = lease.acquire()
        if not is_acquired:
            raise FolderTaken(self.path)
        with _repeating(lease.renew, bucket.RENEW_SECONDS, last=lease.release if release else lambda: None):
            yield

    @contextmanager
    def _mirrored(self) -> Iterator[None]:
        stored = self.read_whole(self.path / self.metrics.name) or b""
        retried_at(self.metrics, lambda: self.metrics.write_bytes(stored))
        self._uploaded = self._local_files()  # what an earlier job left here is not this one's to upload
        with _repeating(self._upload, UPLOAD_SECONDS, last=self._upload):
            yield

    def _upload(self) -> None:
        if not self._lease:
            raise FolderTaken(self.path)
        self.confirm_held()  # outside the lock, so that one wait for a silent store does not follow another
        with self._uploading:
            for path, stamp in self._local_files().items():
                if self._uploaded.get(path) != stamp:
                    self.check_held()
                    stored = self.path / path.relative_to(self.local)
                    content = retried_at(path, path.read_bytes)
                    retried_at(stored, partial(stored.write_bytes, content))
                    self._uploaded[path] = stamp

    def _local_files(self) -> dict[Path, _FileStamp]:
        stamps = {}
        for pattern in (self.metrics.name, "tensorboard/**/*", "logs/*"):
            for path in self.local.glob(pattern):
                if path.is_file():
                    status = path.stat()
                    stamps[path] = _FileStamp(status.st_size, status.st_mtime_ns)
        return stamps

    def _lost(self) -> UserError:
        return UserError(
            f"Another job took {self.path} while this one was suspended or cut off from the bucket, so this one has "
            "stopped. Let that job go on, or stop it and run the command again."
        )


@contextmanager
def _repeating(work: Callable[[], object], seconds: float, last: Callable[[], object]) -> Iterator[None]:
    """Does `work` in the background, and `last` at the end. If they keep failing, the next checkpoint says why."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            with suppress(Exception):
                work()
        with suppress(Exception):
            last()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    patience: float | None = PARTING_SECONDS
    try:
        yield
        patience = None  # without an error to report, `last` may take as long as it needs
    finally:
        ended.set()
        thread.join(patience)


@contextmanager
def _reaching(url: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each layer of the client has its own kinds
        if may_pass(error):
            raise unavailable(url, error) from error
        raise UserError(f"{url} cannot be reached: {describe(error)}. Check its name and your credentials.") from None


def _bucket_path(url: str) -> Any:
    import fsspec.config
    from etils import epath

    if ".." in url.split("/"):  # its local copy would lie elsewhere
        raise UserError(f"{url} has .. in it, which in a bucket is no way up. Spell the path out.")
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False  # other hosts write there too
    limit_waits(url)
    path = epath.Path(url)
    with _reaching(url):
        retried((path / "run.json").exists)
    return path


def _size(path: Any) -> int:
    status = path.stat()
    return status.st_size if isinstance(status, os.stat_result) else status.length


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_suffix(".tmp")
    try:
        draft.write_bytes(content)
        _flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    """Not retried: after a failure the kernel has dropped the data, and a second call would report success."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
