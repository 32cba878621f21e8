"""The batches that a model is validated on, and the figures that their losses give.

A document is cut at multiples of `seq_len` from its own start, never to fill a row. The context of each token, and so
the loss, is then the same for any batch size and number of hosts.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.order import random_state, shuffled
from llmtrain.data.packing import Batch, cut_into_rows, fill_tightly, pack
from llmtrain.data.sharding import ceil_div
from llmtrain.presets.schema import Config

READ_TOKENS = 1 << 20


class Loss(NamedTuple):
    total: float
    tokens: int  # the scored ones that it is summed over

    @property
    def mean(self) -> float:
        return self.total / self.tokens if self.tokens else math.nan


class Figures(NamedTuple):
    loss: float
    tokens: int  # that the loss was measured on
    bits_per_byte: float | None  # token ids have no bytes


def all_batches(source: Source, config: Config, host_rows: Sequence[int]) -> Iterator[Batch]:
    """This host's rows of batches that hold every token of the source once."""
    return _in_batches(_all_pieces(source, config.train.seq_len), config, host_rows)


def sampled_batches(corpus: Corpus, config: Config, host_rows: Sequence[int]) -> list[list[Batch]]:
    """For each source, this host's rows of its part of `eval_sequences` sequences' worth of tokens."""
    length, budget = config.train.seq_len, config.train.eval_sequences
    batches = []
    for source, sequences in zip(corpus.sources, _allocate(corpus, budget, length), strict=True):
        is_whole = sequences * length >= source.tokens
        pieces = _all_pieces(source, length) if is_whole else _sampled_pieces(source, sequences, length)
        batches.append(list(_in_batches(pieces, config, host_rows)))
    return batches


def figures(corpus: Corpus, losses: Sequence[Loss]) -> Figures:
    """From each source's loss, which stands for all of that source's scored tokens."""
    measured = [(source.counts, loss) for source, loss in zip(corpus.sources, losses, strict=True) if loss.tokens]
    nats = sum(loss.mean * counts.scored for counts, loss in measured)
    scored, text_bytes = (sum(getattr(counts, name) for counts, _ in measured) for name in ("scored", "text_bytes"))
    bits_per_byte = nats / text_bytes / math.log(2) if text_bytes and not corpus.holds_ids else None
    return Figures(Loss(nats, scored).mean, sum(loss.tokens for loss in losses), bits_per_byte)


def _allocate(corpus: Corpus, budget: int, length: int) -> list[int]:
    """A quarter of the sequences is split evenly, so that a small source gets a loss too; the rest goes by size."""
    sizes = [ceil_div(source.tokens, length) for source in corpus.sources]
    if corpus.tokens <= budget * length:
        return sizes
    least = [min(size, max(budget // 4 // len(sizes), 1)) for size in sizes]
    spare, wanted = max(budget - sum(least), 0), max(sum(sizes) - sum(least), 1)
    return [first + (size - first) * spare // wanted for first, size in zip(least, sizes, strict=True)]


def _all_pieces(source: Source, length: int) -> Iterator[np.ndarray]:
    held = np.empty(0, np.int32)  # what is left of the last document, which the next read may continue
    for part in source.parts:
        tokens = part.open()
        for start in range(0, tokens.tokens, READ_TOKENS):
            starts, _ = tokens.documents_at(np.array([start]))
            continues = starts[0] < start or (start == 0 and tokens.continues and tokens.starts[1] > 0)
            for document in tokens.read(start, min(start + READ_TOKENS, tokens.tokens)):
                if continues:
                    document, continues = np.concatenate([held[:-1], document], dtype=np.int32), False
                elif len(held) > 1:
                    yield held
                rows, held = cut_into_rows(document, length)
                yield from rows
    if len(held) > 1:
        yield held


def _sampled_pieces(source: Source, sequences: int, length: int) -> Iterator[np.ndarray]:
    """The pieces that begin in stretches of one sequence, spread evenly over the source. Each is as likely as any."""
    stretches = ceil_div(source.tokens, length)
    bounds = [stretches * number // sequences for number in range(sequences + 1)]
    starts = (length * random_state(0).randint(bounds[:-1], bounds[1:])).tolist()
    room = sequences * length  # a stretch's last piece reaches past its end, so a few may have to go
    for piece in shuffled([piece for start in starts for piece in _pieces_from(source, start, length)], 1):
        if (room := room - (len(piece) - 1)) >= 0:
            yield piece


def _pieces_from(source: Source, start: int, length: int) -> Iterator[np.ndarray]:
    """Those that begin in the `length` tokens from `start`."""
    for part, first, last in source.parts_between(start, min(start + length, source.tokens)):
        tokens = part.open()
        place, stop = part.true_range(tokens, first, last)
        while place < stop:
            (begin,), (end,) = tokens.documents_at(np.array([place]))
            place = min(place + (begin - place) % length, end)
            if place < min(end, stop):
                yield from tokens.read(int(place), int(min(place + length, end)))
                place = min(place + length, end)


def _in_batches(pieces: Iterator[np.ndarray], config: Config, host_rows: Sequence[int]) -> Iterator[Batch]:
    rows = fill_tightly(pieces, config.train.seq_len)
    while batch := list(islice(rows, config.train.rows)):
        yield pack([batch[row] if row < len(batch) else [] for row in host_rows], config.train.seq_len)
