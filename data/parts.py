"""A part is the unit in which a source is read, tokenized and cached.

It holds a few megabytes: one extent of a large file, or several small files. A file that cannot seek is one part,
whatever its size.
"""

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
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError

PART_BYTES = 4 << 20
PART_FILES = 4096
CACHE_FORMAT = 1  # raise this whenever the same files and settings would give different token files
WORKERS = 4

Result = TypeVar("Result")
OnTokens = Callable[[int], None]  # called with the number of tokens in each chunk that has been tokenized


def _ignore(_tokens: int) -> None:
    pass


class FileExtent(NamedTuple):
    file: int  # the file's index in its source
    reader: Reader
    extent: Extent


def gather_into_parts(extents: Iterable[FileExtent]) -> Iterator[list[FileExtent]]:
    """Puts small files together, so that a folder of short notes does not need a cache entry for each note."""
    part: list[FileExtent] = []
    size = 0
    for each in extents:
        is_full = size + each.extent.size > PART_BYTES or len(part) == PART_FILES
        if part and (is_full or part[-1].file == each.file):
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
    counts: list[Counts] = field(default_factory=list)  # one for each extent, filled in by index_sources
    file_checksums: list[int] | None = None  # one for each extent; None if the whole source was counted
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _in_use: Callable[[], TokenFile | None] = lambda: None  # a weak reference to the open token file

    @cached_property
    def size(self) -> int:
        return sum(each.extent.size for each in self.extents)

    @cached_property
    def total(self) -> Counts:
        return total(self.counts)

    def count(self, on_tokens: OnTokens = _ignore) -> list[Counts]:
        """Counts each extent by reading and checking every row, unless the cache has counts for the same files."""
        stamps = self._stamps()
        self.cache.mark_used(self._name)
        if (counts := self._cached_counts(stamps)) is not None:
            return counts
        with self.cache.locked(self._name):
            if (counts := self._cached_counts(stamps)) is not None:  # another process had the lock and counted it
                return counts
            counts, _ = self._tokenize(on_tokens)
            self._check_files_unchanged()
            with self.cache.create(f"{self._name}.json") as file:
                file.write(json.dumps({"counts": counts, "digest": digest(stamps, counts)}).encode())
            return counts

    def open(self, on_tokens: OnTokens = _ignore) -> TokenFile:
        """Returns the part's token file, and tokenizes the part if needed. Callers get the same open file."""
        with self._lock:
            tokens = self._in_use() or self._cached_tokens()
            if tokens is None and self.keep:
                with self.cache.locked(self._name):
                    tokens = self._cached_tokens() or self._tokenize_again(on_tokens)
            tokens = tokens or self._tokenize_again(on_tokens)
            self._in_use, self.cache.last_opened = weakref.ref(tokens), tokens
            return tokens

    def true_range(self, file: TokenFile, start: int, stop: int) -> tuple[int, int]:
        """Maps a range of the part's counted tokens to its token file. They differ if the count was an estimate."""
        return start * file.tokens // self.total.tokens, stop * file.tokens // self.total.tokens

    def counted_range(self, file: TokenFile, start: int, stop: int) -> tuple[int, int]:
        """The inverse of `true_range`."""
        return ceil_div(start * self.total.tokens, file.tokens), ceil_div(stop * self.total.tokens, file.tokens)

    def check_vocabulary(self, counts: list[Counts]) -> None:
        """Raises RowError if the extents, which have these `counts`, hold an id outside the vocabulary."""
        largest_ids = [extent_counts.largest_id for extent_counts in counts]
        largest_id = max(largest_ids)
        if largest_id >= self.encoder.vocab_size:
            holder = self.extents[largest_ids.index(largest_id)]
            self.encoder.refuse_id(holder.reader, holder.extent, largest_id)

    @cached_property
    def _name(self) -> str:
        """The name of the part's token file in the cache. Its counts are under the same name, with .json added."""
        places = [(each.reader.name, each.reader.options, each.extent.start) for each in self.extents]
        return digest(CACHE_FORMAT, self.encoder.fingerprint, places)

    def _stamps(self) -> str:
        """A digest that changes when any of the part's files does."""
        files = [file for each in self.extents for file in (each.reader.file, *each.reader.companions())]
        return digest([file.version() for file in files], [each.extent for each in self.extents])

    def _cached_counts(self, stamps: str) -> list[Counts] | None:
        with suppress(OSError, ValueError, LookupError, TypeError), self.cache.open(f"{self._name}.json") as file:
            entry = json.load(file)
            counts = [Counts(*each) for each in entry["counts"]]
            if entry["digest"] == digest(stamps, counts):  # a changed file and a damaged entry both fail this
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
                self.encoder.write(each.reader, each.extent, writer, holds_ids, on_tokens) for each in self.extents
            ]
            writer.finish(total(counts).checksum)
            return counts, TokenFile(file, just_written=True)

    def _tokenize_again(self, on_tokens: OnTokens) -> TokenFile:
        """Tokenizes a part that has counts, and refuses it if it has changed, since positions rely on the counts.

        The content decides whether it has changed, not the modification time.
        """
        if self.file_checksums is not None:
            return self._tokenize_uncounted(self.file_checksums, on_tokens)
        counts, tokens = self._tokenize(on_tokens)
        for each, now, before in zip(self.extents, counts, self.counts, strict=True):
            if now != before:
                raise _changed(each.reader)
        return tokens

    def _tokenize_uncounted(self, checksums: list[int], on_tokens: OnTokens) -> TokenFile:
        for each, checksum in zip(self.extents, checksums, strict=True):
            reader = each.reader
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

    def _check_files_unchanged(self) -> None:
        for each in self.extents:
            reader = each.reader
            if reader.file.is_local and reader.file.now() != reader.file:
                raise UserError(f"{reader.name} changed while it was being read. Run the command again once it rests.")

    def _holds_ids(self) -> bool:
        """Whether the first row with a value holds ids rather than text. True if no row has a value."""
        for each in self.extents:
            for row in each.reader.rows(each.extent):
                if isinstance(row.value, str | np.ndarray):
                    return isinstance(row.value, np.ndarray)
        return True


def _changed(reader: Reader) -> UserError:
    return UserError(f"{reader.name} changed while it was being read. Restore it, then run the command again.")


class Workers:
    """Threads that count and open parts. Closing them also interrupts running work, since a part may be gigabytes."""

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
