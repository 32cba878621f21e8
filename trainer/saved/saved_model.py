"""What eval, generate and export work on: a run's checkpoint, or a Hugging Face model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmtrain.data.index import Indexing
from llmtrain.models.huggingface.config import read_model_config
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import model_location
from llmtrain.presets.keys import data_keys
from llmtrain.presets.layout import resolve_layout
from llmtrain.presets.preset_file import Settings
from llmtrain.presets.schema import COUNT_EVERYTHING, SYNTHETIC, Config, DataConfig, ModelConfig
from llmtrain.presets.traits import Tag
from llmtrain.presets.validate import validate
from llmtrain.trainer.plan.batch_size import fit_batch
from llmtrain.trainer.plan.plan import Plan, make_plan
from llmtrain.trainer.plan.settings import inherited, resolve_around
from llmtrain.trainer.store.record import record_of
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import RunReference, find_run
from llmtrain.trainer.store.tokenizer_copy import has_tokenizer

EVAL_LENGTH = 2048  # the default for a Hugging Face model, and the fewest tokens that a device takes at a time
NO_TOKENIZER = "The run does not say which tokenizer made its ids. Give it as data.tokenizer=NAME."


class _Source(NamedTuple):
    """What a run or a Hugging Face model says about itself. The fields with defaults are a run's alone."""

    model: ModelConfig
    settings: Settings  # they replace the defaults
    trained_on: Settings
    folder: RunFolder | None = None
    step: int | None = None
    fingerprint: str | None = None  # of the tokenizer


def _read_run(run: RunReference) -> _Source:
    checkpoint = run.checkpoint()
    record = record_of(checkpoint)
    settings = inherited(record)
    trained = validate(settings)
    trained_on = trained.data.model_dump(mode="json")
    # The run's choice of data and of batch size is not passed on.
    settings["data"] = {key: value for key, value in trained_on.items() if key not in data_keys(Tag.CHOOSES_DATA)}
    settings["data"]["column"] = trained.data.columns[0]
    settings["train"] |= {"batch_size": None, "grad_accum": 1, "tokens": None}
    knows_tokenizer = trained.data.tokenizer != "bytes" or has_tokenizer(run.folder)
    fingerprint = record.identity["data.tokenizer"] if knows_tokenizer else None
    return _Source(trained.model, settings, trained_on, run.folder, checkpoint.step, fingerprint)


def _read_hugging_face(source: str) -> _Source:
    model = read_model_config(source)
    train = {"dtype": "float32", "seq_len": min(model.max_length or EVAL_LENGTH, EVAL_LENGTH)}
    settings = {"model": model.model_dump(), "data": {"tokenizer": source}, "train": train}
    return _Source(model, settings, trained_on={})


@dataclass(frozen=True)
class SavedModel:
    source: str
    config: Config  # its data.path and data.eval_path are the user's alone
    folder: RunFolder | None
    step: int | None
    trained_on: Settings  # a run's data settings
    tokenizer: str | None  # the fingerprint of the tokenizer that a run trained with, if the run knows it
    lacks_tokenizer: bool

    @classmethod
    def open(cls, source: str, presets: Sequence[str] = (), overrides: Sequence[str] = ()) -> "SavedModel":
        if reference := find_run(source):
            found = _read_run(reference)
        else:
            source = model_location(source)
            found = _read_hugging_face(source)
        config = resolve_around(found.model, source, presets, overrides, found.settings)
        if config.model.init_from != found.model.init_from:
            raise UserError(f"The weights come from {source}, so leave out model.init_from.")
        run = config.run.model_copy(update={"dir": str(found.folder.path) if found.folder else None, "parent": None})
        bytes_by_default = config.data.tokenizer == "bytes" and "data.tokenizer=bytes" not in overrides
        return cls(
            source=source,
            config=config.model_copy(update={"run": run}),
            folder=found.folder,
            step=found.step,
            trained_on=found.trained_on,
            tokenizer=found.fingerprint,
            lacks_tokenizer=bool(found.step) and bytes_by_default and not found.fingerprint,
        )

    def plan(self, devices: int, hosts: int = 1, indexing: Indexing | None = None) -> Plan:
        """A plan without data, for generating or exporting."""
        data = {"path": SYNTHETIC, **self.config.data.model_dump(include=data_keys(Tag.CHOOSES_TOKENIZER))}
        return self._plan(data, devices, hosts, indexing)

    def eval_plan(self, devices: int, hosts: int = 1, indexing: Indexing | None = None) -> Plan:
        """A plan whose validation data is what the user named, or else the run's, or else the built-in text's."""
        given, before = self.config.data, self.trained_on
        data = given.model_dump(mode="json")
        data["count_limit"] = COUNT_EVERYTHING  # every token is going to be read anyway
        if given.eval_path or given.path:
            split = given.eval_split or (None if given.split == "train" else given.split)
            data |= {"eval_path": given.eval_path or given.path, "eval_split": split}
        else:
            data |= {key: data[key] or before.get(key) for key in ("eval_path", "eval_split")}
            data |= {key: before[key] for key in ("path", "weights", "split") if key in before}
            if before and given.columns[0] == DataConfig(**before).columns[0]:  # the user has named no other
                data["column"] = before["column"]
        plan = None if data["eval_path"] == SYNTHETIC else self._plan(data, devices, hosts, indexing)
        if not plan or not plan.validation:
            raise UserError(f"{self.source} has no validation data. Name a file, folder or glob in data.eval_path.")
        if self.lacks_tokenizer and not plan.validation.holds_ids:
            raise UserError(NO_TOKENIZER)
        return plan

    @property
    def weights(self) -> str:
        """The source of the weights. It includes a run's step, so that every read is from the same checkpoint."""
        return f"{self.folder.path}@{self.step}" if self.folder else self.source

    def _plan(self, data: Settings, devices: int, hosts: int, indexing: Indexing | None = None) -> Plan:
        settings = self.config.model_dump(mode="json") | {"data": data}
        least = devices * ceil_div(EVAL_LENGTH, self.config.train.seq_len)
        settings["train"]["batch_size"] = fit_batch(self.config, resolve_layout(self.config, devices), least)
        plan = make_plan(validate(settings), devices, hosts, "evaluate", indexing)
        if self.tokenizer not in (None, plan.tokenizer.fingerprint):
            raise UserError(
                f"{self.source} was trained with another tokenizer than {plan.config.data.tokenizer} is now. "
                "Leave out data.tokenizer, or name the one it was trained with."
            )
        return plan
