"""The one description of a run that every command prints, compiles or trains. It needs no JAX."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmtrain.data.corpus import Corpus, builtin_corpora, find_files, open_corpus
from llmtrain.data.sharding import Read, compute_file_sharding
from llmtrain.data.tokenizer import HuggingFaceTokenizer, Tokenizer, load_tokenizer
from llmtrain.models.schedule import Schedule, plan_schedule
from llmtrain.presets.errors import UserError
from llmtrain.presets.layout import Layout, resolve_layout
from llmtrain.presets.paths import local_path
from llmtrain.presets.preset_file import RULE_FILE_KEYS
from llmtrain.presets.resolve import flatten, merge_settings
from llmtrain.presets.schema import SYNTHETIC, Config, DataConfig
from llmtrain.presets.validate import validate
from llmtrain.trainer.batch_size import batch_shards, fit_batch
from llmtrain.trainer.run_folder import Record, RunFolder

# These belong to a launch, not to a run: a resumed run does not inherit them.
LAUNCH_KEYS = (*RULE_FILE_KEYS, "custom_mesh_and_rule", "parallelism", "dcn_parallelism", "pipeline")


@dataclass(frozen=True)
class Plan:
    config: Config  # with every derived value filled in
    layout: Layout
    schedule: Schedule | None
    hosts: int
    tokenizer: Tokenizer
    corpus: Corpus | None  # None for random tokens
    validation: Corpus | None
    notes: tuple[str, ...]
    derived: tuple[str, ...]  # the keys that were left for the plan to fill in

    def reads(self) -> list[list[Read]]:
        """Each host's rows in the first epoch."""
        return compute_file_sharding(self.corpus.row_counts if self.corpus else [], self.hosts)

    def record(self) -> Record:
        return Record(self.config.model_dump(mode="json"), list(self.derived), self._identity())

    def _identity(self) -> dict[str, Any]:
        """What must stay the same for a checkpoint's weights and data position to keep their meaning."""
        config = self.config
        return {
            "model": config.model.model_dump(mode="json", exclude={"name"}),
            "run.seed": config.run.seed,
            "train.batch_size": config.train.batch_size,
            "train.seq_len": config.train.seq_len,
            "data.tokenizer": self.tokenizer.fingerprint,
            "data.column": config.data.column,
            "data.path": self.corpus.fingerprint() if self.corpus else [SYNTHETIC],
        }


def resolve_config(presets: Sequence[str], overrides: Sequence[str]) -> Config:
    """If run.dir holds a run, its settings replace the defaults."""
    settings = merge_settings(presets, overrides)
    run_dir = validate({"run": settings["run"]}).run.dir
    if run_dir and (record := (folder := RunFolder(run_dir)).read_record()):
        stored = {key: value for key, value in record.config.items() if key not in LAUNCH_KEYS}
        if not folder.has_trained():  # anything may still change, so derive afresh
            stored |= dict.fromkeys(record.derived)
        settings = merge_settings(presets, overrides, stored)
    return validate(settings)


def make_plan(config: Config, devices: int, hosts: int = 1) -> Plan:
    if devices % hosts:
        raise UserError(f"{devices} devices do not divide among {hosts} hosts. Give --devices a multiple of {hosts}.")
    layout = resolve_layout(config, devices)
    tokenizer = load_tokenizer(config.data.tokenizer)
    given, config = config, _with_derived_values(config, tokenizer, fit_batch(config, layout, hosts))
    filled = dict(flatten(config.model_dump()))
    derived = tuple(key for key, value in flatten(given.model_dump()) if value is None and filled[key] is not None)
    rows = config.train.rows // config.train.grad_accum // batch_shards(config, layout.inside_a_stage())
    schedule = plan_schedule(config.model, config.pipeline, layout.get_mesh_axes_size(layout.stage_axes), rows)
    corpus, validation, notes = _open_data(config.data)
    if (config.optimizer.warmup_steps or 0) > config.train.steps:
        notes += ("The warm-up is longer than the run, so the learning rate never reaches its peak.",)
    return Plan(config, layout, schedule, hosts, tokenizer, corpus, validation, notes, derived)


def _with_derived_values(config: Config, tokenizer: Tokenizer, batch_size: int) -> Config:
    settings = config.model_dump(mode="json")
    model, optimizer, data = settings["model"], settings["optimizer"], settings["data"]
    settings["train"]["batch_size"] = batch_size
    if model["vocab_size"] is None:
        model["vocab_size"] = -(-tokenizer.vocab_size // 64) * 64  # whole tiles, and room to shard
    reads_text = data["path"] != SYNTHETIC or data["eval_path"]
    if reads_text and model["vocab_size"] < tokenizer.vocab_size:
        raise UserError(
            f"The tokenizer gives ids up to {tokenizer.vocab_size - 1}, but model.vocab_size={model['vocab_size']} "
            f"ends at {model['vocab_size'] - 1}. Set model.vocab_size to {tokenizer.vocab_size} or more, or to null."
        )
    if optimizer["learning_rate"] is None:
        optimizer["learning_rate"] = float(f"{3e-3 * (128 / model['width']) ** (2 / 3):.2g}")
    if optimizer["warmup_steps"] is None:
        optimizer["warmup_steps"] = min(config.train.steps // 10, 2000)
    # Absolute, so that the run resumes from any working folder.
    for key in ("path", "eval_path"):
        if data[key] not in (None, SYNTHETIC):
            data[key] = _absolute(data[key]) if isinstance(data[key], str) else list(map(_absolute, data[key]))
    if isinstance(tokenizer, HuggingFaceTokenizer) and Path(tokenizer.name).exists():
        data["tokenizer"] = _absolute(tokenizer.name)
    return validate(settings)


def _absolute(path: str) -> str:
    local = local_path(path)
    return str(local.absolute() if local.exists() else Path(glob.escape(str(Path.cwd()))) / local)


def _open_data(data: DataConfig) -> tuple[Corpus | None, Corpus | None, tuple[str, ...]]:
    held_out = find_files(data.eval_path) if data.eval_path else []
    validation = open_corpus(held_out, data.column) if held_out else None
    if data.path == SYNTHETIC:
        return None, validation, ()
    if data.path is None:
        corpus, builtin_validation = builtin_corpora()
        return corpus, validation or builtin_validation, ()
    files = find_files(data.path)
    real_held_out = {file.resolve() for file in held_out}
    kept = [file for file in files if file.resolve() not in real_held_out]
    notes: tuple[str, ...] = ()
    if files and not kept:
        kept, notes = files, ("The validation data holds all of the training data, so its loss is not held out.",)
    elif len(kept) < len(files):
        notes = (f"{len(files) - len(kept)} of the files in data.path are validation data, and are not trained on.",)
    return open_corpus(kept, data.column), validation, notes
