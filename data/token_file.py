"""The ids of consecutive documents in a file on disk, which can be read from any token.

A document of n + 1 ids holds n *tokens*: the ids that are predicted. An id that is not scored is stored as its bitwise
complement, which is negative.

The file holds the ids, then the first token of each document and the number of tokens, then a trailer.
"""

import os
import struct
import weakref
import zlib
from array import array
from itertools import pairwise
from typing import BinaryIO

import numpy as np

# The trailer's fields are the number of documents, the bytes per id, whether the first document began in an earlier
# file, a label that identifies the content, and the CRC-32 of everything before that last field.
TRAILER = struct.Struct("<QB?II")
CRC = struct.Struct("<I")
DTYPES: dict[int, np.dtype] = {2: np.dtype("<u2"), 4: np.dtype("<i4")}
BLOCK_BYTES = 4 << 20


def token_ids(stored: np.ndarray) -> np.ndarray:
    """Undoes the complement that marks an id as not scored. `stored` has any shape and a signed type."""
    return np.maximum(stored, ~stored)


def _checksum(descriptor: int, size: int) -> int:
    checksum = 0
    for start in range(0, size, BLOCK_BYTES):
        checksum = zlib.crc32(os.pread(descriptor, min(BLOCK_BYTES, size - start), start), checksum)
    return checksum


class TokenWriter:
    """Writes a token file, with 2 bytes per id until an id needs 4."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.dtype = file, DTYPES[2]
        self.lengths = array("q")
        self.continues = False

    def add(self, ids: np.ndarray, lengths: list[int], continues: bool) -> None:
        """Appends documents. `ids` [sum(lengths) + len(lengths)] holds them end to end, and `lengths` their tokens.

        With `continues`, the first document carries on the previous one, and starts by repeating its last id.
        """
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
        self.file.write(TRAILER.pack(len(self.lengths), self.dtype.itemsize, self.continues, label, 0)[: -CRC.size])
        self.file.flush()
        self.file.write(CRC.pack(_checksum(self.file.fileno(), self.file.tell())))
        self.file.flush()

    def _widen(self) -> None:
        """Rewrites the ids so far with 4 bytes each. It works backwards, so no id is overwritten before it moves."""
        self.file.flush()
        descriptor, size = self.file.fileno(), self.file.tell()
        for start in reversed(range(0, size, BLOCK_BYTES)):
            short_ids = np.frombuffer(os.pread(descriptor, min(BLOCK_BYTES, size - start), start), DTYPES[2])
            self.file.seek(2 * start)
            self.file.write(short_ids.astype(DTYPES[4]).data)
        self.file.seek(2 * size)
        self.dtype = DTYPES[4]


class TokenFile:
    """Reads a token file. The ids are read, not memory-mapped, so the process does not grow as it reads."""

    def __init__(self, file: BinaryIO, just_written: bool = False) -> None:
        """Raises ValueError if the file is damaged."""
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        size = os.fstat(self._descriptor).st_size
        if size < TRAILER.size:
            raise ValueError("it is cut short")
        trailer = os.pread(self._descriptor, TRAILER.size, size - TRAILER.size)
        documents, itemsize, self.continues, self.label, checksum = TRAILER.unpack(trailer)
        if not just_written and checksum != _checksum(self._descriptor, size - CRC.size):
            raise ValueError("it fails its checksum")
        self._dtype = DTYPES[itemsize]
        starts_at = size - TRAILER.size - 8 * (documents + 1)
        # [documents + 1]: the first token of each document, followed by the number of tokens.
        self.starts = np.asarray(np.memmap(file, "<i8", "r", starts_at, documents + 1))
        self.tokens = int(self.starts[-1])

    def read(self, start: int, stop: int) -> list[np.ndarray]:
        """The tokens from `start` to `stop`, as one piece for each document. A piece of n tokens has n + 1 ids."""
        if start >= stop:
            return []
        first, bounds = self._documents_between(start, stop)
        # Each document has one id more than it has tokens, so token t of document d is at index t + d.
        itemsize, documents = self._dtype.itemsize, len(bounds) - 1
        first_id, id_count = start + first, stop - start + documents
        ids = np.frombuffer(os.pread(self._descriptor, id_count * itemsize, first_id * itemsize), self._dtype)
        return [
            ids[begin - start + number : end - start + number + 1]
            for number, (begin, end) in enumerate(pairwise(bounds))
            if begin < end
        ]

    def piece_ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The start and the stop of each piece that `read` gives."""
        _, bounds = self._documents_between(start, stop)
        return [(begin, end) for begin, end in pairwise(bounds) if begin < end]

    def _documents_between(self, start: int, stop: int) -> tuple[int, list[int]]:
        """Returns the number of the document at `start`, and [start, each later document's first token, stop]."""
        first = int(self.starts.searchsorted(start, "right")) - 1
        return first, [start, *self.starts[first + 1 : self.starts.searchsorted(stop)].tolist(), stop]

    def documents_at(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For `tokens` [n], returns the starts [n] and the stops [n] of the documents that hold them."""
        following = self.starts.searchsorted(tokens, "right")
        return self.starts[following - 1], self.starts[following]
