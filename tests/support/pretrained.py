"""Hugging Face models on disk, made from our own random weights."""

from pathlib import Path

import numpy as np
from helpers import random_weights, trainer_for

from llmtrain.data.tokenizer import ByteTokenizer
from llmtrain.models.huggingface.config import to_fields
from llmtrain.models.huggingface.writer import write_weights
from llmtrain.presets.hub import json_bytes


def add_tokenizer(folder):
    for name, content in ByteTokenizer().files.items():
        Path(folder, name).write_bytes(content)
    return folder


def write_model(folder, model, weights, dtype="float32"):
    Path(folder).mkdir()
    Path(folder, "config.json").write_bytes(json_bytes(to_fields(model.model_copy(update={"max_length": 512}))))
    write_weights(Path(folder), model, ((name, np.asarray(value)) for name, value in weights.items()), dtype)
    return add_tokenizer(folder)


def random_model(folder, family, *overrides):
    """Returns its weights."""
    trainer = trainer_for(family, *overrides)
    params, router = random_weights(trainer)
    write_model(folder, trainer.config.model, params | router)
    return params | router
