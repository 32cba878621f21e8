"""The layout of a batch, and how documents are written into its rows."""

from bisect import bisect_right, insort
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from llmtrain.data.corpus import Corpus
from llmtrain.data.tokenizer import Tokenizer
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import Config

WAITING_PIECES = 4096

Pieces = list[np.ndarray]


class Batch(NamedTuple):
    """Arrays of [rows, length], on the host or on devices."""

    inputs: Any
    targets: Any
    positions: Any  # index within the document's piece in this row; 0 starts a new piece
    real: Any  # False for padding. Ids cannot say that, since every id may be a real token.


def pack(rows: Sequence[Sequence[np.ndarray]], length: int) -> Batch:
    """Lays each row's pieces end to end. A piece of n + 1 tokens fills n places, as inputs and shifted targets."""
    shape = (len(rows), length)
    batch = Batch(*(np.zeros(shape, dtype) for dtype in (np.int32, np.int32, np.int32, bool)))
    counting = np.arange(length)
    for row, pieces in enumerate(rows):
        start = 0
        for piece in pieces:
            stop = start + len(piece) - 1
            batch.inputs[row, start:stop], batch.targets[row, start:stop] = piece[:-1], piece[1:]
            batch.positions[row, start:stop] = counting[: stop - start]
            start = stop
        batch.real[row, :start] = True
    return batch


def _pieces_in_order(corpus: Corpus, tokenizer: Tokenizer, config: Config) -> Iterator[np.ndarray]:
    """A document is cut at multiples of `seq_len` from its own start, never to fill a row.

    The context of each token, and so the loss, is then the same for any batch size and number of hosts.
    """
    rows, length = corpus.sources[0].in_order(), config.train.seq_len
    while chunk := list(islice(rows, 64)):
        for document in tokenizer.documents(chunk, config.model.vocab_size, corpus.holds_ids):
            yield from (document[start : start + length + 1] for start in range(0, len(document) - 1, length))


def _fill_in_order(pieces: Iterator[np.ndarray], length: int) -> Iterator[Pieces]:
    row: Pieces = []
    free = length
    for piece in pieces:
        if len(piece) - 1 > free:
            yield row
            row, free = [], length
        row.append(piece)
        free -= len(piece) - 1
    if row:
        yield row


def _fill_tightly(pieces: Iterator[np.ndarray], length: int) -> Iterator[Pieces]:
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


def _in_batches(rows: Iterator[Pieces], corpus: Corpus, config: Config, host_rows: Sequence[int]) -> Iterator[Batch]:
    size = config.train.rows
    if not (batch := list(islice(rows, size))):
        raise UserError(f"No row of {corpus.files[0].name} has two tokens, so there is nothing to validate on.")
    while batch:
        yield pack([batch[row] if row < len(batch) else [] for row in host_rows], config.train.seq_len)
        batch = list(islice(rows, size))


def validation_batches(corpus: Corpus, tokenizer: Tokenizer, config: Config, host_rows: Sequence[int]) -> list[Batch]:
    """This host's rows of the batches that hold the corpus's first `eval_sequences` sequences."""
    rows = _fill_in_order(_pieces_in_order(corpus, tokenizer, config), config.train.seq_len)
    return list(_in_batches(islice(rows, config.train.eval_sequences), corpus, config, host_rows))


def all_batches(corpus: Corpus, tokenizer: Tokenizer, config: Config, host_rows: Sequence[int]) -> Iterator[Batch]:
    """This host's rows of batches that hold every token of the corpus once."""
    rows = _fill_tightly(_pieces_in_order(corpus, tokenizer, config), config.train.seq_len)
    return _in_batches(rows, corpus, config, host_rows)
