"""One row a line, with any line ending. Blank lines are not rows."""

import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from llmtrain.data.readers.base import BadRow, Extent, Reader, Row, byte_extents
from llmtrain.data.readers.text import NOT_UTF8, join_and_cut, line_number, utf8_pieces

BLOCK = 1 << 16
LONG_LINE = 16 << 20  # bytes; a longer one comes in fragments, as one emoji makes Python hold 4 bytes a character
BLANK = re.compile(rb"(\xef\xbb\xbf)?[ \t\n]*+")

Line = bytes | bytearray


class LineReader(Reader):
    format = "text"

    def extents(self, size: int) -> list[Extent]:
        return byte_extents(self.file, size)

    def rows(self, extent: Extent) -> Iterator[Row]:
        for _, line in self._lines(extent):
            yield from self._rows_of(line)

    def place(self, extent: Extent, index: int) -> str:
        offsets = (offset for offset, line in self._lines(extent) for _ in self._rows_of(line))
        return f"line {line_number(self.file, next(islice(offsets, index, None)))}"

    def _rows_of(self, line: Line) -> Iterable[Row]:
        try:
            if len(line) > LONG_LINE:
                return checked_fragments(lambda: (piece.rstrip("\n") for piece in utf8_pieces(line)))
            return [Row(line.decode("utf-8-sig").rstrip("\n"))]
        except UnicodeDecodeError:
            return [Row(BadRow(NOT_UTF8))]

    def _lines(self, extent: Extent, expected_stop: int | None = None) -> Iterator[tuple[int, Line]]:
        """The lines that start in `extent` and are not blank, each after its offset."""
        # From one byte earlier, which shows whether a line starts with the extent.
        offset, codec = max(extent.start - 1, 0), self.file.codec
        with (
            self._reading(lambda: f"after {offset:,} bytes of text,"),
            self.file.open(offset, codec, extent.stop if expected_stop is None else expected_stop) as stream,
        ):
            # A CRLF becomes a line's end and a blank line.
            blocks = (block.replace(b"\r", b"\n") for block in iter(lambda: stream.read1(BLOCK), b""))
            parts = (part for block in blocks for part in io.BytesIO(block))
            if extent.start:
                for part in parts:
                    offset += len(part)
                    if part.endswith(b"\n") or offset >= extent.stop:
                        break
            while (codec or offset < extent.stop) and (line := _next_line(parts)):
                if not BLANK.fullmatch(line):
                    yield offset, line
                offset += len(line)


def checked_fragments(pieces: Callable[[], Iterator[str]]) -> Iterator[Row]:
    """Decodes twice, so that a fault shows before any of the document is given out."""
    deque(pieces(), maxlen=0)
    return join_and_cut(pieces())


def _next_line(parts: Iterator[bytes]) -> Line:
    first = next(parts, b"")
    if first.endswith(b"\n"):
        return first
    line = bytearray(first)  # which grows in place, where a join would hold a long line twice
    for part in parts:
        line += part
        if part.endswith(b"\n"):
            break
    return line
