"""Token ids with no index: bare as nanoGPT and Dolma write them, or after llm.c's or NumPy's header."""

import functools
import io
import math
import struct
from collections.abc import Iterable, Iterator
from itertools import islice
from tokenize import TokenError
from typing import BinaryIO, NamedTuple

import numpy as np

from llmtrain.data.readers.base import Extent, Reader, Row, ranges
from llmtrain.presets.errors import UserError

FRAGMENT_IDS = 1 << 20
SAMPLE_BYTES = 64 << 10
LLMC_HEADER, LLMC_HEADER_BYTES = struct.Struct("<iii"), 1024  # magic, version, tokens
LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
IMPLAUSIBLE_ID = 1 << 21


class Layout(NamedTuple):
    offset: int  # the bytes before the first id
    dtype: np.dtype
    shape: tuple[int, ...]  # (ids,) for one stream, or (rows, ids per row) for a matrix


class FlatReader(Reader):
    """An extent's start and stop count ids if the file is one stream, and rows if it is a matrix."""

    format = "npy"
    missing_index = ""  # advice for a file with no header, if the format usually has an index beside it

    def extents(self, size: int) -> list[Extent]:
        if not self.file.size:
            return []
        itemsize, shape = self._layout.dtype.itemsize, self._layout.shape
        extents = []
        if len(shape) == 1:  # the stream is one document, which begins in the first extent
            (id_count,) = shape
            for start, stop in ranges(id_count, size // itemsize):
                rows = 1 if start == 0 else 0
                tokens = stop - max(start, 1)  # the document's first id is not predicted
                extents.append(Extent(start, stop, (stop - start) * itemsize, rows, tokens))
            return extents
        row_count, width = shape
        row_bytes, row_tokens = max(width * itemsize, 1), max(width - 1, 0)
        for start, stop in ranges(row_count, size // row_bytes):
            rows = stop - start
            extents.append(Extent(start, stop, rows * row_bytes, rows, rows * row_tokens))
        return extents

    def rows(self, extent: Extent) -> Iterator[Row]:
        offset, dtype, shape = self._layout
        item_bytes = math.prod(shape[1:]) * dtype.itemsize
        overlap = 1 if len(shape) == 1 and extent.start > 0 else 0  # a later fragment repeats one id
        start, stop = offset + (extent.start - overlap) * item_bytes, offset + extent.stop * item_bytes
        with self._reading(lambda: "as token ids,"), self.file.open(start, stop=stop) as stream:
            if len(shape) == 1:
                yield from read_document(stream, [(start, stop)], dtype, overlap, ends=extent.stop == shape[0])
                return
            for row in range(extent.start, extent.stop):
                row_start = offset + row * item_bytes
                yield from read_document(stream, [(row_start, row_start + item_bytes)], dtype)

    def place(self, extent: Extent, index: int) -> str:
        if len(self._layout.shape) == 1:
            return f"the part from token {extent.start + index * FRAGMENT_IDS:,}"
        return f"row {extent.start + documents_before(self.rows(extent), index)}"

    @functools.cached_property
    def _layout(self) -> Layout:
        head = self.file.read_bytes(0, SAMPLE_BYTES)
        magic, _, tokens = LLMC_HEADER.unpack_from(head.ljust(LLMC_HEADER.size))
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            layout = self._numpy_layout(head)
        elif magic in LLMC_DTYPES:
            layout = Layout(LLMC_HEADER_BYTES, np.dtype(LLMC_DTYPES[magic]), (tokens,))
        else:
            return self._bare_layout(head)
        stated = layout.offset + math.prod(layout.shape) * layout.dtype.itemsize
        if stated != self.file.size or min(layout.shape) < 0:
            raise UserError(
                f"{self.name} has {self.file.size:,} bytes, but its header says {stated:,}. Copy or write it again."
            )
        return layout

    def _numpy_layout(self, head: bytes) -> Layout:
        stream, npy = io.BytesIO(head), np.lib.format
        with self._reading(lambda: "as a NumPy array,", ValueError, TypeError, SyntaxError, TokenError):
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, by_column, dtype = read_header(stream)
        if dtype.kind not in "iu" or len(shape) not in (1, 2):
            raise UserError(
                f"{self.name} holds {dtype} of shape {shape}, not token ids. Save integers with one or two axes."
            )
        if by_column and len(shape) == 2:
            raise UserError(f"{self.name} is stored column by column. Save np.ascontiguousarray(ids) instead.")
        return Layout(stream.tell(), dtype, shape)

    def _bare_layout(self, head: bytes) -> Layout:
        stated, size = self.options.token_dtype, self.file.size
        likely = _likely_dtype(head, size)
        first_ids = " ".join(map(str, _as_ids(head, likely)[:8]))
        advice = f"data.token_dtype={likely} looks right: the first ids are then {first_ids}."
        if stated is None:
            raise UserError(f"{self.name} does not state the type of its ids, so set it. {advice}{self.missing_index}")
        dtype = np.dtype(stated).newbyteorder("<")
        if size % dtype.itemsize:
            raise UserError(
                f"{self.name} has {size:,} bytes, which is no whole number of {stated} ids. "
                f"Copy it again if it is cut short. Otherwise {advice}"
            )
        if _looks_too_narrow(head, size, stated) or _looks_too_wide(head, stated):
            misread = " ".join(map(str, _as_ids(head, stated)[:8]))
            raise UserError(f"{self.name} does not hold {stated} ids, as which it starts {misread}. {advice}")
        return Layout(0, dtype, (size // dtype.itemsize,))


def read_document(
    stream: BinaryIO, byte_ranges: Iterable[tuple[int, int]], dtype: np.dtype, overlap: int = 0, ends: bool = True
) -> Iterator[Row]:
    """Yields the document that these ranges of bytes hold, in fragments if it is long.

    Each fragment after the first starts with the last id of the one before.
    """
    chunks: list[bytes] = []
    room = (FRAGMENT_IDS + overlap) * dtype.itemsize
    for start, stop in byte_ranges:
        stream.seek(start)
        while start < stop:
            if not room:
                yield Row(_joined(chunks, dtype), overlap=overlap, ends=False)
                last_id = chunks[-1][-dtype.itemsize :]
                chunks, overlap = [last_id], 1
                room = FRAGMENT_IDS * dtype.itemsize
            wanted = min(stop - start, room)
            chunks.append(stream.read(wanted))
            if len(chunks[-1]) < wanted:
                raise OSError("the file ends early")
            start, room = start + wanted, room - wanted
    yield Row(_joined(chunks, dtype), overlap=overlap, ends=ends)


def documents_before(rows: Iterator[Row], index: int) -> int:
    return sum(row.ends for row in islice(rows, index))


def _joined(chunks: list[bytes], dtype: np.dtype) -> np.ndarray:
    ids = np.frombuffer(b"".join(chunks), dtype)
    return ids if dtype.isnative else ids.astype(dtype.newbyteorder("="))


def _as_ids(head: bytes, name: str) -> np.ndarray:
    dtype = np.dtype(name).newbyteorder("<")
    return np.frombuffer(head, dtype, len(head) // dtype.itemsize)


def _looks_too_narrow(head: bytes, size: int, name: str) -> bool:
    """Whether the ids are twice as wide as the type `name`. Every second number then reads as zero, or nearly."""
    width = np.dtype(name).itemsize
    halves = _as_ids(head, f"u{width}")
    if size % (2 * width) or len(halves) < 8 or width == 8:
        return False
    largest_low, largest_high = int(halves[::2].max()), int(halves[1::2].max())
    if width == 2:  # a vocabulary may pass 65,536, but not by far
        return largest_high < 16 and largest_high * 64 < largest_low
    return largest_high == 0 < largest_low


def _looks_too_wide(head: bytes, name: str) -> bool:
    """Whether the ids are narrower than the type `name`. Several of them then read as one huge number."""
    return bool(np.median(_as_ids(head, f"u{np.dtype(name).itemsize}")) >= IMPLAUSIBLE_ID)


def _likely_dtype(head: bytes, size: int) -> str:
    if size % 2 or (head.isascii() and b"\0" not in head):
        return "uint8"
    if _looks_too_narrow(head, size, "uint32"):
        return "int64"
    return "uint32" if _looks_too_narrow(head, size, "uint16") else "uint16"
