"""What eval, generate and export work on: a run's checkpoint, or a Hugging Face model."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmtrain.data.index import Indexing
from llmtrain.data.sharding import ceil_div
from llmtrain.models.huggingface.config import read_model_config
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import model_location
from llmtrain.presets.keys import data_keys
from llmtrain.presets.layout import resolve_layout
from llmtrain.presets.preset_file import Settings
from llmtrain.presets.schema import COUNT_EVERYTHING, SYNTHETIC, Config, DataConfig
from llmtrain.presets.traits import Tag
from llmtrain.presets.validate import validate
from llmtrain.trainer.plan.batch_size import fit_batch
from llmtrain.trainer.plan.plan import Plan, make_plan
from llmtrain.trainer.plan.settings import inherited, resolve_around
from llmtrain.trainer.store.record import record_of
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import find_run
from llmtrain.trainer.store.tokenizer_copy import has_tokenizer

EVAL_LENGTH = 2048  # the default for a Hugging Face model, and the fewest tokens that a device takes at a time
NO_TOKENIZER = "The run does not say which tokenizer made its ids. Give it as data.tokenizer=NAME."


@dataclass(frozen=True)
class SavedModel:
    source: str
    config: Config  # its data.path and data.eval_path are the user's alone
    folder: RunFolder | None
    step: int | None
    trained_on: Settings  # a run's data settings
    tokenizer: str | None  # the fingerprint of the one that a run trained with, if the run knows it
    lacks_tokenizer: bool

    @classmethod
    def open(cls, source: str, presets: Sequence[str] = (), overrides: Sequence[str] = ()) -> "SavedModel":
        folder, fingerprint = None, None
        if found := find_run(source):
            checkpoint = found.checkpoint()
            folder, step, record = found.folder, checkpoint.step, record_of(checkpoint)
            stored = inherited(record)
            trained = validate(stored)
            model, data = trained.model, trained.data.model_dump(mode="json")
            stored["data"] = {key: value for key, value in data.items() if key not in data_keys(Tag.CHOOSES_DATA)}
            stored["data"]["column"] = trained.data.columns[0]
            stored["train"] |= {"batch_size": None, "grad_accum": 1, "tokens": None}
            if trained.data.tokenizer != "bytes" or has_tokenizer(folder):
                fingerprint = record.identity["data.tokenizer"]
        else:
            model, data, step = read_model_config(source := model_location(source)), {}, None
            train = {"dtype": "float32", "seq_len": min(model.max_length or EVAL_LENGTH, EVAL_LENGTH)}
            stored = {"model": model.model_dump(), "data": {"tokenizer": source}, "train": train}
        config = resolve_around(model, source, presets, overrides, stored)
        if config.model.init_from != model.init_from:
            raise UserError(f"The weights come from {source}, so leave out model.init_from.")
        run = config.run.model_copy(update={"dir": folder and str(folder.path), "parent": None})
        unnamed = config.data.tokenizer == "bytes" and "data.tokenizer=bytes" not in overrides
        lacks = bool(step) and unnamed and not fingerprint
        config = config.model_copy(update={"run": run})
        return cls(source, config, folder, step, data, fingerprint, lacks)

    def plan(self, devices: int, hosts: int = 1, indexing: Indexing | None = None) -> Plan:
        """One without data."""
        data = {"path": SYNTHETIC, **self.config.data.model_dump(include=data_keys(Tag.CHOOSES_TOKENIZER))}
        return self._plan(data, devices, hosts, indexing)

    def eval_plan(self, devices: int, hosts: int = 1, indexing: Indexing | None = None) -> Plan:
        """Its validation data is what the user named, or else the run's, or else the built-in text's."""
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
        """Their source, with a run's step, so that every read is from the same checkpoint."""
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
