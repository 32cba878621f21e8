"""Which rows each reader takes. The printed plan and the loader both come from here."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple


class Read(NamedTuple):
    file: int
    start: int
    stop: int


def compute_file_sharding(row_counts: Sequence[int], readers: int) -> list[list[Read]]:
    """Cuts the files, laid end to end, into contiguous shares whose row counts differ by at most one.

    The cuts for n readers are among those for any multiple of n, so a host's share is that of its lanes together.
    """
    total = sum(row_counts)
    shares = []
    file = row = 0
    for reader in range(readers):
        wanted = total * (reader + 1) // readers - total * reader // readers
        share = []
        while wanted:
            if taken := min(wanted, row_counts[file] - row):
                share.append(Read(file, row, row + taken))
                row, wanted = row + taken, wanted - taken
            else:
                file, row = file + 1, 0
        shares.append(share)
    return shares


def cut_into_spans(read: Read, seek_points: Sequence[int] | None, rows: int) -> list[Read]:
    """The parts of a read that can be taken in any order: between seek points, or of `rows` rows if any row is one."""
    file, start, stop = read
    inside = (
        range(start + rows, stop, rows)
        if seek_points is None
        else seek_points[bisect_right(seek_points, start) : bisect_left(seek_points, stop)]
    )
    return [Read(file, first, last) for first, last in pairwise([start, *inside, stop]) if first < last]


def joined_reads(reads: Iterable[Read]) -> list[Read]:
    """The same rows in order, with reads that touch made into one."""
    joined: list[Read] = []
    for read in sorted(reads):
        if joined and (joined[-1].file, joined[-1].stop) == (read.file, read.start):
            read = read._replace(start=joined.pop().start)
        joined.append(read)
    return joined
