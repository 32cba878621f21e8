"""Counts the rows and tokens of sources before training. The hosts of a job divide the work, and swap the results.

Sources are counted whole up to data.count_limit. Of a larger one, some parts are counted and the rest estimated.
"""

import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
from llmtrain.data.parts import FileExtent, Part, Workers, group_into_parts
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

    def gather(self, value: Any = None) -> dict[int, Any]: ...


class Alone:
    index, count = 0, 1

    def gather(self, value: Any = None) -> dict[int, Any]:
        return {0: value}


class Progress(NamedTuple):
    """Of this host's share of the counting."""

    done_parts: int
    parts: int
    tokens: int


@dataclass(frozen=True)
class Indexing:
    team: Team = field(default_factory=Alone)
    report: Callable[[Progress], None] = lambda progress: None  # called from any thread


class Wanted(NamedTuple):
    name: str
    files: Sequence[Reader]
    weight: float
    counted: bool


def size_of(files: Sequence[Reader]) -> int:
    """In bytes, as data.count_limit takes it."""
    return sum(decompressed_size(reader.file) for reader in files)


def index_sources(wanted: Sequence[Wanted], encoder: Encoder, cache: Cache, indexing: Indexing) -> list[Source]:
    """Every host makes this call, with the same sources."""
    team = indexing.team
    _check_same_files(wanted, encoder, team)
    listed = _list_extents(wanted, team)
    parts = [_make_parts(source, files, encoder, cache) for source, files in zip(wanted, listed, strict=True)]
    to_count = [own if source.counted else _sample(own) for source, own in zip(wanted, parts, strict=True)]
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
    for source, files, own, counted in zip(wanted, listed, parts, to_count, strict=True):
        if source.counted:
            checksums = [counts.checksum for counts in counts_by_file(len(files), own)]
        else:
            checksums = [file.checksum for file in files]
            _estimate(own, checksums, encoder)
        is_stated = all(_stated_tokens(each, encoder) is not None for part in own for each in part.extents)
        exact = len(counted) == len(own) or is_stated
        sources.append(Source(source.name, tuple(source.files), own, source.weight, source.counted, exact, checksums))
    return sources


def _check_same_files(wanted: Sequence[Wanted], encoder: Encoder, team: Team) -> None:
    listing = [[(reader.file.basename, reader.file.size) for reader in source.files] for source in wanted]
    digests = team.gather([zlib.crc32(repr(listing).encode()), encoder.fingerprint])
    for host, (files, tokenizer) in digests.items():
        if files != digests[0][0]:
            raise _different_job(host, "data.path or data.eval_path: the files differ in number, name or size")
        if tokenizer != digests[0][1]:
            raise _different_job(host, "data.tokenizer: it holds another tokenizer")


def _different_job(host: int, difference: str) -> UserError:
    return UserError(
        f"Host {host} would train a different job from the others. Give every host the same data:\n  {difference}"
    )


class _Listed(NamedTuple):
    extents: list[Extent]
    checksum: int  # of samples; 0 for a file that is going to be read whole


def _list_extents(wanted: Sequence[Wanted], team: Team) -> list[list[_Listed]]:
    """For each file of each source. Only one host reads a file's metadata."""
    part_bytes = [max(parts_module.PART_BYTES, size_of(source.files) // MOST_PARTS) for source in wanted]
    files = [
        (reader, size, source.counted)
        for source, size in zip(wanted, part_bytes, strict=True)
        for reader in source.files
    ]

    def describe(reader: Reader, size: int, counted: bool) -> _Listed:
        return _Listed(reader.extents(size), 0 if counted else reader.checksum())

    own = files[team.index :: team.count]
    pool = ThreadPoolExecutor(METADATA_THREADS)
    try:  # threads pay only where a read waits for a network
        is_remote = any(not reader.file.is_local for reader, *_ in own)
        by_host = team.gather(list((pool.map if is_remote else map)(lambda file: describe(*file), own)))
    finally:
        pool.shutdown(cancel_futures=True)
    listed = [by_host[number % team.count][number // team.count] for number in range(len(files))]
    listed = [_Listed([Extent(*extent) for extent in extents], checksum) for extents, checksum in listed]
    firsts = accumulate((len(source.files) for source in wanted), initial=0)
    return [listed[first:last] for first, last in pairwise(firsts)]


def _make_parts(source: Wanted, files: list[_Listed], encoder: Encoder, cache: Cache) -> list[Part]:
    extents = (
        FileExtent(number, reader, extent)
        for number, (reader, listed) in enumerate(zip(source.files, files, strict=True))
        for extent in listed.extents
    )
    keep = source.counted and size_of(source.files) <= KEEP_BYTES
    return [Part(group, encoder, cache, keep) for group in group_into_parts(extents)]


def _by_kind(parts: list[Part]) -> Iterator[list[Part]]:
    """A byte holds other amounts of text in each format, so each has samples of its own."""
    kinds: dict[tuple[str, str | None], list[Part]] = defaultdict(list)
    for part in parts:
        reader = part.extents[0].reader
        kinds[reader.format, reader.file.codec].append(part)
    return iter(kinds.values())


def _sample(parts: list[Part]) -> list[Part]:
    """Evenly spaced by bytes."""
    sample: list[Part] = []
    for alike in _by_kind(parts):
        ends = np.cumsum([part.size for part in alike])
        count = min(max(SAMPLED_BYTES * len(alike) // max(int(ends[-1]), 1), FEWEST_SAMPLED_PARTS), SAMPLED_PARTS)
        sample += [
            alike[number] for number in np.unique(ends.searchsorted((np.arange(count) + 0.5) * ends[-1] / count))
        ]
    for part in sample:
        part.keep = True  # it may be a huge file that cannot seek, which should not be read twice
    return sample


def _own_parts(parts: list[Part], team: Team) -> list[int]:
    """Those that reach into this host's equal share of the bytes, which are about those that it will train on.

    Two hosts both count a part that lies across their border. That shows if their copies of the data differ.
    """
    bounds = list(accumulate((part.size + 1 for part in parts), initial=0))
    first, last = team.index * bounds[-1], (team.index + 1) * bounds[-1]
    return [
        number
        for number, (start, stop) in enumerate(pairwise(bounds))
        if start * team.count < last and stop * team.count > first
    ]


def _count(sources: list[list[Part]], indexing: Indexing) -> None:
    """Fills in the parts' counts."""
    own = [(source, number) for source, parts in enumerate(sources) for number in _own_parts(parts, indexing.team)]
    meter = _Meter(len(own), indexing.report)
    with closing(Workers(lambda tokens: meter.add(tokens=tokens))) as workers:
        counting = {workers.submit(sources[source][number].count): (source, number) for source, number in own}
        for future in as_completed(counting):
            if future.exception():
                break  # the error to report is the first in the data, as the results below are taken in order
            meter.add(parts=1)
        results = [(*place, future.result()) for future, place in counting.items()]
    for host, told in indexing.team.gather(results).items():
        for source, number, listed in told:
            part, counts = sources[source][number], [Counts(*each) for each in listed]
            for each, here, there in zip(part.extents, part.counts, counts, strict=False):
                if here != there:
                    raise _different_job(host, f"data.path: {each.reader.file.basename} has other rows there")
            part.counts = counts


class _Meter:
    def __init__(self, parts: int, report: Callable[[Progress], None]) -> None:
        self._progress, self._report, self._lock = Progress(0, parts, 0), report, threading.Lock()

    def add(self, parts: int = 0, tokens: int = 0) -> None:
        with self._lock:
            before = self._progress
            self._progress = Progress(before.done_parts + parts, before.parts, before.tokens + tokens)
            self._report(self._progress)


def _stated_tokens(each: FileExtent, encoder: Encoder) -> int | None:
    return None if encoder.mark_ids else each.extent.tokens


def _estimate(parts: list[Part], checksums: list[int], encoder: Encoder) -> None:
    """Gives each part that has no counts those of its bytes, at the rates of the samples on either side of it."""
    for alike in _by_kind(parts):
        sizes = np.array([max(part.size, 1) for part in alike])
        middles = np.cumsum(sizes) - sizes / 2
        sampled = [number for number, part in enumerate(alike) if part.counts]
        sampled_rates = np.array([total(alike[number].counts) for number in sampled]) / sizes[sampled, None]
        rates = np.stack([np.interp(middles, middles[sampled], column) for column in sampled_rates.T], axis=1)
        for part, rate in zip(alike, rates, strict=True):
            part.file_checksums = [checksums[each.file] for each in part.extents]
            part.counts = part.counts or [_estimated_counts(each, rate, encoder) for each in part.extents]


def _estimated_counts(each: FileExtent, rates: np.ndarray, encoder: Encoder) -> Counts:
    counts = Counts(*np.rint(rates * each.extent.size).astype(int).tolist())._replace(largest_id=0, checksum=0)
    stated = _stated_tokens(each, encoder)
    return counts._replace(
        rows=max(counts.rows, int(each.extent.start == 0)) if each.extent.rows is None else each.extent.rows,
        tokens=max(counts.tokens, 1) if stated is None else stated,  # a part without a token would never be read
    )
