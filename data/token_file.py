"""The ids of a run of documents, on disk, to be read at any token.

A document of n + 1 ids holds n *tokens*: the ids that are predicted. An id that is not scored is stored as its
complement, which is negative. The file holds the ids, then each document's first token and the total, then a trailer.
"""

import os
import struct
import weakref
import zlib
from array import array
from itertools import pairwise
from typing import BinaryIO

import numpy as np

# Documents, bytes an id, whether the first document began in an earlier file, a label, and the CRC-32 of all before it.
TRAILER = struct.Struct("<QB?II")
DTYPES: dict[int, np.dtype] = {2: np.dtype("<u2"), 4: np.dtype("<i4")}
BLOCK_BYTES = 4 << 20


def token_ids(stored: np.ndarray) -> np.ndarray:
    """Of signed, stored ids, whether they are scored or not."""
    return np.maximum(stored, ~stored)


def _checksum(descriptor: int, size: int) -> int:
    checksum = 0
    for start in range(0, size, BLOCK_BYTES):
        checksum = zlib.crc32(os.pread(descriptor, min(BLOCK_BYTES, size - start), start), checksum)
    return checksum


class TokenWriter:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.dtype = file, DTYPES[2]
        self.lengths = array("q")
        self.continues = False

    def add(self, ids: np.ndarray, lengths: list[int], continues: bool) -> None:
        """`ids` are documents end to end. With `continues`, the first repeats the last id added, and goes on."""
        if continues and self.lengths:
            self.lengths[-1] += lengths[0]
            ids, lengths = ids[1:], lengths[1:]
        elif continues:
            self.continues = True
        if self.dtype.itemsize == 2 and len(ids) and not 0 <= ids.min() <= ids.max() < 2**16:
            self._widen()
        self.file.write(ids.astype(self.dtype).data)
        self.lengths.extend(lengths)

    def finish(self, label: int) -> None:
        self.file.write(np.concatenate([[0], np.cumsum(self.lengths)]).astype("<i8").data)
        self.file.write(TRAILER.pack(len(self.lengths), self.dtype.itemsize, self.continues, label, 0)[:-4])
        self.file.flush()
        self.file.write(struct.pack("<I", _checksum(self.file.fileno(), self.file.tell())))
        self.file.flush()

    def _widen(self) -> None:
        """In place, from the end, so that no id is overwritten before it has moved."""
        self.file.flush()
        descriptor, size = self.file.fileno(), self.file.tell()
        for start in reversed(range(0, size, BLOCK_BYTES)):
            narrow = np.frombuffer(os.pread(descriptor, min(BLOCK_BYTES, size - start), start), DTYPES[2])
            self.file.seek(2 * start)
            self.file.write(narrow.astype(DTYPES[4]).data)
        self.file.seek(2 * size)
        self.dtype = DTYPES[4]


class TokenFile:
    """It reads ids instead of mapping them, so that a process's memory does not grow with what it has read."""

    def __init__(self, file: BinaryIO, just_written: bool = False) -> None:
        """Raises ValueError if the file is damaged."""
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        size = os.fstat(self._descriptor).st_size
        if size < TRAILER.size:
            raise ValueError("it is cut short")
        trailer = os.pread(self._descriptor, TRAILER.size, size - TRAILER.size)
        documents, itemsize, self.continues, self.label, checksum = TRAILER.unpack(trailer)
        if not just_written and checksum != _checksum(self._descriptor, size - 4):
            raise ValueError("it fails its checksum")
        self._dtype = DTYPES[itemsize]
        starts_at = size - TRAILER.size - 8 * (documents + 1)
        self.starts = np.asarray(np.memmap(file, "<i8", "r", starts_at, documents + 1))
        self.tokens = int(self.starts[-1])

    def read(self, start: int, stop: int) -> list[np.ndarray]:
        """The tokens from `start` to `stop`, as one piece for each document. A piece of n tokens has n + 1 ids."""
        if start >= stop:
            return []
        first, bounds = self._documents_between(start, stop)
        size, count = self._dtype.itemsize, stop - start + len(bounds) - 1
        ids = np.frombuffer(os.pread(self._descriptor, count * size, (start + first) * size), self._dtype)
        return [
            ids[begin - start + number : end - start + number + 1]
            for number, (begin, end) in enumerate(pairwise(bounds))
            if begin < end
        ]

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The start and the stop of each piece that `read` gives."""
        return [(begin, end) for begin, end in pairwise(self._documents_between(start, stop)[1]) if begin < end]

    def _documents_between(self, start: int, stop: int) -> tuple[int, list[int]]:
        """The number of the first, and the tokens at which they meet, with both ends."""
        first = int(self.starts.searchsorted(start, "right")) - 1
        return first, [start, *self.starts[first + 1 : self.starts.searchsorted(stop)].tolist(), stop]

    def documents_at(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and the stop of the document that holds each token."""
        following = self.starts.searchsorted(tokens, "right")
        return self.starts[following - 1], self.starts[following]
