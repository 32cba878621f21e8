"""The one description of a run that every command prints, compiles or trains. It needs no JAX."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmtrain.data.corpus import Corpus
from llmtrain.data.datasets import open_datasets
from llmtrain.data.tokenizer import Tokenizer
from llmtrain.models.huggingface.config import differences, read_model_config
from llmtrain.models.schedule import Schedule, plan_schedule
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import model_location
from llmtrain.presets.layout import Layout, resolve_layout
from llmtrain.presets.paths import local_path
from llmtrain.presets.preset_file import RULE_FILE_KEYS, Settings
from llmtrain.presets.resolve import flatten, merge_settings
from llmtrain.presets.schema import SYNTHETIC, Config, DataConfig, ModelConfig
from llmtrain.presets.validate import validate
from llmtrain.trainer.batch_size import batch_shards, fit_batch
from llmtrain.trainer.run_folder import Record, RunFolder
from llmtrain.trainer.saved_tokenizer import tokenizer_for

FEW_ROWS_A_LANE = 1000  # below this, the lanes' token counts differ enough to show as padding

# These belong to a launch, not to a run: a resumed run does not inherit them.
LAUNCH_KEYS = (*RULE_FILE_KEYS, "custom_mesh_and_rule", "parallelism", "dcn_parallelism", "pipeline")
LAUNCH_RUN_KEYS = ("dir", "compile_cache", "profile_at")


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

    def record(self) -> Record:
        return Record(self.config.model_dump(mode="json"), list(self.derived), self._identity())

    def _identity(self) -> dict[str, Any]:
        """What must stay the same for a checkpoint's weights and data position to keep their meaning."""
        config = self.config
        return {
            "model": config.model.model_dump(mode="json", exclude={"name", "max_length"}),
            "optimizer.name": config.optimizer.name,
            "run.seed": config.run.seed,
            "train.batch_size": config.train.batch_size,
            "train.seq_len": config.train.seq_len,
            "data.tokenizer": self.tokenizer.fingerprint,
            "data.column": list(config.data.columns),
            "data.weights": config.data.weights and list(config.data.weights),
            "data.path": self.corpus.fingerprint() if self.corpus else [SYNTHETIC],
        }


def inherited(record: Record) -> Settings:
    stored = {key: value for key, value in record.config.items() if key not in LAUNCH_KEYS}
    return stored | {"run": {key: value for key, value in stored.get("run", {}).items() if key not in LAUNCH_RUN_KEYS}}


def resolve_config(presets: Sequence[str], overrides: Sequence[str]) -> Config:
    """If run.dir holds a run, its settings replace the defaults. So do the shape and tokenizer of model.init_from."""
    settings = merge_settings(presets, overrides)
    run_dir = validate({"run": settings["run"]}).run.dir
    stored: Settings = {}
    trained = False
    if run_dir and (record := (folder := RunFolder(run_dir)).read_record()):
        stored = inherited(record)
        if not (trained := folder.has_trained()):  # anything may still change, so derive afresh
            stored |= dict.fromkeys(record.derived)
        settings = merge_settings(presets, overrides, stored)
    given, before = dict(flatten(settings)), dict(flatten(stored))
    if not isinstance(source := given.get("model.init_from"), str) or not source:
        return validate(settings)

    source = model_location(source, before.get("model.init_from"))
    same = source == before.get("model.init_from")
    # A run that has trained has all that it needs of its source, which may be gone.
    model = validate({"model": stored["model"]}).model if same and trained else read_model_config(source)
    if not same:
        stored |= {"model": model.model_dump(), "data": stored.get("data", {}) | {"tokenizer": source}}
    return resolve_around(model, source, presets, [*overrides, f"model.init_from={source}"], stored)


def resolve_around(
    model: ModelConfig, source: str, presets: Sequence[str], overrides: Sequence[str], stored: Settings
) -> Config:
    """For a `model` whose weights exist. RoPE may change, as when a context is extended; the shape may not."""
    config = validate(merge_settings(presets, overrides, stored, model.model_dump()))
    if changes := differences(config.model, model, but="rope"):
        raise UserError(f"The weights of {source} cannot have {changes[0]}. Leave out that setting or model preset.")
    return config


def make_plan(config: Config, devices: int, hosts: int = 1) -> Plan:
    if devices % hosts:
        raise UserError(f"{devices} devices do not divide among {hosts} hosts. Give --devices a multiple of {hosts}.")
    layout = resolve_layout(config, devices)
    name, tokenizer = tokenizer_for(config)
    data = _with_absolute_paths(config.data).model_copy(update={"tokenizer": name})
    corpus, validation, notes = open_datasets(data)
    _check_vocabulary(config, tokenizer, [each for each in (corpus, validation) if each])
    given = config.model_copy(update={"data": data})
    config = _with_derived_values(given, tokenizer, fit_batch(config, layout, hosts))
    filled = dict(flatten(config.model_dump()))
    derived = tuple(key for key, value in flatten(given.model_dump()) if value is None and filled[key] is not None)
    rows = config.train.rows // config.train.grad_accum // batch_shards(config, layout.inside_a_stage())
    schedule = plan_schedule(config.model, config.pipeline, layout.get_mesh_axes_size(layout.stage_axes), rows)
    notes += tuple(_warnings(config, tokenizer, corpus, schedule, hosts))
    return Plan(config, layout, schedule, hosts, tokenizer, corpus, validation, notes, derived)


def _warnings(
    config: Config, tokenizer: Tokenizer, corpus: Corpus | None, schedule: Schedule | None, hosts: int
) -> Iterator[str]:
    lanes, epochs = config.train.rows, config.data.epochs
    if corpus:
        yield from filter(None, (source.slow_layout(hosts, lanes) for source in corpus.sources))
    if corpus and epochs and lanes > 1 and corpus.rows * epochs < FEW_ROWS_A_LANE * lanes:
        yield (
            "With so few rows for each row of the batch, data.epochs will end on many steps that are partly padding. "
            "inspect-data --throughput shows the fill; a smaller train.batch_size raises it."
        )
    if corpus and not corpus.holds_ids and (config.model.vocab_size or 0) > 2 * tokenizer.vocab_size:
        yield (
            f"The tokenizer ({config.data.tokenizer}) has {tokenizer.vocab_size:,} ids, so most of the model's "
            f"{config.model.vocab_size:,} will never occur. Set data.tokenizer to the model's own."
        )
    if (config.optimizer.warmup_steps or 0) > config.train.steps:
        yield "The warm-up is longer than the run, so the learning rate never reaches its peak."
    if not schedule and (config.pipeline.microbatches or config.pipeline.repeats):
        yield "The mesh has one stage, so the pipeline settings do nothing."


def _with_derived_values(config: Config, tokenizer: Tokenizer, batch_size: int) -> Config:
    settings = config.model_dump(mode="json")
    model, optimizer = settings["model"], settings["optimizer"]
    settings["train"]["batch_size"] = batch_size
    if model["vocab_size"] is None:
        model["vocab_size"] = -(-tokenizer.vocab_size // 64) * 64  # whole tiles, and room to shard
    if optimizer["learning_rate"] is None:
        at_width_128 = 3e-4 if model["init_from"] else 3e-3  # the rate for random weights would undo trained ones
        optimizer["learning_rate"] = float(f"{at_width_128 * (128 / model['width']) ** (2 / 3):.2g}")
    if optimizer["warmup_steps"] is None:
        optimizer["warmup_steps"] = min(config.train.steps // 10, 2000)
    return validate(settings)


def _check_vocabulary(config: Config, tokenizer: Tokenizer, corpora: list[Corpus]) -> None:
    holds_ids = [source.holds_ids for corpus in corpora for source in corpus.sources]
    if len(set(holds_ids)) > 1 and not tokenizer.marks_ids:
        raise UserError(
            "Some of the data is text and some is token ids. Set data.tokenizer to the one that made the ids."
        )
    if (size := config.model.vocab_size) and size < tokenizer.vocab_size and not all(holds_ids):
        raise UserError(
            f"The tokenizer gives ids up to {tokenizer.vocab_size - 1}, but model.vocab_size={size} ends at "
            f"{size - 1}. Set model.vocab_size to {tokenizer.vocab_size} or more, or to null."
        )


def _with_absolute_paths(data: DataConfig) -> DataConfig:
    """So that the run resumes from any working folder."""

    def absolute(path: str) -> str:
        if "://" in path or path == SYNTHETIC:
            return path
        local = local_path(path)
        literal = local.exists() or Path(f"{local}.bin").exists()
        return str(local.absolute() if literal else Path(glob.escape(str(Path.cwd()))) / local)

    changes: dict[str, Any] = {
        key: absolute(paths) if isinstance(paths, str) else tuple(map(absolute, paths))
        for key in ("path", "eval_path")
        if (paths := getattr(data, key))
    }
    return data.model_copy(update=changes)
