"""A file of running text, which is one document.

A long document is read in *fragments*, whose boundaries lie where they cannot change the tokenization. Each fragment
repeats a little of the one before, so that the tokenizer sees the same context.
"""

import codecs
import functools
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import BadRow, Extent, Reader, Row, byte_extents, ranges

FRAGMENT = 1 << 20  # characters
REACH = 1 << 16  # how far ahead a safe boundary is looked for
LEAST_OVERLAP, MOST_OVERLAP = 64, 512
LARGEST_EXTENT = 16 << 20  # an extent is held in memory whole
CHARACTER_BYTES = 4  # at most
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # in UTF-8, no character starts with one

SAFE_BOUNDARIES = (
    re.compile(r"(?<=\S) |(?<=[^\W_])[\r\n]"),  # a space after a word, or a line break after a letter or digit
    re.compile("(?<=[^\\W_])[\u3001\u3002\uff0c]"),  # commas and full stops of scripts that have no spaces
)
SURROGATE = re.compile("[\ud800-\udfff]")
NOT_UTF8 = "is not valid UTF-8. Save the file as UTF-8."


class TextReader(Reader):
    format = "text"

    def extents(self, size: int) -> list[Extent]:
        return byte_extents(self.file, min(size, LARGEST_EXTENT))

    def rows(self, extent: Extent) -> Iterator[Row]:
        for row in self._fragments(extent):
            text = str(row.value)
            if text.isspace() and self._is_blank:
                return
            if has_surrogate(text):  # bytes that are not UTF-8 were decoded as surrogates
                in_overlap_only = not SURROGATE.search(text, row.overlap)
                row = row._replace(value=SURROGATE.sub("\ufffd", text) if in_overlap_only else BadRow(NOT_UTF8))
            yield row

    def place(self, extent: Extent, index: int) -> str:
        """The line of the fragment's first bad byte, or else the line on which it starts."""
        breaks = 0
        for number, row in enumerate(islice(self._fragments(extent), index + 1)):
            text = str(row.value)
            if number < index:
                breaks += text.count("\n", row.overlap)
            elif bad := SURROGATE.search(text, row.overlap):
                breaks += text.count("\n", row.overlap, bad.start())
        first, last = _context_range(extent.start, extent.start)
        start = first + _byte_boundary(self.file.read_bytes(first, last), extent.start - first, self.file.size - first)
        return f"line {line_number(self.file, start) + breaks}"

    def _fragments(self, extent: Extent) -> Iterator[Row]:
        if self.file.codec:
            return into_fragments(self._segments())
        first, last = _context_range(extent.start, extent.stop)
        content = self.file.read_bytes(first, last)
        # From here on, offsets count from the start of `content`.
        end_of_file = self.file.size - first
        start = _byte_boundary(content, extent.start - first, end_of_file)
        stop = _byte_boundary(content, extent.stop - first, end_of_file)
        before = _decode(content[:start], starts_file=first == 0)
        text = _decode(content[start:stop], starts_file=first + start == 0)
        return into_fragments([text], before, ends=stop == end_of_file)

    def _segments(self, stop: int | None = None) -> Iterator[str]:
        with self._reading(lambda: "as text,"), self.file.open(0, self.file.codec, stop) as stream:
            text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
            yield from iter(functools.partial(text.read, REACH), "")

    @functools.cached_property
    def _is_blank(self) -> bool:
        return all(segment.isspace() for segment in self._segments(stop=0))


def fragments(text: str) -> Iterator[Row]:
    """One Row, or several if the text is long."""
    if len(text) <= FRAGMENT:
        return iter([Row(text)])
    return into_fragments(text[start:stop] for start, stop in ranges(len(text), FRAGMENT))


def into_fragments(segments: Iterable[str], before: str = "", ends: bool = True) -> Iterator[Row]:
    """Regroups segments of any length into fragments. The text follows `before` in its document."""
    overlap, rest = _overlap(before), ""
    for segment in segments:
        rest += segment
        while len(rest) > FRAGMENT + REACH:
            boundary = _safe_boundary(rest, FRAGMENT, FRAGMENT + REACH) or FRAGMENT
            value = overlap + rest[:boundary]
            yield Row(value, overlap=len(overlap), ends=False)
            overlap, rest = _overlap(value), rest[boundary:]
    if rest:
        yield Row(overlap + rest, overlap=len(overlap), ends=ends)


def utf8_segments(content: bytes | bytearray) -> Iterator[str]:
    view = memoryview(content)
    return codecs.iterdecode((bytes(view[start:stop]) for start, stop in ranges(len(view), FRAGMENT)), "utf-8-sig")


def has_surrogate(text: str) -> bool:
    if text.isascii():
        return False
    try:
        text.encode()  # many times faster than a search
    except UnicodeEncodeError:
        return True
    return False


def line_number(file: DataFile, offset: int) -> int:
    """The number of the line that holds the decompressed byte at `offset`."""
    number, decoder = 1, io.IncrementalNewlineDecoder(None, translate=True)
    with file.open(0, file.codec, offset) as stream:
        for start, stop in ranges(offset, FRAGMENT):
            number += decoder.decode(stream.read(stop - start).decode("latin-1"), final=stop == offset).count("\n")
    return number


def _safe_boundary(text: str, start: int, stop: int) -> int | None:
    for pattern in SAFE_BOUNDARIES:
        if found := pattern.search(text, start, stop):
            return found.start()
    return None


def _overlap(before: str) -> str:
    """The end of `before` that the next fragment repeats. It begins at a space or a line break if there is one."""
    tail = before[-MOST_OVERLAP:]
    last_space = tail.rfind(" ", 0, -LEAST_OVERLAP)
    last_line_break = tail.rfind("\n", 0, -LEAST_OVERLAP)
    return tail[max(last_space, last_line_break, 0) :]


def _context_range(start: int, stop: int) -> tuple[int, int]:
    """The range of bytes needed to find the boundaries near `start` and `stop`, and the overlap before `start`."""
    return max(start - CHARACTER_BYTES * (MOST_OVERLAP + 1), 0), stop + CHARACTER_BYTES + REACH


def _byte_boundary(content: bytes, at: int, end_of_file: int) -> int:
    """The first boundary at or after byte `at`. Only nearby bytes decide it, so neighbouring extents agree."""
    if at == 0:
        return 0
    following = content[at : at + CHARACTER_BYTES - 1]
    at += len(following) - len(following.lstrip(CONTINUATION_BYTES))  # move to the start of a character
    previous = content[max(at - CHARACTER_BYTES, 0) : at].decode(errors="surrogateescape")[-1:]
    text = previous + content[at : at + REACH].decode(errors="surrogateescape")
    if boundary := _safe_boundary(text, 1, len(text)):
        return at + len(text[1:boundary].encode(errors="surrogateescape"))
    if at + REACH >= end_of_file:
        return end_of_file
    return at + 1 if text.startswith("\r\n") else at  # never between the two bytes of a CRLF


def _decode(content: bytes, starts_file: bool) -> str:
    text = content.decode("utf-8-sig" if starts_file else "utf-8", "surrogateescape")
    return text.replace("\r\n", "\n").replace("\r", "\n")
