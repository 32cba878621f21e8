"""The one description of a run that every command prints, compiles or trains. It needs no JAX."""

import glob
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from llmtrain.data.corpus import Corpus
from llmtrain.data.datasets import open_datasets
from llmtrain.data.index import Indexing
from llmtrain.data.sharding import Cuts
from llmtrain.data.tokenization.tokenizer import Tokenizer
from llmtrain.models.huggingface.config import to_fields
from llmtrain.models.parallel.schedule import Schedule, plan_schedule
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError
from llmtrain.presets.keys import is_under, keys_with
from llmtrain.presets.layout import Layout, resolve_layout
from llmtrain.presets.paths import local_path
from llmtrain.presets.preset_file import Settings
from llmtrain.presets.resolve import flatten
from llmtrain.presets.schema import SYNTHETIC, Config, DataConfig, ModelConfig
from llmtrain.presets.traits import Change
from llmtrain.presets.validate import validate
from llmtrain.trainer.plan.batch_size import batch_shards, fit_batch
from llmtrain.trainer.plan.lineage import Past, find_past
from llmtrain.trainer.plan.run_length import RunLength, run_length
from llmtrain.trainer.store.migrations import EQUAL_ROWS_WARNING
from llmtrain.trainer.store.rates import RateSchedule, continued
from llmtrain.trainer.store.record import Record
from llmtrain.trainer.store.tokenizer_copy import tokenizer_for

# With "inspect", token ids need not fit a default vocabulary. With "evaluate", no training data is opened.
Purpose = Literal["train", "inspect", "evaluate"]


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
    past: Past
    objective: str | None = None  # the name of the user's own objective, if there is one

    @property
    def cuts(self) -> Cuts:
        return self.past.cuts

    @property
    def rates(self) -> tuple[RateSchedule, ...]:
        return continued(self.past.rates, RateSchedule.of(self.config, self.past.step))

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.data_notes, *self.warnings)

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        """The files that the run keeps a copy of. There are none if the data is ids from an unnamed tokenizer."""
        is_unnamed = self.corpus and self.corpus.holds_ids and not self.tokenizer.marks_ids
        return {} if is_unnamed else self.tokenizer.files

    def record(self) -> Record:
        return Record(
            config=self.config.model_dump(mode="json"),
            derived=list(self.derived),
            identity=self._identity(),
            given_steps=self.length.given_steps,
            cuts=self.cuts,
            version_1_files=self.past.version_1_files,
            devices=self.layout.devices,
            origin=self.past.origin,
            rates=self.rates,
        )

    def _identity(self) -> dict[str, Any]:
        """What must stay the same for a checkpoint's weights and data position to keep their meaning."""
        config, may_change = self.config, keys_with(Change.ON_RESUME, Change.EACH_LAUNCH)
        settings = flatten(config.model_dump(mode="json"))
        identity = {key: value for key, value in settings if not is_under(key, may_change)}
        return identity | {
            # Files may move, so their contents stand in for their paths.
            "data.tokenizer": self.tokenizer.fingerprint,
            "data.path": self.corpus.fingerprint() if self.corpus else [SYNTHETIC],
            "data.column": list(config.data.columns),
            "objective": self.objective,
        }


def make_plan(
    config: Config, devices: int, hosts: int = 1, purpose: Purpose = "train", indexing: Indexing | None = None
) -> Plan:
    if devices % hosts:
        raise UserError(f"{devices} devices do not divide among {hosts} hosts. Give --devices a multiple of {hosts}.")
    layout = resolve_layout(config, devices)
    tokenizer_name, tokenizer = tokenizer_for(config)
    given = config.model_copy(update={"data": _with_absolute_paths(config.data)})
    config = _with_sizes(given, layout, tokenizer_name, tokenizer)
    schedule = _pipeline_schedule(config, layout)

    id_limit = _id_limit(given, config, tokenizer, purpose)
    corpus, validation, data_notes = open_datasets(
        config.data, tokenizer, id_limit, indexing or Indexing(), purpose == "evaluate"
    )
    _check_vocabulary(given, tokenizer, [each for each in (corpus, validation) if each])
    misfit = _vocabulary_misfit(config, tokenizer, corpus)
    if misfit and purpose == "train" and not given.data.tokenizer:
        raise UserError(f"{misfit} To train on bytes all the same, set data.tokenizer=bytes.")

    past = find_past(config, corpus) if purpose != "evaluate" else Past(step=0, cuts=[])
    length = _checked_length(config, past)
    config = _with_optimizer_defaults(_with(config, train={"steps": length.steps}))

    unexportable = _export_warning(config.model) if purpose == "train" else None
    warnings = [misfit, unexportable, *_warnings(config, length, corpus, schedule, hosts, past.version_1_files)]
    return Plan(
        config=config,
        layout=layout,
        schedule=schedule,
        hosts=hosts,
        tokenizer=tokenizer,
        corpus=corpus,
        validation=validation,
        data_notes=data_notes,
        warnings=tuple(warning for warning in warnings if warning),
        derived=_derived_keys(given, config),
        length=length,
        past=past,
    )


def _with_sizes(config: Config, layout: Layout, tokenizer_name: str, tokenizer: Tokenizer) -> Config:
    """Fills in the tokenizer's name, the vocabulary's size and the batch size."""
    vocab_size = config.model.vocab_size or ceil_div(tokenizer.vocab_size, 64) * 64  # whole tiles, and room to shard
    return _with(
        config,
        data={"tokenizer": tokenizer_name},
        model={"vocab_size": vocab_size},
        train={"batch_size": fit_batch(config, layout)},
    )


def _pipeline_schedule(config: Config, layout: Layout) -> Schedule | None:
    stages = layout.get_mesh_axes_size(layout.stage_axes)
    rows_per_shard = config.train.rows // config.train.grad_accum // batch_shards(config, layout.inside_a_stage())
    return plan_schedule(config.model, config.pipeline, stages, rows_per_shard)


def _id_limit(given: Config, config: Config, tokenizer: Tokenizer, purpose: Purpose) -> int | None:
    """The size of the vocabulary that the data's token ids must fit, or None if any id is accepted."""
    is_vocabulary_given = given.model.vocab_size or tokenizer.marks_ids
    if purpose == "inspect" and not is_vocabulary_given and not config.data.skip_bad_rows:
        return None
    return config.model.vocab_size


def _checked_length(config: Config, past: Past) -> RunLength:
    """Refuses a phase that would end before it begins."""
    length = run_length(config, past.cuts, past.origin, fit_to_epochs=not past.version_1_files)
    if past.handover and length.steps <= past.step:
        raise UserError(
            f"{past.handover.checkpoint} is at step {past.step:,}, and this phase would end at step {length.steps:,}. "
            "train.steps, train.tokens and data.epochs count the parent's training too, so raise the one that ends it."
        )
    return length


def _derived_keys(given: Config, filled: Config) -> tuple[str, ...]:
    values = dict(flatten(filled.model_dump()))
    return tuple(key for key, value in flatten(given.model_dump()) if value is None and values[key] is not None)


def _warnings(
    config: Config,
    length: RunLength,
    corpus: Corpus | None,
    schedule: Schedule | None,
    hosts: int,
    version_1_files: list[str] | None,
) -> Iterator[str | None]:
    if length.given_steps and config.train.tokens:
        yield "train.steps is set, so train.tokens does nothing. Set train.steps=null to go by the tokens."
    if length.given_steps and length.steps < length.given_steps:
        yield f"data.epochs ends before train.steps, so the run and its schedule take {length.steps:,} steps."
    if length.given_steps and length.epoch_steps and not length.ends_with_data:
        yield f"train.steps ends before data.epochs, which takes {length.epoch_steps:,}. For all, set train.steps=null."
    if corpus and version_1_files and config.train.rows > 1:
        yield EQUAL_ROWS_WARNING
    if corpus:
        lanes_per_host = ceil_div(config.train.rows, hosts)
        for source in corpus.sources:
            yield source.slow_start(lanes_per_host)
    if (config.optimizer.warmup_steps or 0) > length.steps:
        yield "The warm-up is longer than the run, so the learning rate never reaches its peak."
    if not schedule and (config.pipeline.microbatches or config.pipeline.repeats):
        yield "The mesh has one stage, so the pipeline settings do nothing."


def _export_warning(model: ModelConfig) -> str | None:
    try:
        to_fields(model.model_copy(update={"max_length": 1}))  # any length will do: the export sets its own
    except UserError as error:
        return f"This run cannot be exported. {error} eval, generate and model.init_from work all the same."
    return None


def _with(config: Config, **sections: Settings) -> Config:
    settings = config.model_dump(mode="json")
    return validate(settings | {name: settings[name] | changes for name, changes in sections.items()})


def default_rate(model: ModelConfig) -> float:
    at_width_128 = 3e-4 if model.init_from else 3e-3  # the rate for random weights would undo trained ones
    return float(f"{at_width_128 * (128 / model.width) ** (2 / 3):.2g}")


def _with_optimizer_defaults(config: Config) -> Config:
    model, defaults = config.model, {}
    if config.optimizer.learning_rate is None:
        defaults["learning_rate"] = default_rate(model)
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
    if not corpus:
        return None
    largest_id = max(source.counts.largest_id for source in corpus.sources)
    if largest_id >= size:
        return f"To train on these ids, set data.tokenizer, or model.vocab_size to {largest_id + 1} or more."
    if corpus.holds_ids or size <= 2 * tokenizer.vocab_size:
        return None
    return (
        f"The tokenizer ({config.data.tokenizer}) has {tokenizer.vocab_size:,} ids, so most of the model's "
        f"{config.model.vocab_size:,} will never occur. Set data.tokenizer to the model's own, by its name on the "
        "Hugging Face hub or its folder."
    )


def _with_absolute_paths(data: DataConfig) -> DataConfig:
    """Makes the data's paths absolute, so that the run resumes from any working folder."""

    def absolute(path: str) -> str:
        if "://" in path or path == SYNTHETIC:
            return path
        local = local_path(path)
        literal = local.exists() or Path(f"{local}.bin").exists()
        return str(local.absolute() if literal else Path(glob.escape(str(Path.cwd()))) / local)

    changes: dict[str, str | tuple[str, ...]] = {}
    for key in ("path", "eval_path"):
        if paths := getattr(data, key):
            changes[key] = absolute(paths) if isinstance(paths, str) else tuple(map(absolute, paths))
    return data.model_copy(update=changes)
