"""A part is the unit in which a source is read, tokenized and cached: a few megabytes, or a file that cannot seek."""

import json
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from llmtrain.data.cache import Cache, digest
from llmtrain.data.documents import Counts, Encoder, RowError, total
from llmtrain.data.readers.base import Extent, Reader
from llmtrain.data.token_file import TokenFile, TokenWriter
from llmtrain.presets.errors import UserError

PART_BYTES = 4 << 20
PART_FILES = 4096
CACHE_FORMAT = 1  # raise it when the same files and settings come to give other token files
WORKERS = 4

Result = TypeVar("Result")
OnTokens = Callable[[int], None]


def _ignore(_tokens: int) -> None:
    pass


class FileExtent(NamedTuple):
    file: int  # its number in the source
    reader: Reader
    extent: Extent


def group_into_parts(extents: Iterable[FileExtent]) -> Iterator[list[FileExtent]]:
    """Small files go together, so that a folder of notes is not a cache entry a note."""
    part: list[FileExtent] = []
    size = 0
    for each in extents:
        if part and (size + each.extent.size > PART_BYTES or len(part) == PART_FILES or part[-1].file == each.file):
            yield part
            part, size = [], 0
        part.append(each)
        size += each.extent.size
    if part:
        yield part


@dataclass(eq=False)
class Part:
    extents: list[FileExtent]
    encoder: Encoder
    cache: Cache
    keep: bool  # whether its token file stays in the cache
    counts: list[Counts] = field(default_factory=list)  # for each extent; the index fills them in
    file_checksums: list[int] | None = None  # for each extent, if the counts are estimates
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _in_use: Callable[[], TokenFile | None] = lambda: None

    @cached_property
    def size(self) -> int:
        return sum(each.extent.size for each in self.extents)

    @cached_property
    def total(self) -> Counts:
        return total(self.counts)

    def count(self, on_tokens: OnTokens = _ignore) -> list[Counts]:
        """Reads and checks every row, unless the cache holds the counts of these files as they are now."""
        stamps = self._stamps()
        self.cache.mark_used(self._name)
        if (counts := self._cached_counts(stamps)) is None:
            with self.cache.locked(self._name):
                if (counts := self._cached_counts(stamps)) is None:
                    counts, _ = self._tokenize(on_tokens)
                    self._check_files_stood_still()
                    with self.cache.create(f"{self._name}.json") as file:
                        file.write(json.dumps({"counts": counts, "digest": digest(stamps, counts)}).encode())
        return counts

    def open(self, on_tokens: OnTokens = _ignore) -> TokenFile:
        """Its tokens, which everyone who holds them shares."""
        with self._lock:
            tokens = self._in_use() or self._cached_tokens()
            if tokens is None and self.keep:
                with self.cache.locked(self._name):
                    tokens = self._cached_tokens() or self._tokenize_again(on_tokens)
            tokens = tokens or self._tokenize_again(on_tokens)
            self._in_use, self.cache.last_opened = weakref.ref(tokens), tokens
            return tokens

    def true_range(self, tokens: TokenFile, start: int, stop: int) -> tuple[int, int]:
        """Where the part's count was an estimate, its true `tokens` are divided in the same proportions."""
        return start * tokens.tokens // self.total.tokens, stop * tokens.tokens // self.total.tokens

    def check_vocabulary(self, counts: list[Counts]) -> None:
        (_, reader, extent), largest_id = max(
            ((each, counted.largest_id) for each, counted in zip(self.extents, counts, strict=True)),
            key=lambda pair: pair[1],
        )
        if largest_id >= self.encoder.vocab_size:
            self.encoder.refuse_id(reader, extent, largest_id)

    @cached_property
    def _name(self) -> str:
        places = [(each.reader.name, each.reader.options, each.extent.start) for each in self.extents]
        return digest(CACHE_FORMAT, self.encoder.fingerprint, places)

    def _stamps(self) -> str:
        files = [file for each in self.extents for file in (each.reader.file, *each.reader.companions())]
        return digest([file.version() for file in files], [each.extent for each in self.extents])

    def _cached_counts(self, stamps: str) -> list[Counts] | None:
        with suppress(OSError, ValueError, LookupError, TypeError), self.cache.open(f"{self._name}.json") as file:
            entry = json.load(file)
            counts = [Counts(*each) for each in entry["counts"]]
            if entry["digest"] == digest(stamps, counts):  # which shows a changed file and a damaged entry alike
                return counts
        return None

    def _cached_tokens(self) -> TokenFile | None:
        if self.keep:
            with suppress(OSError, ValueError), self.cache.open(self._name) as file:
                if (tokens := TokenFile(file)).label == self.total.checksum:
                    return tokens
        return None

    def _tokenize(self, on_tokens: OnTokens) -> tuple[list[Counts], TokenFile]:
        holds_ids = cache(self._holds_ids)
        with self.cache.create(self._name if self.keep else None) as file:
            writer = TokenWriter(file)
            counts = [
                self.encoder.write(reader, extent, writer, holds_ids, on_tokens) for _, reader, extent in self.extents
            ]
            writer.finish(total(counts).checksum)
            return counts, TokenFile(file, just_written=True)

    def _tokenize_again(self, on_tokens: OnTokens) -> TokenFile:
        """Positions hold only for the data as it was counted. The content decides that, not a modification time."""
        if self.file_checksums is not None:
            return self._tokenize_uncounted(self.file_checksums, on_tokens)
        counts, tokens = self._tokenize(on_tokens)
        for each, now, before in zip(self.extents, counts, self.counts, strict=True):
            if now != before:
                raise _changed(each.reader)
        return tokens

    def _tokenize_uncounted(self, checksums: list[int], on_tokens: OnTokens) -> TokenFile:
        for (_, reader, _), checksum in zip(self.extents, checksums, strict=True):
            now = reader.file.now()
            if now.size != reader.file.size or (now.stamp != reader.file.stamp and reader.checksum() != checksum):
                raise _changed(reader)
        try:
            counts, tokens = self._tokenize(on_tokens)
            self.check_vocabulary(counts)
        except RowError as error:
            raise UserError(
                f"{error}\nA run that has begun needs its files and its model as they are. To go on with it, set "
                "data.skip_bad_rows=true, which leaves out such rows."
            ) from None
        return tokens

    def _check_files_stood_still(self) -> None:
        for _, reader, _ in self.extents:
            if reader.file.is_local and reader.file.now() != reader.file:
                raise UserError(f"{reader.name} changed while it was being read. Run the command again once it rests.")

    def _holds_ids(self) -> bool:
        values = (row.value for _, reader, extent in self.extents for row in reader.rows(extent))
        return not isinstance(next((value for value in values if isinstance(value, str | np.ndarray)), None), str)


def _changed(reader: Reader) -> UserError:
    return UserError(f"{reader.name} changed while it was being read. Restore it, then run the command again.")


class Workers:
    """Threads for counting and opening parts. Closing them also ends the work in hand, as a part may be gigabytes."""

    def __init__(self, on_tokens: OnTokens = _ignore) -> None:
        self._pool, self._on_tokens = ThreadPoolExecutor(WORKERS), on_tokens
        self._closed = False

    def submit(self, work: Callable[[OnTokens], Result]) -> Future[Result]:
        return self._pool.submit(work, self._tick)

    def close(self) -> None:
        self._closed = True
        self._pool.shutdown(cancel_futures=True)

    def _tick(self, tokens: int) -> None:
        if self._closed:
            raise CancelledError
        self._on_tokens(tokens)
