"""A data set: one or more weighted sources, each a list of open files."""

import posixpath
import random
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import MemoryReader, Reader, Row
from llmtrain.data.readers.formats import open_reader
from llmtrain.data.sharding import Read, compute_file_sharding
from llmtrain.presets.errors import UserError

SLOW_SKIP_BYTES = 64 << 20


@dataclass(frozen=True)
class Source:
    files: tuple[Reader, ...]
    weight: float = 1.0

    @cached_property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @cached_property
    def block_rows(self) -> int:
        """How many rows are held and shuffled together: a power of two that holds 1 to 2 MiB."""
        rows = (2 << 20) * self.rows // max(sum(file.row_bytes for file in self.files), 1)
        return 1 << min(max(rows.bit_length() - 1, 0), 12)

    @property
    def first_file(self) -> Reader:
        return next(file for file in self.files if file.rows)

    @cached_property
    def holds_ids(self) -> bool:
        """Reading the first rows also shows a wrong column now, not after the compile."""
        values = (row.value for row in islice(self.in_order(), 10_000) if row.value is not None)
        return isinstance(next(values, None), np.ndarray)

    def shares(self, readers: int) -> list[list[Read]]:
        return compute_file_sharding([file.rows for file in self.files], readers)

    def in_order(self) -> Iterator[Row]:
        return (row for file in self.files if file.rows for row in file.stream(0, file.rows))

    def slow_layout(self, hosts: int, lanes: int) -> str | None:
        """What makes a host read more of others' rows than of its own, or a lane pass over much to reach its share."""
        for readers in (hosts, lanes):
            for share in filter(None, self.shares(readers)):
                file, start = self.files[share[0].file], share[0].start
                skipped = start - file.seek_points[bisect_right(file.seek_points, start) - 1] if file.seek_points else 0
                wasteful = readers == hosts and skipped >= self.rows // hosts > 0
                if wasteful or skipped * file.row_bytes > SLOW_SKIP_BYTES * file.rows:
                    return (
                        f"Slow to start: {file.name} makes a reader pass over {skipped:,} rows, as {file.seek_advice}."
                    )
        return None


@dataclass(frozen=True)
class Corpus:
    sources: tuple[Source, ...]

    @property
    def files(self) -> list[Reader]:
        return [file for source in self.sources for file in source.files]

    @property
    def rows(self) -> int:
        return sum(source.rows for source in self.sources)

    @property
    def holds_ids(self) -> bool:
        return any(source.holds_ids for source in self.sources)

    @property
    def format(self) -> str:
        return "+".join(sorted({file.format for file in self.files}))

    def reads(self, hosts: int) -> list[list[Read]]:
        """Each host's share of every source, with files numbered as in `files`."""
        by_host: list[list[Read]] = [[] for _ in range(hosts)]
        first = 0
        for source in self.sources:
            for reads, share in zip(by_host, source.shares(hosts), strict=True):
                reads += [read._replace(file=first + read.file) for read in share]
            first += len(source.files)
        return by_host

    def fingerprint(self) -> list[str]:
        """All that a stored position depends on. Moving the files to another folder keeps it."""
        lines = []
        for source in self.sources:
            for file in source.files:
                spans = f", in {len(file.seek_points)} spans" if file.seek_points else ""
                lines.append(f"{posixpath.basename(file.name)} ({file.rows} rows{spans}, checksum {file.checksum:08x})")
            lines.append(f"the end of a source, read in blocks of {source.block_rows} rows")
        return lines


def open_source(files: Sequence[DataFile], column: str, cache_dir: str | None, weight: float = 1.0) -> Source:
    pool = ThreadPoolExecutor(8)
    try:
        # In an order of this host's own, so that hosts which share a cache index different files at the same time.
        opening = {file: pool.submit(open_reader, file, column, cache_dir) for file in random.sample(files, len(files))}
        source = Source(tuple(opening[file].result() for file in files), weight)
    finally:
        pool.shutdown(cancel_futures=True)
    if not source.rows:
        raise UserError(f"There are no rows in {', '.join(file.name for file in files[:3])}. Give data with text.")
    return source


def in_memory(name: str, texts: Sequence[str]) -> Corpus:
    return Corpus((Source((MemoryReader(name, texts),)),))
