"""Counts the rows and tokens of sources before training. The hosts of a job divide the work and exchange the results.

Sources are counted whole up to data.count_limit. In a larger source, some parts are counted and the rest estimated.
"""

import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from llmtrain.data import parts as parts_module
from llmtrain.data.cache import Cache
from llmtrain.data.corpus import Source, counts_by_file
from llmtrain.data.documents import Counts, Encoder, RowError, total
from llmtrain.data.parts import FileExtent, Part, Workers, gather_into_parts
from llmtrain.data.readers.base import Extent, Reader, decompressed_size
from llmtrain.presets.errors import UserError

KEEP_BYTES = 8_000_000_000  # a larger source is tokenized as it is read, even if it is counted
MOST_PARTS = 1 << 16  # a larger source gets larger parts, so that the table of them stays small
SAMPLED_PARTS, FEWEST_SAMPLED_PARTS, SAMPLED_BYTES = 128, 4, 1 << 30
METADATA_THREADS = 16


class Team(Protocol):
    """The hosts of a job."""

    index: int
    count: int

    def gather(self, value: Any = None) -> dict[int, Any]:
        """Exchanges values as JSON, and returns by host each that is not None. Tuples arrive as lists."""


class Alone:
    """The Team of a job with one host."""

    index, count = 0, 1

    def gather(self, value: Any = None) -> dict[int, Any]:
        return {0: value}


class Progress(NamedTuple):
    """How far this host has come with the parts that it counts."""

    done_parts: int
    parts: int
    tokens: int


@dataclass(frozen=True)
class Indexing:
    """Who counts the data, and where progress is reported."""

    team: Team = field(default_factory=Alone)
    report: Callable[[Progress], None] = lambda progress: None  # called from any thread


class Wanted(NamedTuple):
    """A source that has yet to be indexed."""

    name: str
    files: Sequence[Reader]
    weight: float
    counted: bool  # True to count every part, False to estimate from a sample


def size_of(files: Sequence[Reader]) -> int:
    """The files' size in bytes, decompressed, which is what data.count_limit measures."""
    return sum(decompressed_size(reader.file) for reader in files)


def index_sources(wanted: Sequence[Wanted], encoder: Encoder, cache: Cache, indexing: Indexing) -> list[Source]:
    """Divides the sources into parts and counts them. Every host must make this call, with the same sources."""
    team = indexing.team
    _check_same_files(wanted, encoder, team)
    listed = _list_extents(wanted, team)
    parts = [_make_parts(source, files, encoder, cache) for source, files in zip(wanted, listed, strict=True)]
    to_count = [
        source_parts if source.counted else _sample(source_parts)
        for source, source_parts in zip(wanted, parts, strict=True)
    ]
    try:
        _count(to_count, indexing)
        for counted in filter(None, to_count):
            largest = max(counted, key=lambda part: part.total.largest_id)
            largest.check_vocabulary(largest.counts)
    except RowError as error:
        if error.in_first_row:
            raise
        raise UserError(
            f"{error}\nOr set data.skip_bad_rows=true, which leaves out such rows; a run that has begun can only "
            "go on that way."
        ) from None
    cache.prune()

    sources = []
    for source, files, source_parts, counted_parts in zip(wanted, listed, parts, to_count, strict=True):
        if source.counted:
            checksums = [counts.checksum for counts in counts_by_file(len(files), source_parts)]
        else:
            checksums = [file.checksum for file in files]
            _estimate(source_parts, checksums, encoder)
        is_stated = all(_stated_tokens(each, encoder) is not None for part in source_parts for each in part.extents)
        exact = len(counted_parts) == len(source_parts) or is_stated
        sources.append(
            Source(source.name, tuple(source.files), source_parts, source.weight, source.counted, exact, checksums)
        )
    return sources


def _check_same_files(wanted: Sequence[Wanted], encoder: Encoder, team: Team) -> None:
    listing = []
    for source in wanted:
        listing.append([(reader.file.basename, reader.file.size) for reader in source.files])
    by_host = team.gather([zlib.crc32(repr(listing).encode()), encoder.fingerprint])
    first_files, first_tokenizer = by_host[0]
    for host, (files, tokenizer) in by_host.items():
        if files != first_files:
            raise _different_job(host, "data.path or data.eval_path: the files differ in number, name or size")
        if tokenizer != first_tokenizer:
            raise _different_job(host, "data.tokenizer: it holds another tokenizer")


def _different_job(host: int, difference: str) -> UserError:
    return UserError(
        f"Host {host} would train a different job from the others. Give every host the same data:\n  {difference}"
    )


class _FileToList(NamedTuple):
    reader: Reader
    extent_bytes: int
    counted: bool


class _Listed(NamedTuple):
    """What a file's metadata says."""

    extents: list[Extent]
    checksum: int  # from Reader.checksum; 0 for a file that is going to be read whole


def _list_file(file: _FileToList) -> _Listed:
    return _Listed(file.reader.extents(file.extent_bytes), 0 if file.counted else file.reader.checksum())


def _list_extents(wanted: Sequence[Wanted], team: Team) -> list[list[_Listed]]:
    """Lists each file of each source. The hosts take the files in turn, so only one reads a file's metadata."""
    files = []
    for source in wanted:
        extent_bytes = max(parts_module.PART_BYTES, size_of(source.files) // MOST_PARTS)
        files += [_FileToList(reader, extent_bytes, source.counted) for reader in source.files]

    host_files = files[team.index :: team.count]
    is_remote = any(not file.reader.file.is_local for file in host_files)
    pool = ThreadPoolExecutor(METADATA_THREADS)
    try:  # threads help only where a read waits for a network
        host_listed = pool.map(_list_file, host_files) if is_remote else map(_list_file, host_files)
        by_host = team.gather(list(host_listed))
    finally:
        pool.shutdown(cancel_futures=True)

    listed = []
    for number in range(len(files)):
        index_on_host, host = divmod(number, team.count)
        extents, checksum = by_host[host][index_on_host]
        listed.append(_Listed([Extent(*extent) for extent in extents], checksum))
    source_starts = accumulate((len(source.files) for source in wanted), initial=0)
    return [listed[start:stop] for start, stop in pairwise(source_starts)]


def _make_parts(source: Wanted, files: list[_Listed], encoder: Encoder, cache: Cache) -> list[Part]:
    extents = []
    for number, (reader, listed) in enumerate(zip(source.files, files, strict=True)):
        extents += [FileExtent(number, reader, extent) for extent in listed.extents]
    keep = source.counted and size_of(source.files) <= KEEP_BYTES
    return [Part(part_extents, encoder, cache, keep) for part_extents in gather_into_parts(extents)]


def _by_format(parts: list[Part]) -> list[list[Part]]:
    """Sorts parts by format and compression. Each is sampled separately, since their tokens per byte differ."""
    by_format: dict[tuple[str, str | None], list[Part]] = defaultdict(list)
    for part in parts:
        reader = part.extents[0].reader
        by_format[reader.format, reader.file.codec].append(part)
    return list(by_format.values())


def _sample(parts: list[Part]) -> list[Part]:
    """Picks the parts to count, evenly spaced by bytes."""
    sample: list[Part] = []
    for same_format in _by_format(parts):
        ends = np.cumsum([part.size for part in same_format])
        total_bytes = int(ends[-1])
        affordable = SAMPLED_BYTES * len(same_format) // max(total_bytes, 1)
        count = min(max(affordable, FEWEST_SAMPLED_PARTS), SAMPLED_PARTS)
        sampled_offsets = (np.arange(count) + 0.5) * total_bytes / count
        sample += [same_format[number] for number in np.unique(ends.searchsorted(sampled_offsets))]
    for part in sample:
        part.keep = True  # it may be a huge file that cannot seek, which should not be read twice
    return sample


def _parts_of_host(parts: list[Part], team: Team) -> list[int]:
    """The indexes of the parts that overlap this host's equal fraction of the bytes, which it will mostly train on.

    Two hosts both count a part that lies across their border, which reveals whether their copies of the data differ.
    """
    bounds = list(accumulate((part.size + 1 for part in parts), initial=0))
    # Both sides of each comparison are multiplied by the number of hosts, to stay in whole numbers.
    host_start, host_stop = team.index * bounds[-1], (team.index + 1) * bounds[-1]
    return [
        number
        for number, (start, stop) in enumerate(pairwise(bounds))
        if start * team.count < host_stop and stop * team.count > host_start
    ]


def _count(sources: list[list[Part]], indexing: Indexing) -> None:
    """Counts this host's parts, then fills in every part's counts from the results of all hosts."""
    host_parts = []
    for source, parts in enumerate(sources):
        host_parts += [(source, number) for number in _parts_of_host(parts, indexing.team)]
    progress = _ProgressCounter(len(host_parts), indexing.report)
    with closing(Workers(lambda tokens: progress.add(tokens=tokens))) as workers:
        counting = {workers.submit(sources[source][number].count): (source, number) for source, number in host_parts}
        for future in as_completed(counting):
            if future.exception():
                break  # the results below are taken in order, so the error raised is the first in the data
            progress.add(parts=1)
        results = [(source, number, future.result()) for future, (source, number) in counting.items()]
    for host, host_results in indexing.team.gather(results).items():
        for source, number, count_fields in host_results:
            part = sources[source][number]
            counts = [Counts(*fields) for fields in count_fields]
            # The part already has counts only if an earlier host counted it too.
            for each, earlier, later in zip(part.extents, part.counts, counts, strict=False):
                if earlier != later:
                    raise _different_job(host, f"data.path: {each.reader.file.basename} has other rows there")
            part.counts = counts


class _ProgressCounter:
    def __init__(self, parts: int, report: Callable[[Progress], None]) -> None:
        self._progress, self._report, self._lock = Progress(0, parts, 0), report, threading.Lock()

    def add(self, parts: int = 0, tokens: int = 0) -> None:
        with self._lock:
            before = self._progress
            self._progress = Progress(before.done_parts + parts, before.parts, before.tokens + tokens)
            self._report(self._progress)


def _stated_tokens(each: FileExtent, encoder: Encoder) -> int | None:
    """The extent's tokens according to its file's metadata. Adding marks would make that number wrong."""
    return None if encoder.mark_ids else each.extent.tokens


def _estimate(parts: list[Part], checksums: list[int], encoder: Encoder) -> None:
    """Estimates each uncounted part from its size, with counts per byte interpolated between the sampled parts."""
    for same_format in _by_format(parts):
        sizes = np.array([max(part.size, 1) for part in same_format])
        middles = np.cumsum(sizes) - sizes / 2
        sampled = [number for number, part in enumerate(same_format) if part.counts]
        sampled_counts = np.array([total(same_format[number].counts) for number in sampled])  # [sampled, fields]
        sampled_rates = sampled_counts / sizes[sampled, None]
        rates = np.stack([np.interp(middles, middles[sampled], column) for column in sampled_rates.T], axis=1)
        for part, part_rates in zip(same_format, rates, strict=True):
            part.file_checksums = [checksums[each.file] for each in part.extents]
            if not part.counts:
                part.counts = [_estimated_counts(each, part_rates, encoder) for each in part.extents]


def _estimated_counts(each: FileExtent, rates: np.ndarray, encoder: Encoder) -> Counts:
    """`rates` [fields] is each field of Counts per byte. A number that the file states overrides the estimate."""
    estimate = Counts(*np.rint(rates * each.extent.size).astype(int).tolist())
    rows = each.extent.rows
    if rows is None:
        rows = max(estimate.rows, 1) if each.extent.start == 0 else estimate.rows
    tokens = _stated_tokens(each, encoder)
    if tokens is None:
        tokens = max(estimate.tokens, 1)  # a part without a token would never be read
    return estimate._replace(rows=rows, tokens=tokens, largest_id=0, checksum=0)
