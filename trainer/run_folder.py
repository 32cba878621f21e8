"""A run's folder: its paths, its lock, and the upload of its growing files to a bucket."""

import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import cache_folder, local_path
from llmtrain.trainer.bucket import Lease


class RunFolder:
    """Files that grow are written to `local`. That is the folder itself, unless the folder is in a bucket."""

    def __init__(self, path: str) -> None:
        self.in_bucket = path.startswith("gs://")
        if "://" in path and not self.in_bucket:
            raise UserError(f"run.dir={path} is neither a local path nor a gs:// URL. Mount it, and give that path.")
        self.path: Path = _bucket_path(path) if self.in_bucket else local_path(path).absolute()
        self.local = cache_folder() / "runs" / path.removeprefix("gs://").strip("/") if self.in_bucket else self.path
        self.record = self.path / "run.json"
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.local / "metrics.jsonl"
        self.tensorboard = self.local / "tensorboard"
        self._lease: Lease | None = None
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._uploading = threading.Lock()

    @classmethod
    def new(cls, model_name: str) -> "RunFolder":
        """A new folder under runs/, named after the time and the model."""
        name = "".join(character if character.isalnum() else "-" for character in model_name[:40])
        return cls(f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(2)}")

    def has_trained(self) -> bool:
        metrics = self.path / self.metrics.name
        if metrics.exists():
            with metrics.open("rb") as file:
                if file.read(1):
                    return True
        return any(self.checkpoints.glob("*"))

    def saved_steps(self) -> list[int]:
        """In a bucket a checkpoint is written in place, and its last file marks it as whole."""
        whole = [path for path in self.checkpoints.glob("*") if path.name.isdecimal()]
        return sorted(int(path.name) for path in whole if not self.in_bucket or (path / "commit_success.txt").exists())

    def write_whole(self, path: Path, content: bytes) -> None:
        """A reader finds the old content or the new, even after a crash."""
        draft = path if self.in_bucket else path.with_suffix(".tmp")  # an object appears whole
        draft.write_bytes(content)
        if not self.in_bucket:
            _flush(draft)
            draft.replace(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        self.local.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.local / ".lock").acquire(blocking=False)
        except Timeout:
            raise self._taken() from None
        with held, self._leased() if self.in_bucket else nullcontext():
            yield

    def check_held(self) -> None:
        """Raises once another job has taken the folder. It is cheap enough for every step."""
        if self._lease and self._lease.is_lost:
            raise self._taken()

    def make_durable(self) -> None:
        """Comes just before a checkpoint counts as whole, and so before an older one is removed."""
        if self.in_bucket:
            return self._upload()
        for path in (self.metrics, *self.checkpoints.glob("*.orbax-checkpoint-tmp*/**/*")):
            with suppress(FileNotFoundError):
                _flush(path)

    @contextmanager
    def _leased(self) -> Iterator[None]:
        import tensorstore

        self._lease = Lease(tensorstore.KvStore.open(f"{self.path}/").result(), ".lock")
        self._uploaded = self._local_files()  # what an earlier job left here is not this one's to upload
        if not self._lease.acquire(meanwhile=self._upload):
            raise self._taken()
        try:
            with self._uploading:
                stored = self.path / self.metrics.name
                self.metrics.write_bytes(stored.read_bytes() if stored.exists() else b"")
                self._uploaded = self._local_files()
            yield
        finally:
            with suppress(Exception):  # the last checkpoint took its metrics along
                self._upload()
            self._lease.release()

    def _upload(self) -> None:
        with self._uploading:
            if not (self._lease and self._lease.renew()):
                raise self._taken()
            for path, stamp in self._local_files().items():
                if self._uploaded.get(path) != stamp:
                    (self.path / path.relative_to(self.local)).write_bytes(path.read_bytes())
                    self._uploaded[path] = stamp

    def _local_files(self) -> dict[Path, tuple[int, int]]:
        paths = (
            path for pattern in (self.metrics.name, "tensorboard/**/*", "logs/*") for path in self.local.glob(pattern)
        )
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()}

    def _taken(self) -> UserError:
        return UserError(f"Another job is writing to {self.path}. Stop it, or choose another run.dir.")


def _bucket_path(url: str) -> Any:
    import fsspec.config
    from etils import epath

    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False  # other hosts write there too
    path = epath.Path(url)
    try:
        (path / "run.json").exists()
    except Exception as error:  # each layer of the client has its own kinds
        raise UserError(f"{url} cannot be reached: {error!s:.300}. Check its name and your credentials.") from None
    return path


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
