"""Text with one row on each line, with any line ending. Blank lines are not rows."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from llmtrain.data.readers.base import BadRow, Extent, Reader, Row, byte_extents
from llmtrain.data.readers.text import NOT_UTF8, into_fragments, line_number, utf8_segments

BLOCK = 1 << 16
# A line of more bytes than this is read in fragments: with one emoji in it, Python would hold 4 bytes per character.
LONG_LINE = 16 << 20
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
                return checked_fragments(lambda: (segment.rstrip("\n") for segment in utf8_segments(line)))
            return [Row(line.decode("utf-8-sig").rstrip("\n"))]
        except UnicodeDecodeError:
            return [Row(BadRow(NOT_UTF8))]

    def _lines(self, extent: Extent, expected_stop: int | None = None) -> Iterator[tuple[int, Line]]:
        """Yields (offset, line) for each line that starts in `extent` and is not blank."""
        # Reading starts one byte early, to see whether the extent begins at the start of a line.
        offset, codec = max(extent.start - 1, 0), self.file.codec
        with (
            self._reading(lambda: f"after {offset:,} bytes of text,"),
            self.file.open(offset, codec, extent.stop if expected_stop is None else expected_stop) as stream,
        ):
            # A CRLF becomes a line's end and a blank line.
            blocks = (block.replace(b"\r", b"\n") for block in iter(lambda: stream.read1(BLOCK), b""))
            # A chunk ends at a line break or at the end of a block.
            chunks = (chunk for block in blocks for chunk in io.BytesIO(block))
            if extent.start:  # skip the rest of the line that began in the previous extent
                for chunk in chunks:
                    offset += len(chunk)
                    if chunk.endswith(b"\n") or offset >= extent.stop:
                        break
            while (codec or offset < extent.stop) and (line := _next_line(chunks)):
                if not BLANK.fullmatch(line):
                    yield offset, line
                offset += len(line)


def checked_fragments(segments: Callable[[], Iterator[str]]) -> Iterator[Row]:
    """Calls `segments` twice, so that a decoding error is raised before any fragment is yielded."""
    for _ in segments():
        pass
    return into_fragments(segments())


def _next_line(chunks: Iterator[bytes]) -> Line:
    first = next(chunks, b"")
    if first.endswith(b"\n"):
        return first
    line = bytearray(first)  # it grows in place, whereas a join would hold a long line twice
    for chunk in chunks:
        line += chunk
        if chunk.endswith(b"\n"):
            break
    return line
