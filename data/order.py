"""The order in which a lane takes its share, with little of the share in memory at a time.

The shuffle has three levels:

- The share's parts are distributed over *groups*. A lane has the token files of one group open at a time.
- A group is divided into *spans* of a few rows, which are distributed over *windows*.
- A window is read into memory whole, and its pieces of documents are shuffled.

Each group and each window draws evenly on the level above, so a window is a fair sample of the share even if the files
are sorted. In this module a row is a row of the batch: `seq_len` tokens.

Checkpoints hold positions in this order, so any change to it needs a new format version.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from llmtrain.data.corpus import Source
from llmtrain.data.packing import count_tokens, split_into_rows
from llmtrain.data.parts import Part
from llmtrain.data.sharding import TokenRange
from llmtrain.data.token_file import TokenFile
from llmtrain.presets.arithmetic import ceil_div

Item = TypeVar("Item")

# These three are for all lanes together: the fewer the lanes, the more places each one draws on.
GROUP_BYTES, GROUP_PARTS, WINDOW_TOKENS = 256 << 20, 8, 2 << 20
SPAN_TOKENS, SPAN_ROWS = 16 << 10, 4  # a span is the larger of the two
LONG_ROWS = 16  # a longer document is trained in separate rows, so that it does not hold a lane for many steps


class PartRanges(NamedTuple):
    """The tokens that a lane takes from one part, counted from the part's start."""

    part: Part
    ranges: list[TokenRange]


Group = list[PartRanges]


class Span(NamedTuple):
    """A range of a token file's tokens that is read with one call."""

    file: TokenFile
    start: int
    stop: int


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.state = np.random.RandomState()


_random = _PerThread()


def random_state(*seed: int) -> np.random.RandomState:
    """A seeded generator, valid until this thread's next call: seeding one again is ten times faster than making one.

    Unlike Generator, RandomState promises the same stream in every NumPy release, which stored positions need.
    """
    _random.state.seed(seed)
    return _random.state


def shuffled(items: Sequence[Item], *seed: int) -> list[Item]:
    return [items[index] for index in random_state(*seed).permutation(len(items)).tolist()]


def _distribute(items: list[Item], bucket_count: int, *seed: int) -> list[list[Item]]:
    """A stratified shuffle: from every `bucket_count` consecutive items, each bucket gets one at random."""
    if bucket_count <= 1:
        return [items]
    rounds = ceil_div(len(items), bucket_count)
    permutations = random_state(*seed).rand(rounds, bucket_count).argsort(kind="stable")
    indexes = permutations + bucket_count * np.arange(rounds)[:, None]  # [rounds, buckets]
    buckets = []
    for bucket in indexes.T.tolist():
        buckets.append([items[index] for index in bucket if index < len(items)])
    return buckets


def groups(source: Source, ranges: Sequence[TokenRange], lane_count: int, *seed: int) -> list[Group]:
    """Distributes the parts that hold these `ranges` of the source's tokens over groups."""
    by_part: dict[Part, list[TokenRange]] = defaultdict(list)
    for start, stop in ranges:
        for part, start_in_part, stop_in_part in source.parts_between(start, stop):
            by_part[part].append((start_in_part, stop_in_part))
    if not by_part:
        return []
    groups_by_size = ceil_div(sum(part.size for part in by_part) * lane_count, GROUP_BYTES)
    fewest_parts_per_group = ceil_div(GROUP_PARTS, lane_count)
    group_count = min(groups_by_size, len(by_part) // fewest_parts_per_group)
    return _distribute([PartRanges(*entry) for entry in by_part.items()], group_count, *seed)


def windows(group: Group, files: Sequence[TokenFile], lane_count: int, seq_len: int, *seed: int) -> list[list[Span]]:
    """Divides a group into spans, and distributes them over windows. `files` has the token file of each part."""
    span_tokens = max(SPAN_TOKENS, SPAN_ROWS * seq_len)
    spans = []
    for (part, ranges), file in zip(group, files, strict=True):
        for counted_range in ranges:
            start, stop = part.true_range(file, *counted_range)
            ends = _span_ends(file, np.arange(start + span_tokens, stop, span_tokens), seq_len)
            bounds = np.unique([start, *ends[ends < stop], stop]).tolist()
            spans += [Span(file, span_start, span_stop) for span_start, span_stop in pairwise(bounds)]
    window_tokens = max(WINDOW_TOKENS // lane_count, 2 * span_tokens)
    window_count = ceil_div(sum(span.stop - span.start for span in spans), window_tokens)
    return _distribute(spans, min(window_count, len(spans)), *seed)


def _span_ends(file: TokenFile, tokens: np.ndarray, seq_len: int) -> np.ndarray:
    """Moves each of `tokens` [spans] forward to a place where a span may end.

    That is the end of the token's document or, in a long document, the next multiple of `seq_len` from its start.
    """
    starts, stops = file.documents_at(tokens)
    is_long = stops - starts > LONG_ROWS * seq_len
    next_row_start = tokens + (starts - tokens) % seq_len
    return np.where(is_long, np.minimum(next_row_start, stops), stops)


class Queue:
    """Pieces of documents, laid end to end. `total` and `taken` count tokens."""

    def __init__(self, pieces: list[np.ndarray]) -> None:
        self.total = count_tokens(pieces)
        self.taken = 0
        self._pieces = pieces[::-1]  # reversed, so that pop() gives the next one

    def take(self, tokens: int) -> list[np.ndarray]:
        """Takes that many tokens, or all that are left. The last piece is split if it is too long."""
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
    """The shuffled pieces of a window, in two queues.

    `rows` holds the pieces that fill a row exactly, and `packed` holds the others, which are laid end to end. Keeping
    them apart means that a piece that fills a row is not split over two.
    """

    def __init__(self, pieces: Sequence[np.ndarray], seq_len: int, *seed: int) -> None:
        """Each piece is an array of [tokens + 1] ids."""
        self.seq_len = seq_len
        rows, packed = [], []
        for piece in pieces:
            row_count, extra_tokens = divmod(len(piece) - 1, seq_len)
            # A piece with no extra tokens is a span of a long document, or a block that was packed beforehand.
            if extra_tokens and row_count < LONG_ROWS:
                packed.append(piece)
                continue
            whole_rows, remainder = split_into_rows(piece, seq_len)
            rows += whole_rows
            if extra_tokens:
                packed.append(remainder)
        rows, packed = shuffled(rows, *seed, 0), shuffled(packed, *seed, 1)
        if rows and count_tokens(packed) < seq_len:
            packed.append(rows.pop())  # `packed` must be able to finish a row that the previous window began
        self.rows, self.packed = Queue(rows), Queue(packed)

    def skip(self, row_tokens: int, packed_tokens: int) -> None:
        """Drops the tokens that were taken before a checkpoint."""
        self.rows.take(row_tokens)
        self.packed.take(packed_tokens)

    def take(self, tokens: int) -> list[np.ndarray]:
        """Takes that many tokens, or all that are left. Both queues empty at the same pace."""
        rows, packed = self.rows, self.packed
        rows_are_behind = rows.taken * packed.total < packed.taken * rows.total  # compares the fractions taken
        packed_is_short = packed.total - packed.taken < tokens
        if tokens == self.seq_len and (rows_are_behind or packed_is_short):
            first, second = rows, packed
        else:
            first, second = packed, rows
        missing = tokens - min(tokens, first.total - first.taken)
        return first.take(tokens) + second.take(missing)
