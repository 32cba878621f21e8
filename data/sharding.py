"""Divides each source's tokens into shares, one for each lane.

A *share* is a contiguous range of a source's tokens, and a *cut* is the token at which a share begins. The printed
plan, the run's length and the loader all get their shares from here.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from llmtrain.presets.arithmetic import ceil_div

# For each source, the token at which each share begins, followed by the source's number of tokens.
Cuts = list[list[int]]
TokenRange = tuple[int, int]  # (start, stop)


class FileRange(NamedTuple):
    file: int
    start: int
    stop: int


def cut_into_shares(source_tokens: Sequence[int], lane_count: int, seq_len: int) -> Cuts:
    """Cuts each source into shares of whole rows, so that the lanes' totals over all sources are equal within a row.

    Imagine the rows of all sources in one list, sorted by the fraction of its source that lies before each row. A
    lane's cuts end the shortest prefix of that list that holds enough tokens for all the lanes before it.
    """
    if not source_tokens:
        return []

    def even_cuts(tokens: int) -> np.ndarray:
        return np.array([ceil_div(tokens * lane, lane_count) for lane in range(lane_count + 1)])

    sizes = np.array(source_tokens)[:, None]  # [sources, 1]
    tokens_needed = even_cuts(sum(source_tokens))  # [lanes + 1]
    rounded_up = [(even_cuts(tokens) + seq_len - 1) // seq_len * seq_len for tokens in source_tokens]
    cuts = np.minimum(rounded_up, sizes)  # [sources, lanes + 1]
    lanes = np.arange(lane_count + 1)
    # Every source was rounded up, so drop the last row of each prefix for as long as the rest holds enough tokens.
    while True:
        last_row_starts = (cuts - 1) // seq_len * seq_len
        last_source = np.where(cuts > 0, last_row_starts / sizes, -1).argmax(axis=0)  # [lanes + 1]
        last_row_start = last_row_starts[last_source, lanes]
        last_row_tokens = cuts[last_source, lanes] - last_row_start
        can_drop = cuts.sum(axis=0) - last_row_tokens >= tokens_needed
        if not can_drop.any():
            return cuts.tolist()
        cuts[last_source[can_drop], lanes[can_drop]] = last_row_start[can_drop]


def share_of(cuts: Sequence[int], lane: int, epoch: int) -> TokenRange:
    """The tokens that a lane takes in an epoch.

    Each epoch, every lane moves on to the next share. This evens out the rounding of the shares, and gives work to a
    lane whose first share is empty.
    """
    share = (lane + epoch) % (len(cuts) - 1)
    return cuts[share], cuts[share + 1]


def next_busy_epoch(cuts: Sequence[int], lane: int, epoch: int) -> int:
    """The first epoch, from `epoch` on, in which the lane's share is not empty."""
    lane_count = len(cuts) - 1
    share = (lane + epoch) % lane_count
    # Empty shares repeat a cut, so the last of several equal cuts begins a share that has tokens.
    if cuts[share] == cuts[-1]:  # all later shares are empty too, so the lane wraps around
        busy_share = lane_count + bisect_right(cuts, 0) - 1
    else:
        busy_share = bisect_right(cuts, cuts[share]) - 1
    return epoch + busy_share - share


def tokens_by_lane(cuts: Sequence[int], epochs: int) -> np.ndarray:
    """How many tokens each lane takes from a source in its first `epochs`, as an array of [lanes]."""
    lane_count, tokens = len(cuts) - 1, cuts[-1]
    # In `lane_count` epochs a lane takes every share once. The remaining epochs take consecutive shares, which may
    # wrap around, so the cuts are laid out twice. They stay Python integers, which cannot overflow.
    full_passes, extra_shares = divmod(epochs, lane_count)
    cuts_twice = np.array([*cuts, *(tokens + cut for cut in cuts[1:])], object)
    starts, stops = cuts_twice[:lane_count], cuts_twice[extra_shares : extra_shares + lane_count]
    return full_passes * tokens + stops - starts


def steps_for_epochs(cuts: Cuts, epochs: int, seq_len: int) -> int:
    """The number of steps until the last lane has finished its `epochs`."""
    lane_tokens = sum(tokens_by_lane(source_cuts, epochs) for source_cuts in cuts)
    return ceil_div(int(np.max(lane_tokens)), seq_len)


def joined(ranges: Iterable[TokenRange]) -> list[TokenRange]:
    """Sorts the ranges, drops the empty ones, and merges each with the next if the two touch."""
    result: list[TokenRange] = []
    previous_stop = None
    for start, stop in sorted(ranges):
        if start >= stop:
            continue
        if start == previous_stop:
            start, _ = result.pop()
        result.append((start, stop))
        previous_stop = stop
    return result


def compute_file_sharding(sizes: Sequence[int], readers: int) -> list[list[FileRange]]:
    """Lays files of these sizes end to end, and gives each reader a contiguous range, equal to within one item."""
    total = sum(sizes)
    return cut_files(sizes, [total * reader // readers for reader in range(readers + 1)])


def cut_files(sizes: Sequence[int], cuts: Sequence[int]) -> list[list[FileRange]]:
    """Lays files of these sizes end to end, and lists the ranges of files between each cut and the next."""
    between_cuts = []
    file = start = 0
    for cut, next_cut in pairwise(cuts):
        missing, file_ranges = next_cut - cut, []
        while missing:
            taken = min(missing, sizes[file] - start)
            if taken:
                file_ranges.append(FileRange(file, start, start + taken))
                start += taken
                missing -= taken
            else:
                file, start = file + 1, 0
        between_cuts.append(file_ranges)
    return between_cuts
