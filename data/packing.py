"""The layout of a batch, and how pieces of documents are written into its rows."""

from bisect import bisect_right, insort
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from llmtrain.data.token_file import token_ids

WAITING_PIECES = 4096

Pieces = list[np.ndarray]


class Batch(NamedTuple):
    """Arrays of [rows, length], on the host or on devices."""

    inputs: Any
    targets: Any
    positions: Any  # index within the document's piece in this row; 0 starts a new piece
    real: Any  # False for padding. Ids cannot say that, since every id may be a real token.
    scored: Any  # True where the target counts in the loss. A prompt is real, and so routed, but not scored.


def pack(rows: Sequence[Sequence[np.ndarray]], length: int) -> Batch:
    """Lays each row's pieces end to end. A piece of n + 1 ids fills n places, as inputs and shifted targets."""
    shape = (len(rows), length)
    inputs, targets, positions, real = (np.zeros(shape, dtype) for dtype in (np.int32, np.int32, np.int32, bool))
    counting = np.arange(length, dtype=np.int32)
    for row, pieces in enumerate(rows):
        start = 0
        for piece in pieces:
            stop = start + len(piece) - 1
            inputs[row, start:stop], targets[row, start:stop] = piece[:-1], piece[1:]
            positions[row, start:stop] = counting[: stop - start]
            start = stop
        real[row, :start] = True
    return Batch(token_ids(inputs), token_ids(targets), positions, real, scored=real & (targets >= 0))


def cut_into_rows(piece: np.ndarray, length: int) -> tuple[Pieces, np.ndarray]:
    """The whole rows from its start, and what is left, which may be one id and so no token."""
    stop = (len(piece) - 1) // length * length
    return [piece[start : start + length + 1] for start in range(0, stop, length)], piece[stop:]


def fill_tightly(pieces: Iterator[np.ndarray], length: int) -> Iterator[Pieces]:
    """Each row takes the longest of the waiting pieces that fit, which leaves next to no padding."""
    waiting: Pieces = []
    while True:
        for piece in islice(pieces, WAITING_PIECES - len(waiting)):
            insort(waiting, piece, key=len)
        if not waiting:
            return
        row, free = [], length
        while fitting := bisect_right(waiting, free + 1, key=len):
            row.append(waiting.pop(fitting - 1))
            free -= len(row[-1]) - 1
        yield row
