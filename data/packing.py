"""The layout of a batch, and how documents are written into its rows."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from llmtrain.data.corpus import Corpus
from llmtrain.data.tokenizer import Tokenizer
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import Config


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


def _documents_in_order(corpus: Corpus, tokenizer: Tokenizer, vocab_size: int | None) -> Iterator[np.ndarray]:
    rows = corpus.sources[0].in_order()
    while chunk := list(islice(rows, 64)):
        yield from tokenizer.documents(chunk, vocab_size, corpus.holds_ids)


def validation_batches(corpus: Corpus, tokenizer: Tokenizer, config: Config, host_rows: Sequence[int]) -> list[Batch]:
    """This host's rows of the batches that hold the corpus's first `eval_sequences` sequences.

    A document is cut at multiples of `seq_len` from its own start, never to fill a row. The context of each token,
    and so the loss, is then the same for any batch size and number of hosts.
    """
    train = config.train
    length, batch_size = train.seq_len, train.rows

    def fill_rows() -> Iterator[list[np.ndarray]]:
        row: list[np.ndarray] = []
        free = length
        for document in _documents_in_order(corpus, tokenizer, config.model.vocab_size):
            for start in range(0, len(document) - 1, length):
                piece = document[start : start + length + 1]
                if len(piece) - 1 > free:
                    yield row
                    row, free = [], length
                row.append(piece)
                free -= len(piece) - 1
        yield row

    rows = list(islice(fill_rows(), train.eval_sequences))
    if not any(rows):
        raise UserError(f"No row of {corpus.files[0].name} has two tokens, so there is nothing to validate on.")
    rows += [[]] * (-len(rows) % batch_size)
    return [pack([rows[first + row] for row in host_rows], length) for first in range(0, len(rows), batch_size)]
