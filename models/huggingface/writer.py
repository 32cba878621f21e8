"""Writes weights as the sharded safetensors that transformers and vLLM read."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from llmtrain.models.decoder import Decoder
from llmtrain.models.huggingface.names import TensorPlace, tensor_places
from llmtrain.models.huggingface.reader import BAND, INDEX_FILE, SINGLE_FILE
from llmtrain.models.weights import Role, weights_of
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import json_bytes
from llmtrain.presets.schema import ModelConfig

FILE_BYTES = 2 << 30
AT_ONCE = 16  # tensors that are converted in parallel


class WeightPart(NamedTuple):
    """Some of a weight's layers and experts."""

    name: str
    start: tuple[int, ...]  # in each of the weight's stacked dimensions; empty for the whole weight
    values: np.ndarray


def write_weights(folder: Path, model: ModelConfig, parts: Iterable[WeightPart], dtype: str) -> int:
    """Holds one of the `parts` and one file's tensors at a time. Returns the tensors' bytes."""
    names_by_file: list[list[str]] = []
    waiting: dict[str, np.ndarray] = {}
    total = flushed = 0

    def flush() -> None:
        try:
            save_file(waiting, folder / str(len(names_by_file)), metadata={"format": "pt"})
        except SafetensorError as error:
            raise UserError(f"The weights could not be written: {error}. Check the free space.") from None
        names_by_file.append(list(waiting))
        waiting.clear()

    for name, tensor in _tensors(model, parts, dtype):
        if waiting and total + tensor.nbytes - flushed > FILE_BYTES:
            flush()
            flushed = total
        waiting[name], total = tensor, total + tensor.nbytes
    flush()

    count = len(names_by_file)
    file_of: dict[str, str] = {}
    for number, names in enumerate(names_by_file):
        filename = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE_FILE
        (folder / str(number)).rename(folder / filename).chmod(folder.stat().st_mode & 0o666)  # the library's is 600
        file_of |= dict.fromkeys(names, filename)
    if count > 1:
        (folder / INDEX_FILE).write_bytes(json_bytes({"metadata": {"total_size": total}, "weight_map": file_of}))
    return total


def _tensors(model: ModelConfig, parts: Iterable[WeightPart], dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    weights = weights_of(Decoder(model))
    with ThreadPoolExecutor() as pool:
        for name, start, values in parts:
            # A routing bias moves in steps that bfloat16 would round away.
            convert = partial(_convert, values, "float32" if weights[name].role is Role.ROUTER_BIAS else dtype)
            ranges = tuple(range(first, first + size) for first, size in zip(start, values.shape, strict=False))
            places = list(tensor_places(model, name, weights[name], part=ranges))
            for first in range(0, len(places), AT_ONCE):
                yield from pool.map(convert, places[first : first + AT_ONCE])
            del values, convert  # before the next part is read


def _convert(weight: np.ndarray, dtype: str, place: TensorPlace) -> tuple[str, np.ndarray]:
    ours = weight[place.position]
    tensor = np.empty(ours.shape[::-1] if place.transposed else ours.shape, jnp.dtype(dtype))
    target = tensor.T if place.transposed else tensor
    try:
        with np.errstate(over="raise"):
            for first in range(0, len(ours), BAND):
                target[first : first + BAND] = ours[first : first + BAND].astype(tensor.dtype, copy=False)
    except FloatingPointError:
        raise UserError(f"{place.name} holds a value too large for {dtype}. Export it as bfloat16.") from None
    return place.name, tensor if place.rows is None else tensor[np.argsort(place.rows)]
