"""run.json: what a run is, and the check that a resume continues the same run."""

import json
from importlib.metadata import version
from itertools import zip_longest
from typing import Any, NamedTuple

from llmtrain.presets.errors import UserError
from llmtrain.presets.resolve import flatten
from llmtrain.presets.validate import validate
from llmtrain.trainer.migrations import FORMAT_VERSION, upgrade_record
from llmtrain.trainer.run_folder import RunFolder

CHANGEABLE = ("train", "optimizer", "data", "checkpoint")


class Parent(NamedTuple):
    """The checkpoint that a phase began from."""

    path: str
    step: int


class Change(NamedTuple):
    """Settings that hold for the steps after `step`."""

    step: int
    lines: list[str]  # such as "train.steps: was 300, now 600"


class Record(NamedTuple):
    config: dict[str, Any]
    derived: list[str]
    identity: dict[str, Any]
    given_steps: int | None  # train.steps as the user set it; the config has the steps that came of it
    cuts: list[list[int]] | None  # None while the identity still has the data's fingerprint in version 1's form
    version_1_files: list[str] | None  # that fingerprint, in a run that began in version 1
    parent: Parent | None = None
    changes: tuple[Change, ...] = ()


def read_record(folder: RunFolder) -> Record | None:
    if not folder.record.exists():
        if taken := [path for path in (folder.path / folder.metrics.name, folder.checkpoints) if path.exists()]:
            raise UserError(f"{folder.path} has {taken[0].name} but no run.json. Choose another run.dir.")
        return None
    try:
        stored = json.loads(folder.record.read_bytes())
        if (found := stored["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"{folder.path} has format {found}; this release reads up to {FORMAT_VERSION}. Upgrade llmtrain."
            )
        stored = upgrade_record(stored, folder.has_trained())
        sections = dict(stored["config"]), list(stored["derived"]), dict(stored["identity"])
        return Record(*sections, stored["given_steps"], stored["cuts"], stored["version_1_files"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder.record} is not a run record. Restore it, or choose another run.dir.") from None


def check_resume(folder: RunFolder, new: Record) -> list[str]:
    """Refuses to continue as a different run, and returns the changes that are allowed."""
    old = read_record(folder)
    if old is None or not folder.has_trained():
        return []
    # A key that is newer than the record had its default there.
    config = validate({name: old.config[name] for name in ("model", *CHANGEABLE)}).model_dump(mode="json")
    now = dict(flatten(new.identity)) | ({"data.path": new.version_1_files} if old.cuts is None else {})
    was = {key: value for key, value in flatten(config) if key in now} | dict(flatten(old.identity))
    if conflicts := differences(was, now):
        raise UserError(
            f"{folder.path} holds a different run. Undo these changes, or choose another run.dir:\n  "
            + "\n  ".join(conflicts[:8])
        )
    before, after = ({name: side[name] for name in CHANGEABLE} for side in (config, new.config))
    return differences(before, after)


def write_record(folder: RunFolder, record: Record) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, "versions": versions(), **record._asdict()}, indent=1)
    folder.write_whole(folder.record, f"{text}\n".encode())


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("llmtrain", "jax", "flax", "optax", "orbax-checkpoint", "grain")}


def differences(before: dict[str, Any], after: dict[str, Any], form: str = "was {}, now {}") -> list[str]:
    old, new = dict(flatten(before)), dict(flatten(after))
    lines = []
    for key in {**old, **new}:
        pairs: Any = [(old.get(key), new.get(key))]
        if all(isinstance(side, list) for side in pairs[0]):
            pairs = zip_longest(*pairs[0])
        lines += [f"{key}: {form.format(was, now)}" for was, now in pairs if was != now]
    return lines
