"""Which rows each reader takes. The printed plan and the loader both come from here."""

from collections.abc import Sequence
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


def cut_into_blocks(share: Sequence[Read], rows: int) -> list[Read]:
    return [
        Read(file, first, min(first + rows, stop)) for file, start, stop in share for first in range(start, stop, rows)
    ]
