"""Which tokens each lane takes. The printed plan, the run's length and the loader all come from here."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# For each source, the token at which each lane's share begins, then the total.
Cuts = list[list[int]]
TokenRange = tuple[int, int]


class FileRange(NamedTuple):
    file: int
    start: int
    stop: int


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def cut_into_shares(source_tokens: Sequence[int], lanes: int, length: int) -> Cuts:
    """Contiguous shares of each source, in whole rows of `length` tokens, whose sums are equal to within a row.

    Think of all sources' rows in one line, sorted by how far into its source each one begins. A cut is the shortest
    start of that line that holds the tokens of the lanes before it.
    """
    if not source_tokens:
        return []

    def even_cuts(tokens: int) -> np.ndarray:
        return np.array([ceil_div(tokens * lane, lanes) for lane in range(lanes + 1)])

    tokens, wanted, every_cut = np.array(source_tokens)[:, None], even_cuts(sum(source_tokens)), np.arange(lanes + 1)
    cuts = np.minimum([(even_cuts(each) + length - 1) // length * length for each in source_tokens], tokens)
    while True:  # each source was rounded up, so take back the line's last row wherever the rest is enough
        last_row = (cuts - 1) // length * length
        source = np.where(cuts > 0, last_row / tokens, -1).argmax(0)
        spare = cuts.sum(0) - (cuts - last_row)[source, every_cut] >= wanted
        if not spare.any():
            return cuts.tolist()
        cuts[source[spare], every_cut[spare]] = last_row[source, every_cut][spare]


def share_of(cuts: Sequence[int], lane: int, epoch: int) -> TokenRange:
    """Moving on by one share each epoch evens out their rounding, and gives work to a lane whose share is empty."""
    share = (lane + epoch) % (len(cuts) - 1)
    return cuts[share], cuts[share + 1]


def next_busy_epoch(cuts: Sequence[int], lane: int, epoch: int) -> int:
    """The first from `epoch` on in which the lane's share is not empty."""
    lanes = len(cuts) - 1
    share = (lane + epoch) % lanes
    if cuts[share] == cuts[-1]:
        return epoch + lanes - share + bisect_right(cuts, 0) - 1
    return epoch + bisect_right(cuts, cuts[share]) - 1 - share


def tokens_by_lane(cuts: Sequence[int], epochs: int) -> np.ndarray:
    """What each lane takes of a source in its first `epochs`."""
    lanes, tokens = len(cuts) - 1, cuts[-1]
    twice = np.array([*cuts, *(tokens + cut for cut in cuts[1:])], object)  # Python's integers cannot overflow
    rounds, shares = divmod(epochs, lanes)
    return rounds * tokens + twice[shares : shares + lanes] - twice[:lanes]


def steps_for_epochs(cuts: Cuts, epochs: int, length: int) -> int:
    """Until the last lane ends."""
    return ceil_div(int(np.max(sum(tokens_by_lane(own, epochs) for own in cuts))), length)


def joined(ranges: Iterable[TokenRange]) -> list[TokenRange]:
    """The same tokens in order, with ranges that touch made into one."""
    result: list[TokenRange] = []
    for start, stop in sorted(ranges):
        if start < stop:
            result.append((result.pop()[0] if result and result[-1][1] == start else start, stop))
    return result


def compute_file_sharding(sizes: Sequence[int], readers: int) -> list[list[FileRange]]:
    """Cuts files of these sizes, laid end to end, into contiguous shares that differ by at most one."""
    total = sum(sizes)
    return cut_files(sizes, [total * reader // readers for reader in range(readers + 1)])


def cut_files(sizes: Sequence[int], cuts: Sequence[int]) -> list[list[FileRange]]:
    """What lies between each two `cuts` of files that are laid end to end."""
    shares = []
    file = start = 0
    for first, last in pairwise(cuts):
        wanted, share = last - first, []
        while wanted:
            if taken := min(wanted, sizes[file] - start):
                share.append(FileRange(file, start, start + taken))
                start, wanted = start + taken, wanted - taken
            else:
                file, start = file + 1, 0
        shares.append(share)
    return shares
