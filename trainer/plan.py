"""The one description of a run that every command prints, compiles or trains. It needs no JAX."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from llmtrain.data.corpus import Corpus
from llmtrain.data.datasets import open_datasets
from llmtrain.data.index import Indexing
from llmtrain.data.sharding import Cuts, ceil_div, cut_into_shares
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
from llmtrain.trainer.migrations import EQUAL_ROWS_WARNING, upgrade_shares
from llmtrain.trainer.record import Record, read_record
from llmtrain.trainer.run_folder import RunFolder
from llmtrain.trainer.run_length import RunLength, run_length
from llmtrain.trainer.saved_tokenizer import tokenizer_for

# To inspect data, its ids need fit no vocabulary that was not given. To evaluate, no training data is opened.
Purpose = Literal["train", "inspect", "evaluate"]
READING_KEYS = {"text_rows", "use_masks", "mark_ids", "token_dtype"}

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
    data_notes: tuple[str, ...]  # on files and rows that are validated on or left out
    warnings: tuple[str, ...]
    derived: tuple[str, ...]  # the keys that were left for the plan to fill in
    length: RunLength
    cuts: Cuts
    version_1_files: list[str] | None

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.data_notes, *self.warnings)

    def record(self) -> Record:
        config, derived = self.config.model_dump(mode="json"), list(self.derived)
        return Record(config, derived, self._identity(), self.length.given_steps, self.cuts, self.version_1_files)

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
            "data": config.data.model_dump(mode="json", include=READING_KEYS),
            "data.path": self.corpus.fingerprint() if self.corpus else [SYNTHETIC],
        }


def inherited(record: Record) -> Settings:
    stored = {key: value for key, value in record.config.items() if key not in LAUNCH_KEYS}
    stored["train"] = stored.get("train", {}) | {"steps": record.given_steps}
    return stored | {"run": {key: value for key, value in stored.get("run", {}).items() if key not in LAUNCH_RUN_KEYS}}


def resolve_config(presets: Sequence[str], overrides: Sequence[str]) -> Config:
    """If run.dir holds a run, its settings replace the defaults. So do the shape and tokenizer of model.init_from."""
    settings = merge_settings(presets, overrides)
    run_dir = validate({"run": settings["run"]}).run.dir
    stored: Settings = {}
    trained = False
    if run_dir and (record := read_record(folder := RunFolder(run_dir))):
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


def make_plan(
    config: Config, devices: int, hosts: int = 1, purpose: Purpose = "train", indexing: Indexing | None = None
) -> Plan:
    if devices % hosts:
        raise UserError(f"{devices} devices do not divide among {hosts} hosts. Give --devices a multiple of {hosts}.")
    layout = resolve_layout(config, devices)
    name, tokenizer = tokenizer_for(config)
    given = config = config.model_copy(update={"data": _with_absolute_paths(config.data)})
    vocab_size = config.model.vocab_size or ceil_div(tokenizer.vocab_size, 64) * 64  # whole tiles, and room to shard
    batch_size = fit_batch(config, layout, hosts)
    config = _with(config, data={"tokenizer": name}, model={"vocab_size": vocab_size}, train={"batch_size": batch_size})
    rows = batch_size // config.train.grad_accum // batch_shards(config, layout.inside_a_stage())
    schedule = plan_schedule(config.model, config.pipeline, layout.get_mesh_axes_size(layout.stage_axes), rows)

    checks_ids = given.model.vocab_size or tokenizer.marks_ids or config.data.skip_bad_rows or purpose != "inspect"
    corpus, validation, data_notes = open_datasets(
        config.data, tokenizer, vocab_size if checks_ids else None, indexing or Indexing(), purpose == "evaluate"
    )
    _check_vocabulary(given, tokenizer, [each for each in (corpus, validation) if each])
    misfit = _vocabulary_misfit(config, tokenizer, corpus)
    if misfit and purpose == "train" and not given.data.tokenizer:
        raise UserError(f"{misfit} To train on bytes all the same, set data.tokenizer=bytes.")
    cuts, version_1 = _shares(config, corpus) if purpose != "evaluate" else ([], None)
    length = run_length(config, cuts, fit_to_epochs=not version_1)
    config = _with_optimizer_defaults(_with(config, train={"steps": length.steps}))

    filled = dict(flatten(config.model_dump()))
    return Plan(
        config=config,
        layout=layout,
        schedule=schedule,
        hosts=hosts,
        tokenizer=tokenizer,
        corpus=corpus,
        validation=validation,
        data_notes=data_notes,
        warnings=tuple(filter(None, [misfit, *_warnings(config, length, corpus, schedule, hosts, version_1)])),
        derived=tuple(key for key, value in flatten(given.model_dump()) if value is None and filled[key] is not None),
        length=length,
        cuts=cuts,
        version_1_files=version_1,
    )


def _shares(config: Config, corpus: Corpus | None) -> tuple[Cuts, list[str] | None]:
    """The cuts, and `version_1_files`. A run keeps its cuts; if they do not fit the data, its resume is refused."""
    lanes, tokens = config.train.rows, [source.tokens for source in corpus.sources] if corpus else []
    folder = RunFolder(config.run.dir) if config.run.dir else None
    if folder and folder.has_trained() and (record := read_record(folder)):
        cuts, version_1 = upgrade_shares(record.cuts, record.version_1_files, corpus, lanes)
        if [(len(own) - 1, own[-1]) for own in cuts] == [(lanes, count) for count in tokens]:
            return cuts, version_1
    return cut_into_shares(tokens, lanes, config.train.seq_len), None


def _warnings(
    config: Config,
    length: RunLength,
    corpus: Corpus | None,
    schedule: Schedule | None,
    hosts: int,
    version_1: list[str] | None,
) -> Iterator[str | None]:
    if length.given_steps and config.train.tokens:
        yield "train.steps is set, so train.tokens does nothing. Set train.steps=null to go by the tokens."
    if length.given_steps and length.steps < length.given_steps:
        yield f"data.epochs ends before train.steps, so the run and its schedule take {length.steps:,} steps."
    if length.given_steps and length.epoch_steps and not length.ends_with_data:
        yield f"train.steps ends before data.epochs, which takes {length.epoch_steps:,}. For all, set train.steps=null."
    if corpus and version_1 and config.train.rows > 1:
        yield EQUAL_ROWS_WARNING
    yield from (source.slow_start(config.train.rows // hosts) for source in (corpus.sources if corpus else ()))
    if (config.optimizer.warmup_steps or 0) > length.steps:
        yield "The warm-up is longer than the run, so the learning rate never reaches its peak."
    if not schedule and (config.pipeline.microbatches or config.pipeline.repeats):
        yield "The mesh has one stage, so the pipeline settings do nothing."


def _with(config: Config, **sections: Settings) -> Config:
    settings = config.model_dump(mode="json")
    return validate(settings | {name: settings[name] | changes for name, changes in sections.items()})


def _with_optimizer_defaults(config: Config) -> Config:
    model, defaults = config.model, {}
    if config.optimizer.learning_rate is None:
        at_width_128 = 3e-4 if model.init_from else 3e-3  # the rate for random weights would undo trained ones
        defaults["learning_rate"] = float(f"{at_width_128 * (128 / model.width) ** (2 / 3):.2g}")
    if config.optimizer.warmup_steps is None:
        defaults["warmup_steps"] = min(config.train.total_steps // 10, 2000)
    return _with(config, optimizer=defaults)


def _check_vocabulary(config: Config, tokenizer: Tokenizer, corpora: list[Corpus]) -> None:
    has_text = any(source.counts.text_rows for corpus in corpora for source in corpus.sources)
    if has_text and any(corpus.holds_ids for corpus in corpora) and not tokenizer.marks_ids:
        raise UserError(
            "Some of the data is text and some is token ids. Set data.tokenizer to the one that made the ids."
        )
    marks = (tokenizer.bos, tokenizer.eos) if config.data.mark_ids and tokenizer.marks_ids else (0,)
    largest_id = tokenizer.vocab_size - 1 if has_text else max(marks)
    if (size := config.model.vocab_size) and size <= largest_id:
        raise UserError(
            f"The tokenizer gives ids up to {largest_id}, but model.vocab_size={size} ends at {size - 1}. "
            f"Set model.vocab_size to {largest_id + 1} or more, or to null."
        )


def _vocabulary_misfit(config: Config, tokenizer: Tokenizer, corpus: Corpus | None) -> str | None:
    size = config.model.vocab_size or 0
    if corpus and (largest_id := max(source.counts.largest_id for source in corpus.sources)) >= size:
        return f"To train on these ids, set data.tokenizer, or model.vocab_size to {largest_id + 1} or more."
    if not corpus or corpus.holds_ids or size <= 2 * tokenizer.vocab_size:
        return None
    return (
        f"The tokenizer ({config.data.tokenizer}) has {tokenizer.vocab_size:,} ids, so most of the model's "
        f"{config.model.vocab_size:,} will never occur. Set data.tokenizer to the model's own, by its name on the "
        "Hugging Face hub or its folder."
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
