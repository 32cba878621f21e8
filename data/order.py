"""The order in which a lane takes its share, with little of it in memory at a time.

The share's parts are dealt into *groups*, which are open one at a time. A group is cut into *spans* of a few rows,
which are dealt into *windows*. A window is read whole, and its documents are shuffled. Each deal draws evenly on the
whole of what is dealt, so every window stands for the share even if the files are sorted.

Checkpoints hold positions in this order, so any change to it needs a new format version.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from llmtrain.data.corpus import Source
from llmtrain.data.packing import cut_into_rows
from llmtrain.data.parts import Part
from llmtrain.data.sharding import TokenRange, ceil_div
from llmtrain.data.token_file import TokenFile

Item = TypeVar("Item")

# These three are for all lanes together: the fewer the lanes, the more places each one draws on.
GROUP_BYTES, GROUP_PARTS, WINDOW_TOKENS = 256 << 20, 8, 2 << 20
SPAN_TOKENS, SPAN_ROWS = 16 << 10, 4  # a span is the larger of the two
LONG_ROWS = 16  # a longer document is trained in separate rows, so that it does not hold a lane for many steps

Group = list[tuple[Part, list[TokenRange]]]


class Span(NamedTuple):
    tokens: TokenFile
    start: int
    stop: int


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.state = np.random.RandomState()


_random = _PerThread()


def random_state(*seed: int) -> np.random.RandomState:
    """Good until this thread's next call, because seeding one again is ten times faster than making one.

    Unlike Generator, RandomState promises the same stream in every NumPy release, which stored positions need.
    """
    _random.state.seed(seed)
    return _random.state


def shuffled(items: Sequence[Item], *seed: int) -> list[Item]:
    return [items[index] for index in random_state(*seed).permutation(len(items)).tolist()]


def _dealt(items: list[Item], hands: int, *seed: int) -> list[list[Item]]:
    """Of each run of `hands` items, every hand gets one at random."""
    if hands <= 1:
        return [items]
    rounds = ceil_div(len(items), hands)
    order = random_state(*seed).rand(rounds, hands).argsort(kind="stable") + hands * np.arange(rounds)[:, None]
    return [[items[index] for index in hand if index < len(items)] for hand in order.T.tolist()]


def groups(source: Source, ranges: Sequence[TokenRange], lanes: int, *seed: int) -> list[Group]:
    by_part: dict[Part, list[TokenRange]] = defaultdict(list)
    for start, stop in ranges:
        for part, first, last in source.parts_between(start, stop):
            by_part[part].append((first, last))
    count = ceil_div(sum(part.size for part in by_part) * lanes, GROUP_BYTES)
    count = min(count, len(by_part) // ceil_div(GROUP_PARTS, lanes))
    return _dealt(list(by_part.items()), count, *seed) if by_part else []


def windows(group: Group, files: Sequence[TokenFile], lanes: int, length: int, *seed: int) -> list[list[Span]]:
    span_tokens = max(SPAN_TOKENS, SPAN_ROWS * length)
    spans = []
    for (part, ranges), tokens in zip(group, files, strict=True):
        for bounds in ranges:
            start, stop = part.true_range(tokens, *bounds)
            cuts = _cuts_near(tokens, np.arange(start + span_tokens, stop, span_tokens), length)
            cuts = np.unique([start, *cuts[cuts < stop], stop]).tolist()
            spans += [Span(tokens, first, last) for first, last in pairwise(cuts)]
    window_tokens = max(WINDOW_TOKENS // lanes, 2 * span_tokens)
    count = ceil_div(sum(span.stop - span.start for span in spans), window_tokens)
    return _dealt(spans, min(count, len(spans)), *seed)


def _cuts_near(tokens: TokenFile, places: np.ndarray, length: int) -> np.ndarray:
    """At the end of each place's document, or in a long one at the next whole number of rows from its start."""
    starts, stops = tokens.documents_at(places)
    return np.where(stops - starts > LONG_ROWS * length, np.minimum(places + (starts - places) % length, stops), stops)


class Queue:
    """Pieces of documents, laid end to end."""

    def __init__(self, pieces: list[np.ndarray]) -> None:
        self.total, self.taken = sum(map(len, pieces)) - len(pieces), 0
        self._pieces = pieces[::-1]

    def take(self, tokens: int) -> list[np.ndarray]:
        """That many tokens, or all that are left."""
        pieces = []
        while tokens and self._pieces:
            piece = self._pieces.pop()
            if len(piece) > tokens + 1:
                self._pieces.append(piece[tokens:])
                piece = piece[: tokens + 1]
            pieces.append(piece)
            tokens -= len(piece) - 1
            self.taken += len(piece) - 1
        return pieces


class Window:
    """Whole rows, and the pieces that are packed into rows. Kept apart, a whole row is never split over two."""

    def __init__(self, pieces: Sequence[np.ndarray], length: int, *seed: int) -> None:
        self.length = length
        rows, packed = [], []
        for piece in pieces:
            count, rest = divmod(len(piece) - 1, length)
            if rest and count < LONG_ROWS:  # without a rest, it is a span of a long document, or a packed block
                packed.append(piece)
                continue
            whole, left = cut_into_rows(piece, length)
            rows += whole
            if rest:
                packed.append(left)
        rows, packed = shuffled(rows, *seed, 0), shuffled(packed, *seed, 1)
        if rows and sum(map(len, packed)) - len(packed) < length:
            packed.append(rows.pop())  # enough to finish a row that the window before has begun
        self.rows, self.packed = Queue(rows), Queue(packed)

    def skip(self, row_tokens: int, packed_tokens: int) -> None:
        self.rows.take(row_tokens)
        self.packed.take(packed_tokens)

    def take(self, tokens: int) -> list[np.ndarray]:
        """That many tokens, or all that are left. Both queues are drawn on at the same pace."""
        rows, packed = self.rows, self.packed
        rows_are_behind = rows.taken * packed.total < packed.taken * rows.total
        row_first = tokens == self.length and (rows_are_behind or packed.total - packed.taken < tokens)
        first, second = (rows, packed) if row_first else (packed, rows)
        before = first.taken
        return first.take(tokens) + second.take(tokens - (first.taken - before))
