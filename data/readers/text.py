"""A file of running text: one document, in fragments that are cut where tokenization cannot change."""

import codecs
import functools
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import BadRow, Extent, Reader, Row, byte_extents, ranges

FRAGMENT = 1 << 20  # characters
REACH = 1 << 16  # how far ahead a good place to cut is looked for
LEAST_OVERLAP, MOST_OVERLAP = 64, 512
LARGEST_EXTENT = 16 << 20  # it is read in one piece
CHARACTER_BYTES = 4  # at most
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # in UTF-8, no character starts with one

GOOD_CUTS = (
    re.compile(r"(?<=\S) |(?<=[^\W_])[\r\n]"),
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
            if has_surrogate(text):  # which is what bytes that are not UTF-8 became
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
        first, last = _around(extent.start, extent.start)
        start = first + _byte_cut(self.file.read_bytes(first, last), extent.start - first, self.file.size - first)
        return f"line {line_number(self.file, start) + breaks}"

    def _fragments(self, extent: Extent) -> Iterator[Row]:
        if self.file.codec:
            return join_and_cut(self._pieces())
        first, last = _around(extent.start, extent.stop)
        content = self.file.read_bytes(first, last)
        start, stop = (_byte_cut(content, at - first, self.file.size - first) for at in (extent.start, extent.stop))
        before, text = _decode(content[:start], first == 0), _decode(content[start:stop], first + start == 0)
        return join_and_cut([text], before, ends=first + stop == self.file.size)

    def _pieces(self, stop: int | None = None) -> Iterator[str]:
        with self._reading(lambda: "as text,"), self.file.open(0, self.file.codec, stop) as stream:
            text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
            yield from iter(functools.partial(text.read, REACH), "")

    @functools.cached_property
    def _is_blank(self) -> bool:
        return all(piece.isspace() for piece in self._pieces(stop=0))


def fragments(text: str) -> Iterator[Row]:
    """One Row, or several if the text is long."""
    if len(text) <= FRAGMENT:
        return iter([Row(text)])
    return join_and_cut(text[start:stop] for start, stop in ranges(len(text), FRAGMENT))


def join_and_cut(pieces: Iterable[str], before: str = "", ends: bool = True) -> Iterator[Row]:
    """The fragments of a text that arrives in pieces, and that follows `before` in its document."""
    overlap, rest = _overlap(before), ""
    for piece in pieces:
        rest += piece
        while len(rest) > FRAGMENT + REACH:
            cut = _good_cut(rest, FRAGMENT, FRAGMENT + REACH) or FRAGMENT
            value = overlap + rest[:cut]
            yield Row(value, overlap=len(overlap), ends=False)
            overlap, rest = _overlap(value), rest[cut:]
    if rest:
        yield Row(overlap + rest, overlap=len(overlap), ends=ends)


def utf8_pieces(content: bytes | bytearray) -> Iterator[str]:
    view = memoryview(content)
    return codecs.iterdecode((bytes(view[start:stop]) for start, stop in ranges(len(view), FRAGMENT)), "utf-8-sig")


def has_surrogate(text: str) -> bool:
    try:
        return not (text.isascii() or text.encode())  # many times faster than a search
    except UnicodeEncodeError:
        return True


def line_number(file: DataFile, offset: int) -> int:
    """Of the line that holds the decompressed byte at `offset`."""
    number, decoder = 1, io.IncrementalNewlineDecoder(None, translate=True)
    with file.open(0, file.codec, offset) as stream:
        for start, stop in ranges(offset, FRAGMENT):
            number += decoder.decode(stream.read(stop - start).decode("latin-1"), final=stop == offset).count("\n")
    return number


def _good_cut(text: str, start: int, stop: int) -> int | None:
    return next((found.start() for pattern in GOOD_CUTS if (found := pattern.search(text, start, stop))), None)


def _overlap(before: str) -> str:
    """The end of `before`, from the start of a word."""
    tail = before[-MOST_OVERLAP:]
    return tail[max(0, *(tail.rfind(space, 0, -LEAST_OVERLAP) for space in " \n")) :]


def _around(start: int, stop: int) -> tuple[int, int]:
    """The bytes that fusion_barrier the cuts near `start` and `stop`, and the overlap before the first."""
    return max(start - CHARACTER_BYTES * (MOST_OVERLAP + 1), 0), stop + CHARACTER_BYTES + REACH


def _byte_cut(content: bytes, at: int, end_of_file: int) -> int:
    """The first place to cut from `at` on. It depends only on the bytes nearby, so neighbouring extents agree."""
    if at == 0:
        return 0
    following = content[at : at + CHARACTER_BYTES - 1]
    at += len(following) - len(following.lstrip(CONTINUATION_BYTES))
    previous = content[max(at - CHARACTER_BYTES, 0) : at].decode(errors="surrogateescape")[-1:]
    text = previous + content[at : at + REACH].decode(errors="surrogateescape")
    if cut := _good_cut(text, 1, len(text)):
        return at + len(text[1:cut].encode(errors="surrogateescape"))
    if at + REACH >= end_of_file:
        return end_of_file
    return at + text.startswith("\r\n")


def _decode(content: bytes, starts_file: bool) -> str:
    text = content.decode("utf-8-sig" if starts_file else "utf-8", "surrogateescape")
    return text.replace("\r\n", "\n").replace("\r", "\n")
