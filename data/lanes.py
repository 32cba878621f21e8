"""A lane fills one row of every training batch from its own share of the data.

Lanes know nothing of each other or of hosts, so the batches are the same however the lanes are spread over hosts.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from llmtrain.data.corpus import Corpus
from llmtrain.data.sharding import compute_file_sharding, cut_into_blocks
from llmtrain.data.tokenizer import Tokenizer
from llmtrain.presets.schema import Config

Position = tuple[int, ...]
Item = TypeVar("Item")

TOKENIZE_ROWS = 128  # enough to keep the tokenizer's threads busy, and few enough to hold for every lane


class Lane(Protocol):
    position: Position

    def take(self, length: int) -> list[np.ndarray]:
        """The pieces of the next row. They fill it, unless the data has ended."""


def _random(*seed: int) -> np.random.RandomState:
    # Unlike Generator, RandomState promises the same stream in every NumPy release, which stored positions need.
    return np.random.RandomState(seed)


def _shuffled(items: list[Item], *seed: int) -> list[Item]:
    return [items[index] for index in _random(*seed).permutation(len(items))] if len(items) > 1 else items


class Row(NamedTuple):
    file: str
    number: int
    text: str


class LaneSource:
    """What all lanes have in common."""

    def __init__(self, config: Config, corpus: Corpus, tokenizer: Tokenizer) -> None:
        self.corpus, self.tokenizer, self.seed, self.epochs = corpus, tokenizer, config.run.seed, config.data.epochs
        self.shares = compute_file_sharding(corpus.row_counts, config.train.rows)

    def read_blocks(self, lane: int, epoch: int, first_block: int = 0) -> Iterator[list[Row]]:
        """A lane's rows for an epoch, in training order."""
        # Moving on by one share each epoch keeps shares of short rows from being repeated more often than others.
        share = (lane + epoch) % len(self.shares)
        blocks = _shuffled(cut_into_blocks(self.shares[share], self.corpus.block_rows), self.seed, epoch, share)
        for block, (index, start, stop) in enumerate(blocks[first_block:], first_block):
            file = self.corpus.files[index]
            rows = [Row(file.name, number, text) for number, text in enumerate(file.read(start, stop), start)]
            yield _shuffled(rows, self.seed, epoch, share, block)


class TextLane:
    """Its position is (epoch, block, row, token), with blocks and rows counted in their shuffled order."""

    def __init__(self, source: LaneSource, index: int, position: Position | None) -> None:
        self.source, self.index = source, index
        self.position = position or (0, 0, 0, 0)
        self._documents = self._read_from(*self.position)
        self._rest = np.empty(0, np.int32)
        if position is None and source.epochs is None and not source.shares[index]:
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
        self._advance(_random(self.source.seed, self.index).randint(len(self._rest) - 1))

    def _advance(self, tokens: int) -> None:
        self._rest = self._rest[tokens:]
        self.position = (*self.position[:3], self.position[3] + tokens)

    def _next_document(self) -> bool:
        for position, rest in self._documents:
            self.position, self._rest = position, rest
            if len(rest) > 1:
                return True
        return False

    def _read_from(
        self, first_epoch: int, first_block: int, first_row: int, token: int
    ) -> Iterator[tuple[Position, np.ndarray]]:
        for epoch in range(first_epoch, self.source.epochs or sys.maxsize):
            for block, rows in enumerate(self.source.read_blocks(self.index, epoch, first_block), first_block):
                for chunk in range(first_row, len(rows), TOKENIZE_ROWS):
                    texts = [row.text for row in rows[chunk : chunk + TOKENIZE_ROWS]]
                    for row, document in enumerate(self.source.tokenizer.documents(texts), chunk):
                        yield (epoch, block, row, token), document[token:]
                        token = 0
                first_row = 0
            first_block = 0


class RandomLane:
    """Uniform random tokens, one document a row. Its position is the number of rows made."""

    def __init__(self, vocab_size: int, seed: int, index: int, position: Position | None) -> None:
        self.vocab_size, self.seed, self.index = vocab_size, seed, index
        self.position = position or (0,)

    def take(self, length: int) -> list[np.ndarray]:
        self.position = (self.position[0] + 1,)
        return [_random(self.seed, self.index, *self.position).randint(self.vocab_size, size=length + 1)]
