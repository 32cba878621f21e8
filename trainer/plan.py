"""The one description of a run that every command prints, compiles or trains. It needs no JAX."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmtrain.data.corpus import Corpus, builtin_corpora, find_files, open_corpus
from llmtrain.data.sharding import Read, compute_file_sharding
from llmtrain.data.tokenizer import HuggingFaceTokenizer, Tokenizer, load_tokenizer
from llmtrain.presets.errors import UserError
from llmtrain.presets.layout import Layout, resolve_layout
from llmtrain.presets.paths import local_path
from llmtrain.presets.resolve import MESH_KEYS, merge_settings
from llmtrain.presets.schema import SYNTHETIC, Config, DataConfig
from llmtrain.presets.validate import validate
from llmtrain.trainer.run_folder import RunFolder

# These belong to a launch, not to a run: a resumed run does not inherit them.
LAUNCH_KEYS = (*MESH_KEYS, "custom_mesh_and_rule", "parallelism")


@dataclass(frozen=True)
class Plan:
    config: Config  # with every derived value filled in
    layout: Layout
    hosts: int
    tokenizer: Tokenizer
    corpus: Corpus | None  # None for random tokens
    validation: Corpus | None
    notes: tuple[str, ...]

    def reads(self) -> list[list[Read]]:
        """Each host's rows in the first epoch."""
        return compute_file_sharding(self.corpus.row_counts if self.corpus else [], self.hosts)

    def batch_fault(self) -> str | None:
        """Why the batch cannot be divided among the hosts, devices and microbatches, if it cannot."""
        train, layout = self.config.train, self.layout
        shards = layout.get_mesh_axes_size(layout.get_logical_rule_contents("activation_batch"))
        needs = {
            f"{shards} batch shards x train.grad_accum={train.grad_accum}": shards * train.grad_accum,
            "the devices in data_sharding": layout.get_mesh_axes_size(layout.data_axes),
            "the hosts": self.hosts,
        }
        for reason, multiple in needs.items():
            if train.batch_size % multiple:
                return (
                    f"train.batch_size={train.batch_size} is not a multiple of {multiple} ({reason}). "
                    f"Try train.batch_size={-(-train.batch_size // multiple) * multiple}."
                )
        return None

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a checkpoint's weights and data position to keep their meaning."""
        config = self.config
        return {
            "model": config.model.model_dump(mode="json", exclude={"name"}),
            "run.seed": config.run.seed,
            "train.batch_size": config.train.batch_size,
            "train.seq_len": config.train.seq_len,
            "data.tokenizer": self.tokenizer.fingerprint,
            "data.path": self.corpus.fingerprint() if self.corpus else [SYNTHETIC],
        }


def resolve_config(presets: Sequence[str], overrides: Sequence[str]) -> Config:
    """If run.dir holds a checkpoint, the settings that it was trained with replace the defaults."""
    settings = merge_settings(presets, overrides)
    run_dir = validate({"run": settings["run"]}).run.dir
    if record := RunFolder(run_dir).resumable_record() if run_dir else None:
        stored = {key: value for key, value in record["config"].items() if key not in LAUNCH_KEYS}
        settings = merge_settings(presets, overrides, stored)
    return validate(settings)


def make_plan(config: Config, devices: int, hosts: int = 1) -> Plan:
    if devices % hosts:
        raise UserError(f"{devices} devices do not divide among {hosts} hosts. Give --devices a multiple of {hosts}.")
    layout = resolve_layout(config, devices)
    tokenizer = load_tokenizer(config.data.tokenizer)
    config = _with_derived_values(config, tokenizer)
    return Plan(config, layout, hosts, tokenizer, *_open_data(config.data))


def _with_derived_values(config: Config, tokenizer: Tokenizer) -> Config:
    settings = config.model_dump(mode="json")
    model, optimizer, data = settings["model"], settings["optimizer"], settings["data"]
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
    return str(local_path(path).absolute())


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
