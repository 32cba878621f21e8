"""A corpus is one or more weighted sources. A source is a list of files, which is counted part by part.

A source's tokens are numbered from 0, through its files in order. Shares, cuts and positions all use those numbers. In
this module a row is a row of a file: one document.
"""

import posixpath
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from llmtrain.data.documents import Counts, total
from llmtrain.data.parts import Part
from llmtrain.data.readers.base import Reader

SLOW_START_TOKENS = 2_000_000_000  # about a minute on two cores
END_OF_SOURCE = "the end of a source"


class Read(NamedTuple):
    """What a share holds of one file. Rows and tokens are counted from the file's start."""

    file: str
    start: int  # the first row that begins in the share
    stop: int  # one past the last such row
    first_token: int
    tokens: int


@dataclass(frozen=True)
class Source:
    """Files that are read as one stream of tokens, with one weight in the mixture."""

    name: str
    files: tuple[Reader, ...]
    parts: list[Part]
    weight: float
    counted: bool  # False if the counts are estimates from a sample of the parts
    exact: bool  # True if `tokens` is exact, because every part was counted or the files state their tokens
    file_checksums: list[int]

    @cached_property
    def counts(self) -> Counts:
        return total(part.total for part in self.parts)

    @property
    def rows(self) -> int:
        return self.counts.rows

    @property
    def tokens(self) -> int:
        return self.counts.tokens

    @property
    def holds_ids(self) -> bool:
        return self.counts.id_rows > 0

    @cached_property
    def file_counts(self) -> list[Counts]:
        return counts_by_file(len(self.files), self.parts)

    @cached_property
    def part_starts(self) -> list[int]:
        """The first token of each part, followed by the number of tokens."""
        return list(accumulate((part.total.tokens for part in self.parts), initial=0))

    def parts_between(self, start: int, stop: int) -> Iterator[tuple[Part, int, int]]:
        """Yields (part, start, stop) for each part that holds some of these tokens, counted from the part's start."""
        for number in range(bisect_right(self.part_starts, start) - 1, bisect_left(self.part_starts, stop)):
            part_start, part_stop = self.part_starts[number], self.part_starts[number + 1]
            overlap_start, overlap_stop = max(start, part_start), min(stop, part_stop)
            if overlap_start < overlap_stop:
                yield self.parts[number], overlap_start - part_start, overlap_stop - part_start

    def rows_before(self, token: int) -> int:
        """How many rows begin before this token; an estimate, if the source was not counted."""
        if token <= 0:
            return 0
        if token >= self.tokens:
            return self.rows
        number = bisect_left(self.part_starts, token) - 1
        part, within = self.parts[number], token - self.part_starts[number]
        if not self.counted:
            return self._part_rows[number] + part.total.rows * within // part.total.tokens
        file = part.open()
        documents = int(file.starts.searchsorted(within))
        if file.continues:  # the first document's row began in an earlier part
            documents -= 1
        return self._part_rows[number] + documents

    def first_tokens(self, rows: list[int]) -> list[int]:
        """The token at which each of these rows begins, in a source that was counted."""
        found = []
        for row in rows:
            if row >= self.rows:
                found.append(self.tokens)
                continue
            number = bisect_right(self._part_rows, row) - 1
            file = self.parts[number].open()
            document = row - self._part_rows[number]
            if file.continues:  # the first document's row began in an earlier part
                document += 1
            found.append(self.part_starts[number] + int(file.starts[document]))
        return found

    def reads(self, start: int, stop: int) -> list[Read]:
        """Describes the share from token `start` to `stop`, file by file."""
        if start >= stop:
            return []
        start_row, stop_row = self.rows_before(start), self.rows_before(stop)
        first_file = max(bisect_left(self._file_tokens, start) - 1, 0)
        stop_file = min(bisect_right(self._file_tokens, stop), len(self.files))
        reads = []
        for number in range(first_file, stop_file):
            counts = self.file_counts[number]
            rows = _within_file(start_row, stop_row, self.file_rows[number], counts.rows)
            tokens = _within_file(start, stop, self._file_tokens[number], counts.tokens)
            if rows or tokens:
                reads.append(Read(self.files[number].name, rows.start, rows.stop, tokens.start, len(tokens)))
        return reads

    @cached_property
    def file_rows(self) -> list[int]:
        """The first row of each file, followed by the number of rows."""
        return list(accumulate((counts.rows for counts in self.file_counts), initial=0))

    @cached_property
    def _file_tokens(self) -> list[int]:
        return list(accumulate((counts.tokens for counts in self.file_counts), initial=0))

    @cached_property
    def _part_rows(self) -> list[int]:
        return list(accumulate((part.total.rows for part in self.parts), initial=0))

    def slow_start(self, lanes: int) -> str | None:
        """A warning if a host with that many `lanes` would start slowly. Each lane first tokenizes a whole part."""
        waiting = sorted((part.total.tokens for part in self.parts if not part.keep), reverse=True)[:lanes]
        if sum(waiting) < SLOW_START_TOKENS:
            return None
        return (
            f"{self.name} has large files or row groups that cannot seek. At each start, a host may tokenize "
            f"{sum(waiting):,} tokens before its first step, and data.cache_dir needs room for up to "
            f"{8 * sum(waiting) / 1e9:,.0f} GB. Plain JSONL, or Parquet in row groups of 1,000, starts at once."
        )

    def fingerprint(self) -> list[str]:
        """Describes everything that a stored position depends on. Moving the files to another folder keeps it."""
        lines = []
        for file, counts, checksum in zip(self.files, self.file_counts, self.file_checksums, strict=True):
            size = f"{counts.rows} rows" if self.counted else f"{file.file.size} bytes, beyond data.count_limit"
            lines.append(f"{posixpath.basename(file.name)} ({size}, checksum {checksum:08x})")
        layout = zlib.crc32(repr(self.part_starts).encode())
        return [*lines, f"{END_OF_SOURCE} of {self.tokens} tokens in {len(self.parts)} parts, cut as {layout:08x}"]


def _within_file(start: int, stop: int, file_start: int, file_size: int) -> range:
    """Clips a range of a source's rows or tokens to one file, and counts it from the file's start."""
    return range(min(max(start - file_start, 0), file_size), min(max(stop - file_start, 0), file_size))


def split_fingerprint(lines: list[str]) -> list[list[str]]:
    """Splits a corpus's fingerprint into the fingerprints of its sources."""
    ends = [number + 1 for number, line in enumerate(lines) if line.startswith(END_OF_SOURCE)]
    return [lines[start:stop] for start, stop in pairwise([0, *ends])]


def counts_by_file(files: int, parts: list[Part]) -> list[Counts]:
    by_file: list[list[Counts]] = [[] for _ in range(files)]
    for part in parts:
        for each, counts in zip(part.extents, part.counts, strict=True):
            by_file[each.file].append(counts)
    return [counts[0] if len(counts) == 1 else total(counts) for counts in by_file]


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
    def tokens(self) -> int:
        return sum(source.tokens for source in self.sources)

    @property
    def exact(self) -> bool:
        return all(source.exact for source in self.sources)

    @property
    def holds_ids(self) -> bool:
        return any(source.holds_ids for source in self.sources)

    @property
    def format(self) -> str:
        return "+".join(sorted({file.format for file in self.files}))

    def fingerprint(self) -> list[str]:
        return [line for source in self.sources for line in source.fingerprint()]
