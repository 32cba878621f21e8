"""What a run's folder says of it: its record, its history and its checkpoints. It only reads, and takes no lock."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from llmtrain.presets.errors import UserError
from llmtrain.presets.resolve import flatten
from llmtrain.presets.retry import retried_at
from llmtrain.presets.validate import validate
from llmtrain.trainer.store.history import History, read_history
from llmtrain.trainer.store.record import Record, read_record
from llmtrain.trainer.store.run_folder import RunFolder

SET_ASIDE = re.compile(r"(?P<step>[0-9]+)\.(?P<reason>damaged|diverged)-.*")
SEARCH_DEPTH = 3  # as in runs/sweep/size/rate


class StoredCheckpoint(NamedTuple):
    path: Path
    step: int
    size: int  # in bytes
    saved_at: datetime | None
    set_aside: str | None  # why no run will use it: "damaged" or "diverged"


class RunSummary(NamedTuple):
    folder: RunFolder
    record: Record
    settings: dict[str, Any]  # by dotted key
    history: History
    checkpoints: list[StoredCheckpoint]

    @property
    def kept(self) -> list[StoredCheckpoint]:
        return [checkpoint for checkpoint in self.checkpoints if not checkpoint.set_aside]

    @property
    def step(self) -> int:
        """A phase stands at its parent's step until it has trained."""
        reached = [self.history.last, self.record.parent, *self.kept]
        return max((each.step for each in reached if each), default=0)

    @property
    def total_steps(self) -> int:
        return max(self.settings.get("train.steps") or 0, self.step)

    def is_milestone(self, checkpoint: StoredCheckpoint) -> bool:
        every = self.settings.get("checkpoint.keep_every")
        return bool(every and not checkpoint.set_aside and checkpoint.step % every == 0)


def summarize(folder: RunFolder) -> RunSummary:
    if not (record := read_record(folder)):
        raise UserError(f"{folder.record} was removed just now. Run the command again.")
    checkpoints = _checkpoints(folder)
    # In a bucket, `folder.metrics` is the training machine's own copy.
    metrics, steps = folder.path / folder.metrics.name, {checkpoint.step for checkpoint in checkpoints}
    history = retried_at(metrics, lambda: read_history(metrics, steps))
    return RunSummary(folder, record, _settings(record), history, checkpoints)


def runs_within(path: Path, depth: int = SEARCH_DEPTH) -> list[RunFolder]:
    if not depth or not path.is_dir():
        return []
    found: list[RunFolder] = []
    for child in sorted(path.iterdir()):
        with suppress(PermissionError):  # another user's folder hides only itself
            if not child.name.startswith(".") and child.is_dir():
                is_run = (child / "run.json").exists()
                found += [RunFolder(str(child))] if is_run else runs_within(child, depth - 1)
    return found


def differing_settings(runs: list[RunSummary]) -> dict[str, list[Any]]:
    """Each run's value for every key on which they disagree. Their folders and parents are not counted as settings."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in ("run.dir", "run.parent"))
    table = {key: [run.settings.get(key, _absent_value(key)) for run in runs] for key in keys}
    return {key: values for key, values in table.items() if any(value != values[0] for value in values)}


def _absent_value(key: str) -> int | None:
    return 1 if key.startswith(("parallelism.", "dcn_parallelism.")) else None


def _settings(record: Record) -> dict[str, Any]:
    """The run's settings by dotted key. A key that the record is too old to have gets its default."""
    try:
        return dict(flatten(validate(record.config).model_dump(mode="json")))
    except UserError:  # a value that today's limits refuse can still be shown
        return dict(flatten(record.config))


def _checkpoints(folder: RunFolder) -> list[StoredCheckpoint]:
    whole, found = {str(step) for step in folder.saved_steps()}, []
    for name in folder.names_in(folder.checkpoints):
        aside, path = SET_ASIDE.fullmatch(name), folder.checkpoints / name
        if not aside and name not in whole:
            continue
        files = retried_at(path, partial(_files, folder, path))
        if not files:  # it has been pruned meanwhile
            continue
        step, reason = (int(aside["step"]), aside["reason"]) if aside else (int(name), None)
        found.append(StoredCheckpoint(path, step, sum(file["size"] for file in files), _saved_at(files), reason))
    return sorted(found, key=lambda checkpoint: (checkpoint.step, checkpoint.path.name))


def _files(folder: RunFolder, path: Path) -> list[dict[str, Any]]:
    """The files below `path`, as fsspec describes them. That takes one listing, not a request for each file."""
    import fsspec

    store, root = ("gcs", path) if folder.in_bucket else ("file", path.resolve())
    return list(fsspec.filesystem(store).find(str(root), detail=True).values())


def _saved_at(files: list[dict[str, Any]]) -> datetime | None:
    last = max((file["mtime"] for file in files if file.get("mtime")), default=None)
    return datetime.fromtimestamp(last, UTC) if isinstance(last, float) else last  # a bucket gives datetimes
