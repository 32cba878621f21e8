"""CSV and TSV. A row that could be read in two ways is a fault, never a guess."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice

from llmtrain.data.readers.base import BadRow, Extent, Reader, Row, whole_file
from llmtrain.data.readers.delimited_header import HEAD_LINES, Header, find_header, likely_names
from llmtrain.data.readers.text import NOT_UTF8, has_surrogate
from llmtrain.presets.errors import UserError

LONGEST_FIELD = 1 << 28  # characters, which also bounds what an unclosed quote can swallow
SAMPLE_CHARACTERS = 1 << 20
UNCLOSED_FIELD = r'"[^"]*+(?:""[^"]*+)*+'  # an opening quote, then text in which each quote is doubled
QUOTED_FIELD = UNCLOSED_FIELD + '"'
# Any number of TSV fields, each of which is either properly quoted or free of quotes.
QUOTED_TSV = re.compile(rf'(?:(?:{QUOTED_FIELD}|[^"\t\n]*+)(?:[\t\n]|\Z))*+')
OPEN_QUOTE = re.compile(UNCLOSED_FIELD)
# A quoted TSV field that holds a doubled quote, which only a writer that quotes would produce.
ESCAPED_QUOTE_IN_TSV = re.compile(r'(?:^|\t)"[^"\t\n]*+(?:""[^"\t\n]*+)++"(?=\t|$)', re.MULTILINE)

csv.field_size_limit(max(csv.field_size_limit(), LONGEST_FIELD))
LIST_OF_IDS = re.compile(r"\[\s*\d[\d\s,.]*\]")  # as Python or NumPy prints one


class CsvReader(Reader):
    format = "csv"
    usual_delimiter = ","

    def extents(self, size: int) -> list[Extent]:
        first = [row.value for _, row in islice(self._numbered_rows(stop=0), 5)]
        if first and all(isinstance(value, str) and LIST_OF_IDS.fullmatch(value) for value in first):
            raise UserError(
                f"{self.name} holds lists of token ids in column {self.options.column!r}, and a cell can only be "
                "text. Save the ids as Parquet or JSONL, or set data.column to the text."
            )
        return whole_file(self.file) if first else []

    def rows(self, extent: Extent) -> Iterator[Row]:
        return (row for _, row in self._numbered_rows())

    def place(self, extent: Extent, index: int) -> str:
        line_number, _ = next(islice(self._numbered_rows(), index, None))
        return f"line {line_number}"

    def columns(self) -> list[str]:
        with self._open(stop=0) as lines:
            head = list(islice(lines, HEAD_LINES))
        try:
            header = self._header(head)
        except UserError:
            return likely_names(head, self._delimiters(head))
        return [name for name in header.names if name] if header else []

    @contextmanager
    def _open(self, stop: int | None = None) -> Iterator[Iterator[str]]:
        with self._reading(lambda: f"as {self.format.upper()},"), self.file.open(0, self.file.codec, stop) as stream:
            yield io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")

    def _delimiters(self, head: list[str]) -> list[str]:
        if stated := self.options.delimiter:
            stated = "\t" if stated.lower() in ("tab", "\\t") else stated
            if len(stated) != 1 or stated in '"\r\n':
                raise UserError(f"data.delimiter cannot be {stated!r}. Use tab, or one character such as ';'.")
            return [stated]
        if head and (excel := re.match(r'"?sep=([^"\n])', head[0], re.IGNORECASE)):
            return [excel[1]]
        return list(dict.fromkeys(self.usual_delimiter + ",;\t|"))

    def _header(self, head: list[str]) -> Header | None:
        try:
            return find_header(head, self._delimiters(head), self.options.column)
        except BadRow as error:
            raise UserError(f"{self.name} {error}") from None

    def _numbered_rows(self, stop: int | None = None) -> Iterator[tuple[int, Row]]:
        """Yields (the number of the row's first line, the row)."""
        with self._open(stop) as lines:
            head = list(islice(lines, HEAD_LINES))
            if header := self._header(head):
                number = header.line + 1
                try:
                    for fields, line_count in _records(chain(head[header.line :], lines), header):
                        if any(map(str.strip, fields)) and not header.is_repeated_by(fields):
                            yield number, Row(_value(fields, line_count, header))
                        number += line_count
                except csv.Error as error:
                    raise self.fault(f"line {number}", _bad_quote(error)) from None


class TsvReader(CsvReader):
    format = "tsv"
    usual_delimiter = "\t"


def _records(lines: Iterator[str], header: Header) -> Iterator[tuple[list[str], int]]:
    """Each record's fields, and how many lines it takes."""
    quoting = True
    if header.delimiter == "\t" and not header.quoted:
        # Some writers of TSV quote as CSV does, and others never. The lines from the first quote on show which.
        for line in lines:
            if '"' in line:
                sample, is_whole = _sample(chain([line], lines))
                quoting, lines = _is_quoted_tsv(sample, is_whole, len(header.names)), chain(sample, lines)
                break
            yield line.removesuffix("\n").split("\t"), 1
    if not quoting:
        yield from ((line.removesuffix("\n").split("\t"), 1) for line in lines)
        return
    records, done = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True), 0
    for fields in records:
        yield fields, records.line_num - done
        done = records.line_num


def _sample(lines: Iterator[str]) -> tuple[list[str], bool]:
    """Takes about SAMPLE_CHARACTERS of lines, and says whether those were all that were left."""
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        size += len(line)
        if size > SAMPLE_CHARACTERS:
            return sample, False
    return sample, True


def _is_quoted_tsv(sample: list[str], is_whole: bool, width: int) -> bool:
    """Whether the quotes in these lines enclose fields, as in CSV, or are plain text. Rows have `width` fields."""
    text = "".join(sample)
    if ESCAPED_QUOTE_IN_TSV.search(text):
        return True
    parsed = QUOTED_TSV.match(text)
    rest = text[parsed.end() :] if parsed else text
    if rest and (is_whole or not OPEN_QUOTE.fullmatch(rest)):
        return False
    # The quotes pair up. But if a pair spans lines that are each a full row, they are two bare quotes.
    spans_lines = any(line.count('"') % 2 for line in sample)
    lines_are_full_rows = width > 1 and all(line.count("\t") == width - 1 for line in sample if line.strip())
    return not (spans_lines and lines_are_full_rows)


def _value(fields: list[str], line_count: int, header: Header) -> str | BadRow:
    width = len(header.names)
    if len(fields) != width or any(fields[header.named_width :]):
        found = "1 field" if len(fields) == 1 else f"{len(fields)} fields"
        wanted = width if len(fields) != width else header.named_width
        spelled = "tab" if header.delimiter == "\t" else repr(header.delimiter)
        return BadRow(
            f"has {found}, but the header has {wanted}. Give it as many, with double quotes "
            f"around text that holds a {spelled} or a line break, or set data.delimiter to the file's separator."
        )
    if line_count > 1 and _swallows_rows(fields, header):
        return BadRow(
            f"opens a quote that takes in the next {line_count - 1} rows. Close it, or double it if it is text."
        )
    text = fields[header.column]
    return BadRow(NOT_UTF8) if has_surrogate(text) else text


def _swallows_rows(fields: list[str], header: Header) -> bool:
    """Whether a stray quote has joined several rows into one record.

    The sign of that is that each line would be a full row by itself, with a number in the same column.
    """
    lines = [line for line in header.delimiter.join(fields).split("\n") if line]
    if len(fields) == 1 or len(lines) == 1 or any(line.count(header.delimiter) != len(fields) - 1 for line in lines):
        return False
    columns = zip(*(line.split(header.delimiter) for line in lines), strict=True)
    return any(all(cell.isdecimal() for cell in column) for column in columns)


def _bad_quote(error: csv.Error) -> BadRow:
    if "expected after" in str(error):
        return BadRow('has a quoted field that is not closed, or that holds a single ". Inside quotes, write it as "".')
    if "limit" in str(error):
        return BadRow(f"has a field of over {LONGEST_FIELD:,} characters. Close its quote, or use JSONL for such rows.")
    return BadRow("opens a quote that is never closed. Close it, or copy the file again if it is cut short.")
