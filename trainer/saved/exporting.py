"""Writes a run's checkpoint as a Hugging Face model."""

import json
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from llmtrain.data.tokenization.tokenizer import Tokenizer
from llmtrain.models.decoder import Decoder
from llmtrain.models.huggingface.config import Fields, to_fields
from llmtrain.models.huggingface.writer import WeightPart, write_weights
from llmtrain.models.weights import weights_of
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import json_bytes
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.saved.saved_model import SavedModel
from llmtrain.trainer.store.weight_parts import read_parts
from llmtrain.trainer.weight_sources import stored_name

MEMORY_FRACTION = 0.25  # of the free memory, for one part of a weight. Reading and summing it may each take a copy.
DRAFT = "unfinished-"


def export_model(saved: SavedModel, plan: Plan, target: Path, dtype: str) -> int:
    """Returns the size of the written weights in bytes."""
    model = plan.config.model
    scaling = model.rope.yarn or model.rope.llama3
    scaled_length = round(scaling.factor * scaling.original_length) if scaling else 0
    meant_for = model.max_length or scaled_length
    fields = to_fields(model.model_copy(update={"max_length": max(meant_for, plan.config.train.seq_len)}))
    fields |= {"dtype": dtype, "torch_dtype": dtype}
    files = {"config.json": json_bytes(fields)} if saved.lacks_tokenizer else _with_tokenizer(fields, plan.tokenizer)
    with _whole_or_absent(target) as draft:
        for name, content in files.items():
            (draft / name).write_bytes(content)
        return write_weights(draft, model, _parts(saved, Decoder(model)), dtype)


def _parts(saved: SavedModel, decoder: Decoder) -> Iterator[WeightPart]:
    assert saved.folder and saved.step
    most_bytes = int(psutil.virtual_memory().available * MEMORY_FRACTION)
    for name, weight in weights_of(decoder).items():
        stored = stored_name(name, weight)
        parts = read_parts(saved.folder, saved.step, stored, weight.shape, weight.stacked_dimensions, most_bytes)
        for start, values in parts:
            yield WeightPart(name, start, values)
            del values  # frees this part before the next is read


def _with_tokenizer(fields: Fields, tokenizer: Tokenizer) -> dict[str, bytes]:
    files, stops = tokenizer.standalone_files(), tokenizer.stops
    marks = {"bos_token_id": tokenizer.bos, "eos_token_id": stops if len(stops) > 1 else stops[0]}
    generation = json.loads(files.get("generation_config.json", b"{}")) | marks
    written = {"config.json": fields | marks, "generation_config.json": generation}
    return files | {name: json_bytes(content) for name, content in written.items()}


@contextmanager
def _whole_or_absent(target: Path) -> Iterator[Path]:
    """A folder to write to. An empty `target` may be a mount point, so it is filled, never replaced."""
    if unfinished := next(target.glob(f"{DRAFT}*"), None):
        raise UserError(f"{unfinished} is from an export that is running or was killed. If none is running, remove it.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} is not an empty folder. Choose another --to, or remove it.")
    is_new, draft = not target.exists(), target / f"{DRAFT}{secrets.token_hex(4)}"
    draft.mkdir(parents=True)
    try:
        yield draft
        # config.json is moved last, because nothing loads without it.
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(target / path.name)
    finally:
        shutil.rmtree(draft)
        if is_new and not any(target.iterdir()):
            target.rmdir()
