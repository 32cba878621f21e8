"""A data file on any file system that fsspec knows, compressed or not."""

import io
import posixpath
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from llmtrain.presets.errors import UserError

CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
SAMPLES, SAMPLE_BYTES = 16, 16 << 10


def _is_local(fs: Any) -> bool:
    return fs.protocol == ("file", "local")


@dataclass(frozen=True)
class DataFile:
    name: str  # an absolute path or a URL
    size: int
    stamp: str  # changes when the file does
    path: str = field(compare=False)
    fs: Any = field(compare=False)
    known_rows: int | None = field(default=None, compare=False)  # from the data set's own metadata

    @classmethod
    def at(cls, fs: Any, path: str) -> "DataFile":
        info = fs.info(path)  # not a listing's, which may spell the same time in another way
        stamp = next((info[key] for key in ("ETag", "etag", "mtime", "LastModified", "created") if key in info), "")
        return cls(path if _is_local(fs) else fs.unstrip_protocol(path), info["size"], str(stamp), path, fs)

    @property
    def is_local(self) -> bool:
        return _is_local(self.fs)

    @property
    def basename(self) -> str:
        return posixpath.basename(self.path)

    @property
    def codec(self) -> str | None:
        return CODECS.get(posixpath.splitext(self.path)[1].lower())

    def check_unchanged(self) -> None:
        """Row counts and positions hold only for the file as it was found."""
        with self._as_os_error():
            now = DataFile.at(self.fs, self.path)
        if now != self:
            raise UserError(f"{self.name} changed while it was being read. Restore it, then run the command again.")

    def read_bytes(self, start: int, stop: int) -> bytes:
        with self._as_os_error():
            return self.fs.cat_file(self.path, max(start, 0), stop) if start < stop else b""

    def sampled_checksum(self) -> int:
        """Of the size and of evenly spaced samples, both ends included, for files too large to read at each start."""
        if self.size <= SAMPLES * SAMPLE_BYTES:
            return zlib.crc32(self.read_bytes(0, self.size))
        starts = ((self.size - SAMPLE_BYTES) * index // (SAMPLES - 1) for index in range(SAMPLES))
        return zlib.crc32(b"".join(self.read_bytes(start, start + SAMPLE_BYTES) for start in starts), self.size % 2**32)

    @contextmanager
    def open(self, offset: int = 0, codec: str | None = None) -> Iterator[BinaryIO]:
        """A stream from `offset` in the decompressed bytes."""
        with self._as_os_error(), ExitStack() as stack:
            # A remote file system's default is to read tens of megabytes ahead, for each lane.
            stream = stack.enter_context(self.fs.open(self.path, "rb", block_size=1 << 20))
            if codec:
                import pyarrow as pa

                stream = stack.enter_context(io.BufferedReader(pa.CompressedInputStream(stream, codec), 1 << 16))
                while offset and (skipped := len(stream.read(min(offset, 1 << 20)))):
                    offset -= skipped
            elif offset:
                stream.seek(offset)
            yield stream

    @contextmanager
    def _as_os_error(self) -> Iterator[None]:
        """Each remote file system lets its own client's errors through."""
        try:
            yield
        except Exception as error:
            if self.is_local or isinstance(error, UserError | ValueError | OSError):
                raise
            raise OSError(f"{type(error).__name__}: {' '.join(str(error).split())}") from error
