"""run.json: what a run is, and which of its settings a resume or a new phase may change."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from itertools import zip_longest
from typing import Any, NamedTuple

from llmtrain.data.sharding import Cuts
from llmtrain.presets.errors import UserError
from llmtrain.presets.keys import is_under, keys_with
from llmtrain.presets.resolve import flatten
from llmtrain.presets.traits import Change
from llmtrain.presets.validate import validate
from llmtrain.trainer.store.migrations import FORMAT_VERSION, upgrade_record
from llmtrain.trainer.store.rates import RateSchedule
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import Checkpoint

SHOWN_SECTIONS = ("model", "train", "optimizer", "data", "checkpoint", "pipeline", "custom_mesh_and_rule")
MESH_SECTIONS = ("parallelism", "dcn_parallelism")


class Origin(NamedTuple):
    """How far training had come when the batches took their present shape and data. Only a phase's is not zero."""

    step: int = 0
    tokens: int = 0
    trained: Sequence[int] = ()  # the tokens taken by then from each of the present sources


class SettingsChange(NamedTuple):
    """Settings that hold for the steps after `step`."""

    step: int
    lines: list[str]  # such as "train.steps: was 300, now 600"


class Record(NamedTuple):
    config: dict[str, Any]
    derived: list[str]
    identity: dict[str, Any]
    given_steps: int | None  # train.steps as the user set it; the config has the steps that came of it
    cuts: Cuts | None  # None while the identity still has the data's fingerprint in version 1's form
    version_1_files: list[str] | None  # that fingerprint, in a run that began in version 1
    devices: int | None  # version 1 did not record them
    origin: Origin
    rates: tuple[RateSchedule, ...]
    changes: tuple[SettingsChange, ...] = ()

    @property
    def parent(self) -> Checkpoint | None:
        parent = self.config["run"].get("parent")
        return Checkpoint.parse(parent) if parent else None


def read_record(folder: RunFolder) -> Record | None:
    if (content := folder.read_whole(folder.record)) is None:
        for path in (folder.path / folder.metrics.name, folder.checkpoints):
            if path.exists():
                raise UserError(f"{folder.path} has {path.name} but no run.json. Choose another run.dir.")
        return None
    try:
        stored = json.loads(content)
        found = stored["format_version"]
        if found not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"{folder.path} has format {found}; this release reads up to {FORMAT_VERSION}. Upgrade llmtrain."
            )
        stored = upgrade_record(stored, folder.has_trained())
        return Record(
            config=dict(stored["config"]),
            derived=list(stored["derived"]),
            identity=dict(stored["identity"]),
            given_steps=stored["given_steps"],
            cuts=stored["cuts"],
            version_1_files=stored["version_1_files"],
            devices=stored["devices"],
            origin=Origin(**stored["origin"]),
            rates=tuple(RateSchedule(**schedule) for schedule in stored["rates"]),
            changes=tuple(SettingsChange(**change) for change in stored["changes"]),
        )
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder.record} is not a run record. Restore it, or choose another run.dir.") from None


def record_of(checkpoint: Checkpoint) -> Record:
    if not (record := read_record(checkpoint.folder)):
        raise UserError(f"The run {checkpoint.path} is gone. Restore it, or choose another run.dir and start anew.")
    return record


def write_record(folder: RunFolder, record: Record) -> None:
    stored = {"format_version": FORMAT_VERSION, "versions": versions(), **record._asdict()}
    stored["origin"] = record.origin._asdict()
    stored["rates"] = [schedule._asdict() for schedule in record.rates]
    stored["changes"] = [change._asdict() for change in record.changes]
    folder.write_whole(folder.record, f"{json.dumps(stored, indent=1)}\n".encode())


def check_resume(folder: RunFolder, new: Record) -> list[str]:
    """Refuses to continue as a different run, and returns the changes that are allowed."""
    old = read_record(folder)
    if old is None or not folder.has_trained():
        return _check_phase(new.parent, new) if new.parent else []
    now = identity_of(new)
    if old.cuts is None:  # the old record has version 1's fingerprint of the data
        now["data.path"] = new.version_1_files
    if conflicts := differences(identity_of(old, like=now), now):
        raise UserError(
            f"{folder.path} holds a different run. Undo these changes, or choose another run.dir. With --from and "
            "this folder, the new run carries on from this one.\n  " + "\n  ".join(conflicts[:8])
        )
    return _changes(old, new)


def _check_phase(parent: Checkpoint, new: Record) -> list[str]:
    """Like `check_resume`, for a new phase. The model was checked against the weights when the config was resolved."""
    old = record_of(parent)
    now = identity_of(new)
    before = identity_of(old, like=now)

    def changed(keys: list[str]) -> list[str]:
        return differences({key: before.get(key) for key in keys}, {key: now.get(key) for key in keys})

    fixed_keys = [key for key in keys_with(Change.NEVER) if not is_under(key, ["model"])]
    if conflicts := changed(fixed_keys):
        raise UserError(
            f"A phase keeps the optimizer and the tokenizer of its parent. Undo these changes, or take the weights "
            f"alone, with model.init_from={parent} in place of --from:\n  " + "\n  ".join(conflicts)
        )
    return [*changed(["run.seed", "objective"]), *_changes(old, new)]


def identity_of(record: Record, like: dict[str, Any] | None = None) -> dict[str, Any]:
    """The record's identity, by dotted key. A key of `like` that the record is too old to have gets its default."""
    defaults = {key: value for key, value in flatten(_settings(record)) if key in (like or ())}
    identity, may_change = defaults | dict(flatten(record.identity)), keys_with(Change.ON_RESUME)
    return {key: value for key, value in identity.items() if key not in may_change}  # version 1 stored some such keys


def _settings(record: Record) -> dict[str, Any]:
    return validate({name: record.config[name] for name in SHOWN_SECTIONS}).model_dump(mode="json")


def _changes(old: Record, new: Record) -> list[str]:
    def shown(record: Record) -> dict[str, Any]:
        settings = {name: section for name, section in _settings(record).items() if name in SHOWN_SECTIONS}
        for name in MESH_SECTIONS:  # an axis that a mesh lacks has size 1 there
            settings[name] = dict.fromkeys([*old.config[name], *new.config[name]], 1) | record.config[name]
        return settings | {"devices": record.devices if old.devices else None}

    return differences(shown(old), shown(new))


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("llmtrain", "jax", "flax", "optax", "orbax-checkpoint", "grain")}


def differences(before: dict[str, Any], after: dict[str, Any], form: str = "was {}, now {}") -> list[str]:
    old, new = dict(flatten(before)), dict(flatten(after))
    lines = []
    for key in {**old, **new}:
        before_value, after_value = old.get(key), new.get(key)
        if isinstance(before_value, list) and isinstance(after_value, list):  # lists are compared item by item
            pairs = list(zip_longest(before_value, after_value))
        else:
            pairs = [(before_value, after_value)]
        lines += [f"{key}: {form.format(was, now)}" for was, now in pairs if was != now]
    return lines
