"""Hugging Face models on disk, made from our own random weights, and the commands that take them."""

from pathlib import Path

import commands
import numpy as np
from helpers import random_weights, trainer_for

from llmtrain.data.tokenization.tokenizer import ByteTokenizer
from llmtrain.models.huggingface.config import to_fields
from llmtrain.models.huggingface.writer import write_weights
from llmtrain.presets.hub import json_bytes


def invoke(name, *words, code=0):
    """Runs eval, generate or export in this process, which saves starting JAX. One device, unless words name more."""
    devices = ["--devices", "1"] * (name != "export")
    return commands.invoke(name, *devices, *words, "run.compile_cache=null", code=code)


def add_tokenizer(folder):
    for name, content in ByteTokenizer().files.items():
        Path(folder, name).write_bytes(content)
    return folder


def write_model(folder, model, weights, dtype="float32"):
    Path(folder).mkdir()
    Path(folder, "config.json").write_bytes(json_bytes(to_fields(model.model_copy(update={"max_length": 512}))))
    write_weights(Path(folder), model, ((name, (), np.asarray(value)) for name, value in weights.items()), dtype)
    return add_tokenizer(folder)


def random_model(folder, family, *overrides):
    """Returns its weights."""
    trainer = trainer_for(family, *overrides)
    params, router = random_weights(trainer)
    write_model(folder, trainer.config.model, params | router)
    return params | router
