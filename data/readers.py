"""One reader a file format. Each counts its rows and reads any range of them as text."""

import json
import os
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, Protocol, TextIO

from llmtrain.presets.errors import UserError, suggest


class Reader(Protocol):
    name: str
    format: str
    rows: int
    text_bytes: int  # roughly, once decompressed
    checksum: int

    def read(self, start: int, stop: int) -> list[str]: ...


class MemoryReader:
    format = "built-in"

    def __init__(self, name: str, texts: Sequence[str]) -> None:
        self.name, self.texts = name, texts
        whole = "".join(texts).encode()
        self.rows, self.text_bytes, self.checksum = len(texts), len(whole), zlib.crc32(whole)

    def read(self, start: int, stop: int) -> list[str]:
        return list(self.texts[start:stop])


class _FileVersion:
    """Row counts and positions hold only for the file as it was opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.opened = self._now()

    def check(self) -> None:
        if self._now() != self.opened:
            raise UserError(f"{self.path} changed while it was being read. Restore it, then run the command again.")

    def _now(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


class TextReader:
    """One document a line. Blank lines are not rows."""

    format = "text"

    def __init__(self, path: Path, column: str) -> None:
        self.path, self.name, self.column = path, str(path), column
        self.version = _FileVersion(path)
        self.offsets = array("q")
        self.text_bytes = self.checksum = offset = 0
        # Every line is parsed now: mending one in mid-run would change the data under the run's checkpoints.
        with self._open() as file:
            for number, line in enumerate(file, 1):
                if not _is_blank(line):
                    try:
                        text = self._text(line).encode() + b"\n"
                    except UnicodeEncodeError:
                        raise UserError(f"{path}, line {number} escapes half of a surrogate pair. Remove it.") from None
                    except UnicodeDecodeError:
                        raise UserError(f"{path}, line {number} is not valid UTF-8. Save the file as UTF-8.") from None
                    except ValueError as error:
                        raise UserError(f"{path}, line {number} {error}") from None
                    self.offsets.append(offset)
                    self.text_bytes += len(text)
                    self.checksum = zlib.crc32(text, self.checksum)
                offset += len(line)
        self.rows = len(self.offsets)

    def read(self, start: int, stop: int) -> list[str]:
        self.version.check()
        with self._open() as file:
            file.seek(self.offsets[start])
            return [self._text(line) for line in islice(filterfalse(_is_blank, file), stop - start)]

    def _open(self) -> TextIO:
        # Latin-1 maps bytes to characters one to one, so lines of any ending can be measured before they are decoded.
        return self.path.open(encoding="latin-1", newline="")

    def _text(self, line: str) -> str:
        return line.rstrip("\r\n").encode("latin-1").decode("utf-8-sig")


def _is_blank(line: str) -> bool:
    return not line.removeprefix("\xef\xbb\xbf").strip(" \t\r\n")


class JsonlReader(TextReader):
    format = "jsonl"

    def _text(self, line: str) -> str:
        try:
            record = json.loads(super()._text(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"is not JSON ({error.msg}, column {error.colno}). Write one object a line.") from None
        except RecursionError:
            raise ValueError("nests too deeply to parse. Flatten the record.") from None
        if not isinstance(record, dict):
            raise ValueError('is not a JSON object. Write one a line, such as {"text": "..."}.')
        if self.column not in record:
            raise ValueError(_no_such_column(self.column, list(record)))
        text = record[self.column]
        if not isinstance(text, str | None):
            raise ValueError(_not_text(self.column, type(text).__name__))
        return text or ""


class ParquetReader:
    format = "parquet"

    def __init__(self, path: Path, column: str) -> None:
        self.name, self.column = str(path), column
        self.version = _FileVersion(path)
        with self._open() as file:
            schema, metadata = file.schema_arrow, file.metadata
        if column not in schema.names:
            raise UserError(f"{self.name} {_no_such_column(column, schema.names)}")
        kind = schema.field(column).type
        if "string" not in str(kind) or kind.num_fields:
            raise UserError(f"{self.name} {_not_text(column, str(kind))}")
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        self.group_rows = [group.num_rows for group in groups]
        self.rows, self.text_bytes = metadata.num_rows, sum(group.total_byte_size for group in groups)
        with path.open("rb") as raw:  # the footer holds the size and statistics of every column chunk
            raw.seek(-metadata.serialized_size - 8, os.SEEK_END)
            self.checksum = zlib.crc32(raw.read())

    def read(self, start: int, stop: int) -> list[str]:
        self.version.check()
        texts: list[str] = []
        group = row = 0
        while row + self.group_rows[group] <= start:
            row += self.group_rows[group]
            group += 1
        with self._open() as file:
            # Streamed in small batches, because one row group can be larger than memory.
            groups = range(group, len(self.group_rows))
            for batch in file.iter_batches(max(stop - start, 64), groups, [self.column], use_threads=False):
                texts += batch.column(0)[max(start - row, 0) : stop - row].to_pylist()
                row += len(batch)
                if row >= stop:
                    break
        return [text or "" for text in texts]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with pq.ParquetFile(
                self.name, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            ) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise UserError(f"{self.name} cannot be read as Parquet: {reason}. Copy or write it again.") from None


def _no_such_column(column: str, columns: list[str]) -> str:
    return f"has no column {column!r}; set data.column. {suggest(column, columns)}"


def _not_text(column: str, kind: str) -> str:
    return f"holds {kind} in column {column!r}, not text. Set data.column to a column of text."


READERS: dict[str, type[TextReader] | type[ParquetReader]] = {
    ".parquet": ParquetReader,
    ".jsonl": JsonlReader,
    ".ndjson": JsonlReader,
    ".json": JsonlReader,
    ".txt": TextReader,
}
