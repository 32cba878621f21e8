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
from llmtrain.data.sharding import TokenRange, cut_files, cut_into_shares, joined, next_busy_epoch, share_of


class Leftover(NamedTuple):
    """A range of a source's tokens that no lane has taken in this epoch."""

    epoch: int
    start: int
    stop: int


class OldLanes(NamedTuple):
    """The settings with which a source has been read so far."""

    source: Source
    cuts: Sequence[int]
    seq_len: int
    seed: int

    @property
    def lane_count(self) -> int:
        return len(self.cuts) - 1

    def leftovers(self, lane: int, position: SourcePosition, last_epoch: int) -> Iterator[Leftover]:
        """The tokens that the lane has yet to take, from `position` to the end of `last_epoch`."""
        for start, stop in joined(self._rest_of_epoch(lane, position)):
            yield Leftover(position.epoch, start, stop)
        epoch = next_busy_epoch(self.cuts, lane, position.epoch + 1)
        while epoch <= last_epoch:
            yield Leftover(epoch, *share_of(self.cuts, lane, epoch))
            epoch = next_busy_epoch(self.cuts, lane, epoch + 1)

    def _rest_of_epoch(self, lane: int, position: SourcePosition) -> Iterator[TokenRange]:
        seed = self.seed, lane, position.epoch
        groups = order.groups(self.source, position.epoch_ranges(self.cuts, lane), self.lane_count, *seed)
        part_starts = dict(zip(self.source.parts, self.source.part_starts, strict=False))
        has_begun_group = position.window or position.row_tokens or position.packed_tokens
        for number in range(position.group, len(groups)):
            group = groups[number]
            if number == position.group and has_begun_group:
                group = self._rest_of_group(group, position, *seed, number)
            for part, ranges in group:
                for start, stop in ranges:
                    yield part_starts[part] + start, part_starts[part] + stop

    def _rest_of_group(self, group: order.Group, position: SourcePosition, *seed: int) -> order.Group:
        """The tokens of a group that come after `position` in the lane's order."""
        # Tokens are numbered here through the group's token files, laid end to end.
        files = [entry.part.open() for entry in group]
        file_starts = list(accumulate((file.tokens for file in files), initial=0))
        offsets = dict(zip(files, file_starts, strict=False))
        windows = order.windows(group, files, self.lane_count, self.seq_len, *seed)
        current_window, *later_windows = windows[position.window :]

        # Replay the current window with the tokens' numbers in place of ids, which shows the tokens that are left.
        numbered_pieces = []
        for span in current_window:
            for start, stop in span.file.piece_ranges(span.start, span.stop):
                numbered_pieces.append(offsets[span.file] + np.arange(start, stop + 1))
        window = order.Window(numbered_pieces, self.seq_len, *seed, position.window)
        window.skip(position.row_tokens, position.packed_tokens)
        remaining_pieces = window.take(window.rows.total + window.packed.total)
        remaining = [(int(piece[0]), int(piece[-1])) for piece in remaining_pieces]
        for spans in later_windows:
            remaining += [(offsets[span.file] + span.start, offsets[span.file] + span.stop) for span in spans]

        rest = [order.PartRanges(entry.part, []) for entry in group]
        for start, stop in remaining:
            number = bisect_right(file_starts, start) - 1
            part, ranges = rest[number]
            ranges.append(part.counted_range(files[number], start - file_starts[number], stop - file_starts[number]))
        return rest


def deal(leftovers: Iterable[Leftover], lane_count: int, seq_len: int) -> list[list[TokenRange]]:
    """Lays the leftovers end to end, and gives each lane an equal share. A token left in two epochs is given twice."""
    by_epoch: dict[int, list[TokenRange]] = defaultdict(list)
    for epoch, start, stop in leftovers:
        by_epoch[epoch].append((start, stop))
    ranges = [tokens for epoch in sorted(by_epoch) for tokens in joined(by_epoch[epoch])]
    if not ranges:
        return [[] for _ in range(lane_count)]
    starts = [start for start, _ in ranges]
    sizes = [stop - start for start, stop in ranges]
    (cuts,) = cut_into_shares([sum(sizes)], lane_count, seq_len)
    shares = []
    for share in cut_files(sizes, cuts):  # each range stands in for a file
        shares.append([(starts[number] + start, starts[number] + stop) for number, start, stop in share])
    return shares
