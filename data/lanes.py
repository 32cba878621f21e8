"""A lane fills one row of every training batch from its own share of the data.

Lanes know nothing of each other or of hosts, so the batches are the same however the lanes are spread over hosts.
"""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import accumulate, islice
from typing import Protocol, TypeVar

import numpy as np

from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.readers.base import Row
from llmtrain.data.sharding import cut_into_spans
from llmtrain.data.tokenizer import Tokenizer
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import Config

Position = tuple[int, ...]
Item = TypeVar("Item")

TOKENIZE_ROWS = 128  # enough to keep the tokenizer's threads busy, and few enough to hold for every lane
GOLDEN_RATIO = 0x9E3779B9  # its fraction, in 32 bits


class Lane(Protocol):
    @property
    def position(self) -> Position: ...

    def take(self, length: int) -> list[np.ndarray]:
        """The pieces of the next row. They fill it, unless the data has ended."""


OpenLane = Callable[[int, Position | None], Lane]


def lane_opener(config: Config, corpus: Corpus | None, tokenizer: Tokenizer) -> OpenLane:
    """No corpus gives random tokens."""
    if corpus is None:
        return partial(RandomLane, config.model.vocab_size or tokenizer.vocab_size, config.run.seed)
    sources = [SharedSource(config, source, tokenizer) for source in corpus.sources]
    return partial(MixedLane, sources) if len(sources) > 1 else partial(SourceLane, sources[0])


def _random(*seed: int) -> np.random.RandomState:
    # Unlike Generator, RandomState promises the same stream in every NumPy release, which stored positions need.
    return np.random.RandomState(seed)


def _shuffled(items: list[Item], *seed: int) -> list[Item]:
    return [items[index] for index in _random(*seed).permutation(len(items)).tolist()] if len(items) > 1 else items


class SharedSource:
    """A source cut into one share a lane."""

    def __init__(self, config: Config, source: Source, tokenizer: Tokenizer) -> None:
        self.source, self.seed, self.epochs = source, config.run.seed, config.data.epochs
        self.shares = source.shares(config.train.rows)
        self.documents = partial(tokenizer.documents, vocab_size=config.model.vocab_size, holds_ids=source.holds_ids)

    def read_blocks(self, lane: int, epoch: int, first_block: int = 0) -> Iterator[list[Row]]:
        """A lane's rows for an epoch, in training order: spans shuffled, and the rows within each block of a span."""
        # Moving on by one share each epoch keeps shares of short rows from being repeated more often than others.
        share = (lane + epoch) % len(self.shares)
        files, size = self.source.files, self.source.block_rows
        spans = [
            span for read in self.shares[share] for span in cut_into_spans(read, files[read.file].seek_points, size)
        ]
        block = 0
        for file, start, stop in _shuffled(spans, self.seed, epoch, share):
            # A span of under two blocks is one, because a file held open costs more memory than those rows.
            starts = range(start, max(stop - size, start) + 1, size)
            passed = min(max(first_block - block, 0), len(starts))
            block += passed
            if passed == len(starts):
                continue
            with closing(files[file].stream(starts[passed], stop)) as stream:
                for first in starts[passed:]:
                    # The last block reads to the end, which frees the file while its rows are in use.
                    rows = list(stream if first == starts[-1] else islice(stream, size))
                    yield _shuffled(rows, self.seed, epoch, share, block)
                    block += 1


class SourceLane:
    """Its position is (epoch, block, row, token), with blocks and rows counted in their shuffled order."""

    def __init__(self, shared: SharedSource, index: int, position: Position | None) -> None:
        self.shared, self.index = shared, index
        self.position = position or (0, 0, 0, 0)
        self._documents = self._read_from(*self.position)
        self._rest = np.empty(0, np.int32)
        if position is None and shared.epochs is None and not shared.shares[index]:
            self._stagger()

    def take(self, length: int) -> list[np.ndarray]:
        pieces = []
        while length and (len(self._rest) > 1 or self._next_document()):
            pieces.append(self._rest[: length + 1])
            length -= len(pieces[-1]) - 1
            self._advance(len(pieces[-1]) - 1)
        return pieces

    def _stagger(self) -> None:
        """With fewer rows than lanes, several lanes begin on one document and would fill identical rows."""
        self._next_document()
        self._advance(_random(self.shared.seed, self.index).randint(len(self._rest) - 1))

    def _advance(self, tokens: int) -> None:
        self._rest = self._rest[tokens:]
        self.position = (*self.position[:3], self.position[3] + tokens)

    def _next_document(self) -> bool:
        first_epoch = self.position[0]
        for position, rest in self._documents:
            self.position, self._rest = position, rest
            if len(rest) > 1:
                return True
            if position[0] > first_epoch + len(self.shared.shares):  # it has been through every share
                raise UserError(
                    f"No row of {self.shared.source.files[0].name} has two tokens, so none can be predicted."
                )
        return False

    def _read_from(
        self, first_epoch: int, first_block: int, first_row: int, token: int
    ) -> Iterator[tuple[Position, np.ndarray]]:
        for epoch in range(first_epoch, self.shared.epochs or sys.maxsize):
            for block, rows in enumerate(self.shared.read_blocks(self.index, epoch, first_block), first_block):
                for chunk in range(first_row, len(rows), TOKENIZE_ROWS):
                    for row, document in enumerate(self.shared.documents(rows[chunk : chunk + TOKENIZE_ROWS]), chunk):
                        yield (epoch, block, row, token), document[token:]
                        token = 0
                first_row = 0
            first_block = 0


class MixedLane:
    """Takes each row from one source. Its position is the number of rows made, then each source's position."""

    def __init__(self, sources: list[SharedSource], index: int, position: Position | None) -> None:
        self.made = position[0] if position else 0
        self.lanes = [
            SourceLane(shared, index, position and position[1 + 4 * number : 5 + 4 * number])
            for number, shared in enumerate(sources)
        ]
        self.phase = index / len(sources[0].shares)
        self.bounds = list(accumulate(shared.source.weight for shared in sources))

    @property
    def position(self) -> Position:
        return self.made, *(number for lane in self.lanes for number in lane.position)

    def take(self, length: int) -> list[np.ndarray]:
        # Lanes sit evenly round a circle that turns by the golden ratio, so each batch and lane keeps the weights.
        point = (self.phase + self.made * GOLDEN_RATIO % 2**32 / 2**32) % 1
        chosen = bisect_right(self.bounds, point * self.bounds[-1])
        self.made += 1
        pieces: list[np.ndarray] = []
        for lane in self.lanes[chosen:] + self.lanes[:chosen]:  # the others fill in for a source that has ended
            pieces += lane.take(length - sum(len(piece) - 1 for piece in pieces))
        return pieces


class RandomLane:
    """Uniform random tokens, one document a row. Its position is the number of rows made."""

    def __init__(self, vocab_size: int, seed: int, index: int, position: Position | None) -> None:
        self.vocab_size, self.seed, self.index = vocab_size, seed, index
        self.position = position or (0,)

    def take(self, length: int) -> list[np.ndarray]:
        self.position = (self.position[0] + 1,)
        return [_random(self.seed, self.index, *self.position).randint(self.vocab_size, size=length + 1)]
