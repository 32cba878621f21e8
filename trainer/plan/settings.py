"""Resolves a command's config over the settings of what it builds on: its own run, a parent, or a model's weights."""

from collections.abc import Sequence
from typing import NamedTuple

from llmtrain.models.huggingface.config import differences, read_model_config
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import model_location
from llmtrain.presets.keys import data_keys, keys_with
from llmtrain.presets.preset_file import Settings
from llmtrain.presets.resolve import flatten, merge_settings
from llmtrain.presets.schema import Config, ModelConfig, RunConfig
from llmtrain.presets.traits import Change, Tag
from llmtrain.presets.validate import validate
from llmtrain.trainer.store.record import Record, read_record, record_of
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import Checkpoint, find_checkpoint, find_run, names_a_checkpoint


class _StoredRun(NamedTuple):
    run: RunConfig  # with the step of its parent filled in
    settings: Settings  # to inherit
    has_trained: bool


def inherited(record: Record) -> Settings:
    """The settings that a resume or a phase starts from."""
    of_one_launch = keys_with(Change.EACH_LAUNCH)
    stored = {key: value for key, value in record.config.items() if key not in of_one_launch}
    stored["run"] = {name: value for name, value in stored.get("run", {}).items() if f"run.{name}" not in of_one_launch}
    stored["train"] = stored.get("train", {}) | {"steps": record.given_steps}
    return stored


def resolve_run(presets: Sequence[str], overrides: Sequence[str]) -> RunConfig:
    """The `run` section alone, for which no model is looked up."""
    return _resolve_stored(presets, overrides).run


def resolve_config(presets: Sequence[str], overrides: Sequence[str]) -> Config:
    """The settings of the run in run.dir, or else of run.parent, replace the defaults.

    The shape and the tokenizer of model.init_from replace the defaults too.
    """
    run, stored, has_trained = _resolve_stored(presets, overrides)
    if run.parent:
        return _resolve_phase(run.parent, presets, overrides, stored)
    settings = merge_settings(presets, overrides, stored)
    source = dict(flatten(settings)).get("model.init_from")
    if not isinstance(source, str) or not source:
        return validate(settings)

    known = stored.get("model", {}).get("init_from")
    if has_trained and known and _is_same_source(source, known):
        # A run that has trained needs nothing more from the source, which may be gone.
        source, model = known, validate({"model": stored["model"]}).model
    else:
        source, model, tokenizer = _open_source(source, known)
        if source != known:
            stored |= {"model": model.model_dump(), "data": stored.get("data", {}) | tokenizer}
    return resolve_around(model, source, presets, [*overrides, f"model.init_from={source}"], stored)


def resolve_around(
    model: ModelConfig,
    source: str,
    presets: Sequence[str],
    overrides: Sequence[str],
    stored: Settings,
    is_phase: bool = False,
) -> Config:
    """Resolves a config for a `model` whose weights exist. Only settings marked as fit for that may change."""
    config = validate(merge_settings(presets, overrides, stored, model.model_dump()))
    changeable = keys_with(Change.WHEN_LOADING, Change.IN_A_PHASE) if is_phase else keys_with(Change.WHEN_LOADING)
    if changes := differences(config.model, model, but=changeable):
        raise UserError(f"The weights of {source} cannot have {changes[0]}. Leave out that setting or model preset.")
    return config


def _resolve_stored(presets: Sequence[str], overrides: Sequence[str]) -> _StoredRun:
    """Finds the run whose settings a command inherits: the one in run.dir, or else the parent of a new phase."""

    def run_section(stored: Settings | None, *more: str) -> RunConfig:
        return validate({"run": merge_settings(presets, [*overrides, *more], stored)["run"]}).run

    given = run_section(None)
    folder = RunFolder(given.dir) if given.dir else None
    record = read_record(folder) if folder else None
    if given.dir and not record and names_a_checkpoint(given.dir):
        raise UserError(
            f"run.dir={given.dir} names another run's checkpoint. Choose another name. To go on from that "
            f"checkpoint, give --from {given.dir} as well."
        )
    has_trained = bool(folder and record and folder.has_trained())
    if given.parent and not (record and record.parent and record.parent.is_named_by(given.parent)):
        if folder and has_trained:
            raise UserError(
                f"{folder.path} holds a run that did not begin from {given.parent}. "
                "For a new phase, choose another run.dir. To resume this run, leave out --from."
            )
        parent = find_checkpoint(given.parent)
        stored = inherited(record_of(parent))
        return _StoredRun(run_section(stored, f"run.parent={parent}"), stored, has_trained=False)
    if not record:
        return _StoredRun(given, {}, has_trained=False)
    stored = inherited(record)
    if not has_trained:  # anything may still change, so derive afresh
        stored |= dict.fromkeys(record.derived)
    return _StoredRun(run_section(stored, f"run.parent={record.parent or 'null'}"), stored, has_trained)


def _resolve_phase(parent: str, presets: Sequence[str], overrides: Sequence[str], stored: Settings) -> Config:
    model = validate({"model": stored["model"]}).model
    config = resolve_around(model, parent, presets, [*overrides, f"run.parent={parent}"], stored, is_phase=True)
    source = config.model.init_from
    if source != model.init_from and not (source and model.init_from and _is_same_source(source, model.init_from)):
        raise UserError(f"The weights come from {parent}, so leave out model.init_from.")
    return config.model_copy(update={"model": config.model.model_copy(update={"init_from": model.init_from})})


def _is_same_source(source: str, known: str) -> bool:
    _, _, step = known.rpartition("@")
    is_checkpoint = step.isdecimal() and (known.startswith("/") or "://" in known)
    return (is_checkpoint and Checkpoint.parse(known).is_named_by(source)) or model_location(source, known) == known


def _open_source(source: str, known: str | None) -> tuple[str, ModelConfig, Settings]:
    """The name to record for model.init_from, its model, and the data settings that choose its tokenizer."""
    if not (run := find_run(source)):
        source = model_location(source, known)
        return source, read_model_config(source), {"tokenizer": source}
    checkpoint = run.checkpoint()
    trained = validate(inherited(record_of(checkpoint)))
    tokenizer = trained.data.model_dump(mode="json", include=data_keys(Tag.CHOOSES_TOKENIZER))
    # Unset, the tokenizer still defaults to bytes, but is then refused if the vocabulary is another tokenizer's.
    if tokenizer["tokenizer"] == "bytes":
        tokenizer["tokenizer"] = None
    return str(checkpoint), trained.model.model_copy(update={"init_from": str(checkpoint)}), tokenizer
