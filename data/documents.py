"""Turns a file's rows into documents: token ids between a start mark and an end mark, checked and counted."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llmtrain.data.readers.base import BadRow, Extent, Reader, Row
from llmtrain.data.readers.text import fragments
from llmtrain.data.token_file import TokenWriter, token_ids
from llmtrain.data.tokenization.tokenizer import Tokenizer
from llmtrain.presets.errors import UserError

# Rows are tokenized in chunks, large enough to keep the tokenizer's threads busy and small enough to hold in memory.
CHUNK_ROWS, CHUNK_SIZE = 4096, 2 << 20
MAX_VOCABULARY = 2**31
NO_IDS = np.empty(0, np.int64)


class RowError(UserError):
    """A fault that data.skip_bad_rows would pass over."""

    def __init__(self, message: object, in_first_row: bool = False) -> None:
        super().__init__(message)
        self.in_first_row = in_first_row  # then the whole file is likely to be at fault


class Counts(NamedTuple):
    """What some rows hold. The token cache's digests include the names and the order of these fields."""

    rows: int = 0
    tokens: int = 0
    scored: int = 0  # the tokens that count in the loss
    text_bytes: int = 0
    text_rows: int = 0  # in text_rows and id_rows, each fragment of a long document counts as a row
    id_rows: int = 0
    empty_rows: int = 0
    null_rows: int = 0
    skipped_rows: int = 0
    largest_id: int = 0
    checksum: int = 0


def total(counts: Iterable[Counts]) -> Counts:
    """Adds up the counts. `largest_id` is their maximum, and `checksum` is a checksum of their checksums."""
    *summed, largest_ids, checksums = zip(Counts(), *counts, strict=True)
    checksum = zlib.crc32(np.array(checksums, "<u4").data)
    return Counts._make([*map(sum, summed), max(largest_ids), checksum])


@dataclass(frozen=True)
class Encoder:
    """Turns rows into documents, and writes them to a token file."""

    tokenizer: Tokenizer
    mark_ids: bool = False  # whether rows of ids get marks too, as rows of text always do
    skip_bad_rows: bool = False
    vocab_size: int = MAX_VOCABULARY

    @property
    def fingerprint(self) -> str:
        """Everything that the documents depend on. The vocabulary's size matters only when bad rows are skipped."""
        id_limit = self.vocab_size if self.skip_bad_rows else False
        return repr((self.tokenizer.fingerprint, self.mark_ids, id_limit))

    def write(
        self,
        reader: Reader,
        extent: Extent,
        writer: TokenWriter,
        holds_ids: Callable[[], bool],
        on_tokens: Callable[[int], None],
    ) -> Counts:
        """Writes the documents of one extent, and returns their counts.

        `holds_ids` is called only for a null row, which stands for an empty list among ids and an empty text among
        texts.
        """
        chunks = []
        for indexes, rows in _chunks(reader.rows(extent)):
            try:
                chunks.append(self._write_chunk(rows, writer, holds_ids))
            except _BadRowAt as bad:
                index = indexes[bad.number]
                fault = reader.fault(reader.place(extent, index), bad.fault)
                raise RowError(fault, in_first_row=extent.start == index == 0) from None
            on_tokens(chunks[-1].tokens)
        return total(chunks)

    def refuse_id(self, reader: Reader, extent: Extent, largest_id: int) -> None:
        """Raises an error that names the row with `largest_id`. JAX would accept the id without complaint."""
        for index, row in enumerate(reader.rows(extent)):
            if isinstance(row.value, np.ndarray) and (row.value == largest_id).any():
                raise RowError(
                    f"{reader.name}, {reader.place(extent, index)} holds the id {largest_id}, outside the vocabulary "
                    f"of {self.vocab_size}. Set data.tokenizer to the one that made the ids, or model.vocab_size to "
                    f"{largest_id + 1} or more."
                )

    def _write_chunk(self, rows: list[Row], writer: TokenWriter, holds_ids: Callable[[], bool]) -> Counts:
        nulls = sum(row.value is None for row in rows)
        empty = sum(isinstance(row.value, str | np.ndarray) and not len(row.value) for row in rows)
        id_rows = sum(isinstance(row.value, np.ndarray) for row in rows)
        text_rows = sum(isinstance(row.value, str) for row in rows)
        if nulls:
            null = Row(NO_IDS if holds_ids() else "")
            rows = [null if row.value is None else row for row in rows]
        texts = [row for row in rows if isinstance(row.value, str)]
        encoded = iter(self.tokenizer.encode([str(row.value) for row in texts]))

        documents, skipped = [], 0
        for number, row in enumerate(rows):
            try:
                document = self._from_text(row, next(encoded)) if isinstance(row.value, str) else self._from_ids(row)
            except BadRow as fault:
                if not self.skip_bad_rows:
                    raise _BadRowAt(number, fault) from None
                document, skipped = NO_IDS, skipped + 1
            documents.append(document if len(document) else np.zeros(1, np.int32))  # a single id holds no token

        ids = np.concatenate(documents, dtype=np.int32, casting="unsafe")
        lengths = [len(document) - 1 for document in documents]
        writer.add(ids, lengths, continues=bool(rows[0].overlap))
        masked = ids.min() < 0  # ids that are not scored are stored as negative numbers
        unscored = sum(int(np.count_nonzero(document[1:] < 0)) for document in documents) if masked else 0
        return Counts(
            rows=sum(not row.overlap for row in rows),
            tokens=sum(lengths),
            scored=sum(lengths) - unscored,
            text_bytes=sum(_utf8_size(str(row.value)[row.overlap :]) for row in texts),
            text_rows=text_rows,
            id_rows=id_rows,
            empty_rows=empty,
            null_rows=nulls,
            skipped_rows=skipped,
            largest_id=int((token_ids(ids) if masked else ids).max()),
            checksum=zlib.crc32(np.array(lengths, "<i8").data, zlib.crc32(ids.data)),
        )

    def _from_text(self, row: Row, ids: np.ndarray) -> np.ndarray:
        """`ids` [n] is the row's text, encoded without marks."""
        if row.overlap:  # drop the ids that the fragment repeats, except the last, which is its first input
            (repeated,) = self.tokenizer.encode([str(row.value)[: row.overlap]])
            ids = ids[max(len(repeated) - 1, 0) :]
        return self._marked(row, ids)

    def _from_ids(self, row: Row) -> np.ndarray:
        if isinstance(row.value, BadRow):
            raise row.value
        ids = np.asarray(row.value)
        # Unless rows are skipped, Part.check_vocabulary checks the ids later, so that the cache serves any model.
        limit = self.vocab_size if self.skip_bad_rows else MAX_VOCABULARY
        if len(ids) and not 0 <= ids.min() <= ids.max() < limit:
            raise BadRow(f"holds {ids.min() if ids.min() < 0 else ids.max()}, which is not a token id. Mend the row.")
        if row.scored is not None:
            ids = ids.astype(np.int32)
            ids = np.where(row.scored, ids, ~ids)
        return self._marked(row, ids) if self.mark_ids else ids

    def _marked(self, row: Row, ids: np.ndarray) -> np.ndarray:
        """Puts the start mark before `ids` [n] and the end mark after them.

        A mark is left out if the row already has it, or if the document goes on in another fragment on that side.
        """
        bos, eos = self.tokenizer.bos, self.tokenizer.eos
        has_bos = bool(row.overlap) or (len(ids) > 0 and int(ids[0]) in (bos, ~bos))
        ids_after_bos = len(ids) - 1 if has_bos else len(ids)  # bos may equal eos, and one id cannot be both
        has_eos = not row.ends or (ids_after_bos > 0 and int(ids[-1]) in (eos, ~eos))
        start = 0 if has_bos else 1
        stop = start + len(ids)
        document = np.empty(stop if has_eos else stop + 1, np.int32)
        document[0], document[-1] = bos, eos  # `ids` overwrites a mark that is not needed
        document[start:stop] = ids
        return document


class _BadRowAt(Exception):
    """The fault of the row with this `number` in its chunk."""

    def __init__(self, number: int, fault: BadRow) -> None:
        self.number, self.fault = number, fault


def _utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _chunks(rows: Iterator[Row]) -> Iterator[tuple[list[int], list[Row]]]:
    """Yields chunks of rows, with the index in `rows` of each row. A long text is split into fragments first.

    Only the first row of a chunk may continue a document, as TokenWriter.add requires.
    """
    indexes: list[int] = []
    chunk: list[Row] = []
    size = 0
    for index, whole in enumerate(rows):
        is_long = isinstance(whole.value, str) and len(whole.value) > CHUNK_SIZE and whole.ends and not whole.overlap
        for row in fragments(str(whole.value)) if is_long else (whole,):
            if chunk and (row.overlap or size >= CHUNK_SIZE or len(chunk) == CHUNK_ROWS):
                yield indexes, chunk
                indexes, chunk, size = [], [], 0
            indexes.append(index)
            chunk.append(row)
            size += len(row.value) if isinstance(row.value, str | np.ndarray) else 0
    if chunk:
        yield indexes, chunk
