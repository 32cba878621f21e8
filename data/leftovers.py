"""Hands the tokens that a source's lanes have not yet taken to other lanes, when the batch, length or seed changes."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from llmtrain.data import order
from llmtrain.data.corpus import Source
from llmtrain.data.lanes import SourcePosition
from llmtrain.data.sharding import (
    TokenRange,
    ceil_div,
    cut_files,
    cut_into_shares,
    joined,
    next_busy_epoch,
    share_of,
)


class Leftover(NamedTuple):
    epoch: int
    start: int
    stop: int


class OldLanes(NamedTuple):
    """How a source has been read so far."""

    source: Source
    cuts: Sequence[int]
    length: int
    seed: int

    def leftovers(self, lane: int, at: SourcePosition, last_epoch: int) -> Iterator[Leftover]:
        """What the lane has yet to take, up to the end of `last_epoch`."""
        yield from (Leftover(at.epoch, *tokens) for tokens in joined(self._rest_of_epoch(lane, at)))
        epoch = at.epoch
        while (epoch := next_busy_epoch(self.cuts, lane, epoch + 1)) <= last_epoch:
            yield Leftover(epoch, *share_of(self.cuts, lane, epoch))

    def _rest_of_epoch(self, lane: int, at: SourcePosition) -> Iterator[TokenRange]:
        seed = self.seed, lane, at.epoch
        groups = order.groups(self.source, at.epoch_ranges(self.cuts, lane), len(self.cuts) - 1, *seed)
        first_token = dict(zip(self.source.parts, self.source.part_starts, strict=False))
        for number, group in enumerate(groups[at.group :], at.group):
            has_begun = number == at.group and (at.window or at.row_tokens or at.packed_tokens)
            for part, ranges in self._rest_of_group(group, at, *seed, number) if has_begun else group:
                yield from ((first_token[part] + start, first_token[part] + stop) for start, stop in ranges)

    def _rest_of_group(self, group: order.Group, at: SourcePosition, *seed: int) -> order.Group:
        """Takes from the lane's window what the lane took, but with each token's place in the group for its id."""
        files = [part.open() for part, _ in group]
        file_starts = list(accumulate((file.tokens for file in files), initial=0))
        offsets = dict(zip(files, file_starts, strict=False))
        current, *later = order.windows(group, files, len(self.cuts) - 1, self.length, *seed)[at.window :]
        places = [
            offsets[span.tokens] + np.arange(start, stop + 1)
            for span in current
            for start, stop in span.tokens.pieces(span.start, span.stop)
        ]
        window = order.Window(places, self.length, *seed, at.window)
        window.skip(at.row_tokens, at.packed_tokens)
        left = [(int(piece[0]), int(piece[-1])) for piece in window.take(window.rows.total + window.packed.total)]
        left += [
            (offsets[span.tokens] + span.start, offsets[span.tokens] + span.stop) for spans in later for span in spans
        ]
        rest: order.Group = [(part, []) for part, _ in group]
        for start, stop in left:
            number = bisect_right(file_starts, start) - 1
            part, ranges = rest[number]
            # The reverse of Part.true_range, for a part whose count was an estimate.
            first, last = (
                ceil_div((token - file_starts[number]) * part.total.tokens, files[number].tokens)
                for token in (start, stop)
            )
            ranges.append((first, last))
        return rest


def deal(leftovers: Iterable[Leftover], lanes: int, length: int) -> list[list[TokenRange]]:
    """An equal and contiguous share for each lane. A token that is left of two epochs is dealt twice."""
    by_epoch: dict[int, list[TokenRange]] = defaultdict(list)
    for epoch, start, stop in leftovers:
        by_epoch[epoch].append((start, stop))
    ranges = [tokens for epoch in sorted(by_epoch) for tokens in joined(by_epoch[epoch])]
    if not ranges:
        return [[] for _ in range(lanes)]
    sizes = [stop - start for start, stop in ranges]
    (cuts,) = cut_into_shares([sum(sizes)], lanes, length)
    shares = cut_files(sizes, cuts)
    return [[(ranges[file][0] + start, ranges[file][0] + stop) for file, start, stop in share] for share in shares]
