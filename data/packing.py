"""The layout of a batch, and how pieces of documents are written into its rows.

A *piece* is a run of one document's ids, as an array of [tokens + 1]. All ids but the last are the inputs, and all but
the first are the targets.
"""

from bisect import bisect_right, insort
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from llmtrain.data.token_file import token_ids

WAITING_PIECES = 4096

Pieces = list[np.ndarray]
BatchArray = Any  # a NumPy array on the host or a JAX array on devices; this package cannot import JAX


class Batch(NamedTuple):
    """Every field is an array of [rows, seq_len]."""

    inputs: BatchArray
    targets: BatchArray
    positions: BatchArray  # each token's index within its piece, so 0 starts a new piece
    real: BatchArray  # False for padding. Ids cannot say that, since every id may be a real token.
    scored: BatchArray  # True where the target counts in the loss. A prompt is real, and so routed, but not scored.


def count_tokens(pieces: Pieces) -> int:
    """Each piece has one id more than it has tokens."""
    return sum(map(len, pieces)) - len(pieces)


def pack(rows: Sequence[Sequence[np.ndarray]], seq_len: int) -> Batch:
    """Lays each row's pieces end to end, as inputs and shifted targets, and pads the rest of the row."""
    shape = (len(rows), seq_len)
    inputs, targets, positions, real = (np.zeros(shape, dtype) for dtype in (np.int32, np.int32, np.int32, bool))
    indexes = np.arange(seq_len, dtype=np.int32)
    for row, pieces in enumerate(rows):
        start = 0
        for piece in pieces:
            stop = start + len(piece) - 1
            inputs[row, start:stop], targets[row, start:stop] = piece[:-1], piece[1:]
            positions[row, start:stop] = indexes[: stop - start]
            start = stop
        real[row, :start] = True
    return Batch(token_ids(inputs), token_ids(targets), positions, real, scored=real & (targets >= 0))


def split_into_rows(piece: np.ndarray, seq_len: int) -> tuple[Pieces, np.ndarray]:
    """Splits a piece into pieces of `seq_len` tokens and a remainder. A remainder of one id holds no token."""
    stop = (len(piece) - 1) // seq_len * seq_len
    return [piece[start : start + seq_len + 1] for start in range(0, stop, seq_len)], piece[stop:]


def fill_tightly(pieces: Iterator[np.ndarray], seq_len: int) -> Iterator[Pieces]:
    """Yields rows, each filled with the longest waiting pieces that fit, which leaves almost no padding."""
    waiting: Pieces = []  # sorted by length
    while True:
        for piece in islice(pieces, WAITING_PIECES - len(waiting)):
            insort(waiting, piece, key=len)
        if not waiting:
            return
        row, free = [], seq_len
        while fitting_count := bisect_right(waiting, free + 1, key=len):
            longest = waiting.pop(fitting_count - 1)
            row.append(longest)
            free -= len(longest) - 1
        yield row
