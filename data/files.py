"""A data file on any file system that fsspec knows, compressed or not."""

import errno
import io
import os
import posixpath
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from llmtrain.presets.errors import describe
from llmtrain.presets.retry import may_pass, retried

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
SAMPLES, SAMPLE_BYTES = 16, 16 << 10
SMALL_REQUEST, LARGE_REQUEST = 64 << 10, 8 << 20
STAMP_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "created")  # in fsspec's info


class ReadFailure(OSError):
    """The disk or the store did not deliver the bytes. It says nothing about the file's content."""


def _is_local(fs: "AbstractFileSystem") -> bool:
    return fs.protocol == ("file", "local")


@dataclass(frozen=True)
class DataFile:
    name: str  # an absolute path or a URL
    size: int
    stamp: str  # changes when the file does; empty if the store gives nothing that does
    path: str = field(compare=False)
    fs: "AbstractFileSystem" = field(compare=False)
    known_rows: int | None = field(default=None, compare=False)  # from the data set's own metadata

    @classmethod
    def at(cls, fs: "AbstractFileSystem", path: str) -> "DataFile":
        return cls.listed(fs, {**fs.info(path), "name": path})

    @classmethod
    def listed(cls, fs: "AbstractFileSystem", info: dict[str, Any]) -> "DataFile":
        """Makes a DataFile from an entry of a folder's listing, with no further request if the entry has a size."""
        path = info["name"]
        if _is_local(fs):
            status = os.stat(path)  # noqa: PTH116  A listing describes a link, not its target, and may lack ctime.
            return cls(path, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}", path, fs)
        if info.get("size") is None:  # a web server's listing holds only names
            info = fs.info(path)
        stamp = next((info[key] for key in STAMP_KEYS if info.get(key)), "")
        if isinstance(stamp, datetime):  # a listing may give the same time as a number
            stamp = stamp.timestamp()
        return cls(fs.unstrip_protocol(path), info["size"], str(stamp), path, fs)

    @property
    def is_local(self) -> bool:
        return _is_local(self.fs)

    @property
    def basename(self) -> str:
        return posixpath.basename(self.path)

    @property
    def codec(self) -> str | None:
        return CODECS.get(posixpath.splitext(self.path)[1].lower())

    def now(self) -> "DataFile":
        """The file as the store describes it at this moment. Raises FileNotFoundError if it is gone."""
        self.fs.invalidate_cache(self.path)
        if file := self.sibling(self.path):
            return replace(file, known_rows=self.known_rows)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.name)

    def version(self) -> tuple[int, str | int]:
        """A value that changes when the file does, even in a store that gives no stamp."""
        return self.size, self.stamp or self.sampled_checksum()

    def sibling(self, path: str) -> "DataFile | None":
        """Another file on the same file system, or None if it does not exist."""
        with self.requesting():
            try:
                return retried(lambda: DataFile.at(self.fs, path))
            except FileNotFoundError as error:
                if may_pass(error):
                    raise
        return None

    def read_bytes(self, start: int, stop: int) -> bytes:
        """Reads a range in one request. The range may reach past either end of the file."""
        start, stop = max(start, 0), min(stop, self.size)
        if start >= stop:
            return b""
        with self.requesting():
            content = retried(lambda: self.fs.cat_file(self.path, start=start, end=stop))
        return content[start:stop] if len(content) > stop - start else content  # a web server may ignore the range

    def sampled_checksum(self) -> int:
        """A checksum of the size and of evenly spaced samples, for a file that is too large to read at each start."""
        if self.size <= SAMPLES * SAMPLE_BYTES:
            return zlib.crc32(self.read_bytes(0, self.size))
        starts = [(self.size - SAMPLE_BYTES) * index // (SAMPLES - 1) for index in range(SAMPLES)]

        def read_samples() -> bytes:
            samples = self.fs.cat_ranges([self.path] * SAMPLES, starts, [start + SAMPLE_BYTES for start in starts])
            for sample in samples:
                if isinstance(sample, Exception):
                    raise sample
            return b"".join(samples)

        with self.requesting():
            return zlib.crc32(retried(read_samples), self.size % 2**32)

    @contextmanager
    def open(self, offset: int = 0, codec: str | None = None, stop: int | None = None) -> Iterator[io.BufferedReader]:
        """A stream from `offset`, decompressed. Reading is expected to end near `stop`, which sizes the requests."""
        raw = RangeStream(self, offset, self.size if stop is None else stop)
        stream: io.BufferedReader = io.BufferedReader(raw, SMALL_REQUEST)
        try:
            with stream, _decompressed(stream, codec if self.size else None) as content:
                yield content
        except (EOFError, zstd.ZstdError) as error:
            raise OSError(error) from None

    @contextmanager
    def requesting(self) -> Iterator[None]:
        """Turns any error into a ReadFailure, since each remote file system raises its own client's errors."""
        try:
            yield
        except Exception as error:
            raise ReadFailure(getattr(error, "errno", None), describe(error), self.name) from error


class RangeStream(io.RawIOBase):
    """A stream that reads ahead towards `stop`, and not at all without a `stop`.

    The streams of fsspec can only guess how far to read ahead.
    """

    def __init__(self, file: DataFile, position: int = 0, stop: int | None = None) -> None:
        self.file, self.position, self.stop = file, position, stop
        self.block, self.block_start = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.file.size}[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        """Returns all `size` bytes, as Arrow expects, but allocates no more than the file holds."""
        chunks, left = [], self.file.size if size < 0 else size
        while left and (chunk := self._take(left)):
            chunks.append(chunk)
            left -= len(chunk)
        return b"".join(chunks)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]  # BufferedReader passes a memoryview
        chunk = self._take(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def _take(self, most: int) -> memoryview:
        """At most `most` bytes from the current block, which is fetched first if the position lies outside it."""
        if not 0 <= self.position - self.block_start < len(self.block):
            self.block = memoryview(self.file.read_bytes(self.position, self.position + self._request_size(most)))
            self.block_start = self.position
        chunk = self.block[self.position - self.block_start :][:most]
        self.position += len(chunk)
        return chunk

    def _request_size(self, needed: int) -> int:
        """Reads up to the expected end. Past that end, each request is about twice as large as the last."""
        if self.stop is None:
            return needed
        return min(abs(self.stop - self.position) + SMALL_REQUEST, LARGE_REQUEST)


def _decompressed(stream: io.BufferedReader, codec: str | None) -> io.BufferedReader:
    if codec is None:
        return stream
    if codec == "zstd":  # Arrow's decoder refuses the long windows of `zstd --long`
        longest_window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
        return io.BufferedReader(zstd.ZstdFile(stream, options=longest_window), SMALL_REQUEST)
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(stream, codec), SMALL_REQUEST)
