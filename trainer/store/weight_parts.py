"""Reads a checkpoint's weight a few layers or experts at a time."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import tensorstore as ts

from llmtrain.presets.errors import StoreUnavailable
from llmtrain.trainer.store.checkpoint_files import retried_in_store
from llmtrain.trainer.store.checkpoint_format import StoredCheckpoint, checksums
from llmtrain.trainer.store.checkpoints import unreadable
from llmtrain.trainer.store.run_folder import RunFolder


def read_parts(
    folder: RunFolder, step: int, name: str, shape: tuple[int, ...], leading: int, most_bytes: int
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yields each part with its start. Only the first `leading` dimensions are cut.

    The checksum covers the whole weight, so damage is reported only after the last part.
    """
    path, total = folder.checkpoints / str(step), 0
    try:
        checkpoint = retried_in_store(partial(StoredCheckpoint, path))
        stored = retried_in_store(partial(checkpoint.open, [name]))[name]
        if stored.shape != tuple(shape):
            raise ValueError(f"{name} is {stored.shape} there and {shape} in this model")
        # A stored chunk is read whole, so a part is smaller than a chunk only where it has to be.
        chunk: Any = stored.chunk_layout.read_chunk.shape
        size = [*chunk[:leading], *shape[leading:]]
        for axis in range(leading):
            slice_bytes = 4 * math.prod(size[axis + 1 :])  # of one index along this axis, in float32
            size[axis] = max(1, min(size[axis], most_bytes // slice_bytes))
        for start in product(*(range(0, shape[axis], size[axis]) for axis in range(leading))):
            index = tuple(slice(at, min(at + size[axis], shape[axis])) for axis, at in enumerate(start))
            part: Any = retried_in_store(partial(_read, stored[index]))
            total += checksums({name: part})[name]
            yield start, part
            del part  # frees this part before the next is read
        if total % 2**32 != checkpoint.checksums.get(name):
            raise ValueError(f"{name} is damaged, as its checksum has changed")
    except (OSError, ValueError, StoreUnavailable) as error:
        raise unreadable(folder, step, error) from None


def _read(view: ts.TensorStore) -> np.ndarray:
    return view.read().result()
