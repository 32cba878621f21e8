"""A run's folder: its record, its lock, and the check that a resume continues the same run."""

import json
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import cache_folder, local_path
from llmtrain.presets.resolve import flatten
from llmtrain.presets.validate import validate
from llmtrain.trainer.bucket import Lease
from llmtrain.trainer.migrations import FORMAT_VERSION, upgrade_record

CHANGEABLE = ("train", "optimizer", "data", "checkpoint")


class Record(NamedTuple):
    config: dict[str, Any]
    derived: list[str]
    identity: dict[str, Any]
    given_steps: int | None  # train.steps as the user set it; the config has the steps that came of it
    cuts: list[list[int]] | None  # None while the identity still has the data's fingerprint in version 1's form
    version_1_files: list[str] | None  # that fingerprint, in a run that began in version 1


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

    def read_record(self) -> Record | None:
        if not self.record.exists():
            if taken := [path for path in (self.path / self.metrics.name, self.checkpoints) if path.exists()]:
                raise UserError(f"{self.path} has {taken[0].name} but no run.json. Choose another run.dir.")
            return None
        try:
            stored = json.loads(self.record.read_bytes())
            if (found := stored["format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise UserError(
                    f"{self.path} has format {found}; this release reads up to {FORMAT_VERSION}. Upgrade llmtrain."
                )
            stored = upgrade_record(stored, self.has_trained())
            sections = dict(stored["config"]), list(stored["derived"]), dict(stored["identity"])
            return Record(*sections, stored["given_steps"], stored["cuts"], stored["version_1_files"])
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.record} is not a run record. Restore it, or choose another run.dir.") from None

    def check_resume(self, new: Record) -> list[str]:
        """Refuses to continue as a different run, and returns the changes that are allowed."""
        old = self.read_record()
        if old is None or not self.has_trained():
            return []
        # A key that is newer than the record had its default there.
        config = validate({name: old.config[name] for name in ("model", *CHANGEABLE)}).model_dump(mode="json")
        now = dict(flatten(new.identity)) | ({"data.path": new.version_1_files} if old.cuts is None else {})
        was = {key: value for key, value in flatten(config) if key in now} | dict(flatten(old.identity))
        if conflicts := differences(was, now):
            raise UserError(
                f"{self.path} holds a different run. Undo these changes, or choose another run.dir:\n  "
                + "\n  ".join(conflicts[:8])
            )
        before, after = ({name: side[name] for name in CHANGEABLE} for side in (config, new.config))
        return differences(before, after)

    def write_record(self, record: Record) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, "versions": versions(), **record._asdict()}, indent=1)
        draft = self.record if self.in_bucket else self.record.with_suffix(".tmp")  # an object appears whole
        draft.write_text(text + "\n")
        if not self.in_bucket:
            _flush(draft)
            draft.replace(self.record)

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


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("llmtrain", "jax", "flax", "optax", "orbax-checkpoint", "grain")}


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


def differences(before: dict[str, Any], after: dict[str, Any], form: str = "was {}, now {}") -> list[str]:
    old, new = dict(flatten(before)), dict(flatten(after))
    lines = []
    for key in {**old, **new}:
        pairs: Any = [(old.get(key), new.get(key))]
        if all(isinstance(side, list) for side in pairs[0]):
            pairs = zip_longest(*pairs[0])
        lines += [f"{key}: {form.format(was, now)}" for was, now in pairs if was != now]
    return lines
