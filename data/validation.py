"""The batches that a model is validated on, and the figures that their losses give.

A document is split at multiples of `seq_len` from its own start, never to fill a row. The context of each token, and so
the loss, is then the same for any batch size and number of hosts.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.order import random_state, shuffled
from llmtrain.data.packing import Batch, fill_tightly, pack, split_into_rows
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.schema import Config

READ_TOKENS = 1 << 20


class Loss(NamedTuple):
    total: float
    tokens: int  # the number of scored tokens that `total` is summed over

    @property
    def mean(self) -> float:
        return self.total / self.tokens if self.tokens else math.nan


class Figures(NamedTuple):
    loss: float
    tokens: int  # the number of tokens that the loss was measured on
    bits_per_byte: float | None  # None for files of token ids, whose text is unknown


def all_batches(source: Source, config: Config, host_rows: Sequence[int]) -> Iterator[Batch]:
    """This host's rows of batches that hold every token of the source once."""
    return _in_batches(_all_pieces(source, config.train.seq_len), config, host_rows)


def sampled_batches(corpus: Corpus, config: Config, host_rows: Sequence[int]) -> list[list[Batch]]:
    """For each source, this host's rows of a sample. Together the samples hold about `eval_sequences` rows."""
    seq_len, budget = config.train.seq_len, config.train.eval_sequences
    batches = []
    for source, sequences in zip(corpus.sources, _allocate(corpus, budget, seq_len), strict=True):
        is_whole = sequences * seq_len >= source.tokens
        pieces = _all_pieces(source, seq_len) if is_whole else _sampled_pieces(source, sequences, seq_len)
        batches.append(list(_in_batches(pieces, config, host_rows)))
    return batches


def figures(corpus: Corpus, losses: Sequence[Loss]) -> Figures:
    """Combines the sources' losses. Each is weighted by all the scored tokens of its source, not only the sampled."""
    measured = [(source.counts, loss) for source, loss in zip(corpus.sources, losses, strict=True) if loss.tokens]
    nats = sum(loss.mean * counts.scored for counts, loss in measured)
    scored = sum(counts.scored for counts, _ in measured)
    text_bytes = sum(counts.text_bytes for counts, _ in measured)
    bits_per_byte = nats / text_bytes / math.log(2) if text_bytes and not corpus.holds_ids else None
    return Figures(Loss(nats, scored).mean, sum(loss.tokens for loss in losses), bits_per_byte)


def _allocate(corpus: Corpus, budget: int, seq_len: int) -> list[int]:
    """Divides `budget` sequences among the sources.

    A quarter of them is divided evenly, so that a small source gets a loss too. The rest is divided by size.
    """
    sizes = [ceil_div(source.tokens, seq_len) for source in corpus.sources]
    if corpus.tokens <= budget * seq_len:
        return sizes
    even_amount = max(budget // 4 // len(sizes), 1)
    minimums = [min(size, even_amount) for size in sizes]
    budget_left = max(budget - sum(minimums), 0)
    sizes_left = max(sum(sizes) - sum(minimums), 1)
    return [
        minimum + (size - minimum) * budget_left // sizes_left for minimum, size in zip(minimums, sizes, strict=True)
    ]


def _all_pieces(source: Source, seq_len: int) -> Iterator[np.ndarray]:
    """Every token of the source, in pieces of at most `seq_len` tokens."""
    remainder = np.empty(0, np.int32)  # of the last document read, which the next read may continue
    for part in source.parts:
        file = part.open()
        for start in range(0, file.tokens, READ_TOKENS):
            (document_start,), _ = file.documents_at(np.array([start]))
            continues_last_part = start == 0 and file.continues and file.starts[1] > 0
            continues = document_start < start or continues_last_part
            for piece in file.read(start, min(start + READ_TOKENS, file.tokens)):
                if continues:
                    piece = np.concatenate([remainder[:-1], piece], dtype=np.int32)
                    continues = False
                elif len(remainder) > 1:
                    yield remainder
                rows, remainder = split_into_rows(piece, seq_len)
                yield from rows
    if len(remainder) > 1:
        yield remainder


def _sampled_pieces(source: Source, sequences: int, seq_len: int) -> Iterator[np.ndarray]:
    """A stratified sample, in which every piece is equally likely.

    The source is divided into blocks of `seq_len` tokens, and the blocks into `sequences` strata. One block is drawn
    from each stratum, and the pieces that begin in it are taken.
    """
    blocks = ceil_div(source.tokens, seq_len)
    strata = [blocks * number // sequences for number in range(sequences + 1)]
    starts = (seq_len * random_state(0).randint(strata[:-1], strata[1:])).tolist()
    pieces = [piece for start in starts for piece in _pieces_from(source, start, seq_len)]
    room = sequences * seq_len  # a block's last piece reaches past its end, so a few pieces may not fit
    for piece in shuffled(pieces, 1):
        room -= len(piece) - 1
        if room >= 0:
            yield piece


def _pieces_from(source: Source, start: int, seq_len: int) -> Iterator[np.ndarray]:
    """The pieces that begin in the `seq_len` tokens from `start`."""
    for part, start_in_part, stop_in_part in source.parts_between(start, min(start + seq_len, source.tokens)):
        file = part.open()
        token, stop = part.true_range(file, start_in_part, stop_in_part)
        while token < stop:
            (document_start,), (document_stop,) = file.documents_at(np.array([token]))
            # A piece begins at each multiple of `seq_len` from its document's start.
            token = min(token + (document_start - token) % seq_len, document_stop)
            if token < min(document_stop, stop):
                piece_stop = min(token + seq_len, document_stop)
                yield from file.read(int(token), int(piece_stop))
                token = piece_stop


def _in_batches(pieces: Iterator[np.ndarray], config: Config, host_rows: Sequence[int]) -> Iterator[Batch]:
    rows = fill_tightly(pieces, config.train.seq_len)
    while batch := list(islice(rows, config.train.rows)):
        yield pack([batch[row] if row < len(batch) else [] for row in host_rows], config.train.seq_len)
