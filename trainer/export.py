"""Writes a run's newest checkpoint as a Hugging Face model."""

import json
import math
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import psutil
from jax.sharding import SingleDeviceSharding

from llmtrain.data.tokenizer import Tokenizer
from llmtrain.models.decoder import Decoder
from llmtrain.models.huggingface.config import Fields, to_fields
from llmtrain.models.huggingface.writer import write_weights
from llmtrain.models.weights import named_variables
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import json_bytes
from llmtrain.trainer.plan import Plan
from llmtrain.trainer.saved_model import SavedModel


def export_model(saved: SavedModel, plan: Plan, target: Path, dtype: str) -> int:
    """Returns the bytes of the weights. They pass through this host's memory, one stacked weight at a time."""
    model = plan.config.model
    stretch = model.rope.yarn or model.rope.llama3
    meant_for = model.max_length or (round(stretch.factor * stretch.original_length) if stretch else 0)
    fields = to_fields(model.model_copy(update={"max_length": max(meant_for, plan.config.train.seq_len)}))
    fields |= {"dtype": dtype, "torch_dtype": dtype}
    files = {"config.json": json_bytes(fields)} if saved.lacks_tokenizer else _with_tokenizer(fields, plan.tokenizer)

    variables = named_variables(Decoder(model))
    if (largest := max(4 * math.prod(each.shape) for each in variables.values())) > psutil.virtual_memory().total:
        raise UserError(f"The largest weight takes {largest / 1e9:,.0f} GB. Export on a machine with more memory.")
    read, host = saved.weights(variables), SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
    weights = (
        (name, np.asarray(read({name: jax.ShapeDtypeStruct(each.shape, np.float32, sharding=host)})[name]))
        for name, each in variables.items()
    )
    with _whole_or_absent(target) as draft:
        for name, content in files.items():
            (draft / name).write_bytes(content)
        return write_weights(draft, model, weights, dtype)


def _with_tokenizer(fields: Fields, tokenizer: Tokenizer) -> dict[str, bytes]:
    files, stops = tokenizer.files, tokenizer.stops
    marks = {"bos_token_id": tokenizer.bos, "eos_token_id": stops if len(stops) > 1 else stops[0]}
    named = json.loads(files["tokenizer_config.json"])
    named.pop("auto_map", None)
    # A model's own tokenizer class may rebuild the tokenizer in another way. This one takes tokenizer.json as it is.
    named |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    generation = json.loads(files.get("generation_config.json", b"{}")) | marks
    written = {"config.json": fields | marks, "tokenizer_config.json": named, "generation_config.json": generation}
    return files | {name: json_bytes(content) for name, content in written.items()}


@contextmanager
def _whole_or_absent(target: Path) -> Iterator[Path]:
    """A folder to write to. An empty `target` may be a mount point, so it is filled, never replaced."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} is not an empty folder. Choose another --to, or remove it.")
    is_new, draft = not target.exists(), target / f"unfinished-{secrets.token_hex(4)}"
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):  # nothing loads without it
            path.rename(target / path.name)
    finally:
        shutil.rmtree(draft)
        if is_new and not any(target.iterdir()):
            target.rmdir()
