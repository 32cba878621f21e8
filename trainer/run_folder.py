"""A run's folder: its record, its lock, and the check that a resume continues the same run."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from itertools import zip_longest
from typing import Any, NamedTuple

from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import local_path
from llmtrain.presets.resolve import flatten
from llmtrain.presets.validate import validate

FORMAT_VERSION = 1
CHANGEABLE = ("train", "optimizer", "data", "checkpoint")


class Record(NamedTuple):
    config: dict[str, Any]
    derived: list[str]
    identity: dict[str, Any]


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = local_path(path).absolute()
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"

    @classmethod
    def new(cls, model_name: str) -> "RunFolder":
        """A new folder under runs/, named after the time and the model."""
        name = "".join(character if character.isalnum() else "-" for character in model_name[:40])
        return cls(f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(2)}")

    def has_trained(self) -> bool:
        return (self.metrics.exists() and self.metrics.stat().st_size > 0) or any(self.checkpoints.glob("*"))

    def saved_steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.checkpoints.glob("*") if path.name.isdecimal())

    def read_record(self) -> Record | None:
        if not self.record.exists():
            if taken := [path for path in (self.metrics, self.checkpoints) if path.exists()]:
                raise UserError(f"{self.path} has {taken[0].name} but no run.json. Choose another run.dir.")
            return None
        try:
            stored = json.loads(self.record.read_bytes())
            if (found := stored["format_version"]) != FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format {found}; this release reads {FORMAT_VERSION}. Upgrade llmtrain."
                )
            return Record(dict(stored["config"]), list(stored["derived"]), dict(stored["identity"]))
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.record} is not a run record. Restore it, or choose another run.dir.") from None

    def check_resume(self, new: Record) -> list[str]:
        """Refuses to continue as a different run, and returns the changes that are allowed."""
        old = self.read_record()
        if old is None or not self.has_trained():
            return []
        # A key that is newer than the record had its default there.
        config = validate({name: old.config[name] for name in ("model", *CHANGEABLE)}).model_dump(mode="json")
        now = dict(flatten(new.identity))
        was = {key: value for key, value in flatten(config) if key in now} | dict(flatten(old.identity))
        if conflicts := _differences(was, now):
            raise UserError(
                f"{self.path} holds a different run. Undo these changes, or choose another run.dir:\n  "
                + "\n  ".join(conflicts[:8])
            )
        return _differences(*({name: side[name] for name in CHANGEABLE} for side in (config, new.config)))

    def write_record(self, record: Record) -> None:
        versions = {name: version(name) for name in ("llmtrain", "jax", "flax", "optax", "orbax-checkpoint", "grain")}
        stored = {"format_version": FORMAT_VERSION, "versions": versions, **record._asdict()}
        draft = self.record.with_suffix(".tmp")
        draft.write_text(json.dumps(stored, indent=1) + "\n")
        draft.replace(self.record)

    @contextmanager
    def locked(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another job is writing to {self.path}. Stop it, or choose another run.dir.") from None
        with held:
            yield


def _differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    old, new = dict(flatten(before)), dict(flatten(after))
    lines = []
    for key in {**old, **new}:
        pairs: Any = [(old.get(key), new.get(key))]
        if all(isinstance(side, list) for side in pairs[0]):
            pairs = zip_longest(*pairs[0])
        lines += [f"{key}: was {was}, now {now}" for was, now in pairs if was != now]
    return lines
