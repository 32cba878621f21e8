"""Writes weights as the sharded safetensors that transformers and vLLM read."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from llmtrain.models.huggingface.names import Piece, pieces
from llmtrain.models.huggingface.reader import BAND, INDEX_FILE, SINGLE_FILE
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import json_bytes
from llmtrain.presets.schema import ModelConfig

FILE_BYTES = 2 << 30
AT_ONCE = 16  # tensors that are converted in parallel

Block = tuple[str, tuple[int, ...], np.ndarray]  # a weight's name, a first layer and expert, and the values from there


def write_weights(folder: Path, model: ModelConfig, blocks: Iterable[Block], dtype: str) -> int:
    """Holds one of the `blocks` and one file's tensors at a time. Returns the tensors' bytes."""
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

    for name, tensor in _tensors(model, blocks, dtype):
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


def _tensors(model: ModelConfig, blocks: Iterable[Block], dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    with ThreadPoolExecutor() as pool:
        for name, start, weight in blocks:
            # A routing bias moves in steps that bfloat16 would round away.
            convert = partial(_convert, weight, "float32" if name.endswith("router.bias") else dtype)
            every = list(pieces(model, name, weight.shape, start=start))
            for first in range(0, len(every), AT_ONCE):
                yield from pool.map(convert, every[first : first + AT_ONCE])
            del weight, convert


def _convert(weight: np.ndarray, dtype: str, piece: Piece) -> tuple[str, np.ndarray]:
    ours = weight[piece.place]
    tensor = np.empty(ours.shape[::-1] if piece.transposed else ours.shape, jnp.dtype(dtype))
    target = tensor.T if piece.transposed else tensor
    try:
        with np.errstate(over="raise"):
            for first in range(0, len(ours), BAND):
                target[first : first + BAND] = ours[first : first + BAND].astype(tensor.dtype, copy=False)
    except FloatingPointError:
        raise UserError(f"{piece.name} holds a value too large for {dtype}. Export it as bfloat16.") from None
    return piece.name, tensor if piece.rows is None else tensor[np.argsort(piece.rows)]
