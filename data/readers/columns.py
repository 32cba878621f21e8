"""Turns a record, which maps column names to values, into a Row. Every format with columns uses this."""

from array import array
from collections.abc import Iterable, Mapping

import numpy as np

from llmtrain.data.readers.base import BadRow, ReadOptions, Row
from llmtrain.presets.errors import suggest

MASK_COLUMNS = ("attention_mask", "labels")
NOT_SCORED = -100  # the label that transformers leaves out of the loss


def record_row(record: Mapping[str, object], options: ReadOptions) -> Row:
    """Text may be bytes, and ids and masks may be lists or arrays."""
    column = options.column
    if column not in record:
        return Row(no_such_column(column, record))
    value = record[column]
    if value is None or isinstance(value, str):
        return Row(value)
    try:
        if isinstance(value, bytes):
            return Row(_text(value, column))
        ids = _ids(value, column)
        return _masked(ids, record, column) if options.use_masks else Row(ids)
    except BadRow as error:
        return Row(BadRow(*error.args))  # without the traceback, which would keep the record alive


def no_such_column(column: str, columns: Iterable[str]) -> BadRow:
    choices = sorted(columns)
    return BadRow(f"has no column {column!r}; set data.column. {suggest(column, choices) if choices else ''}".strip())


def wrong_kind(column: str, kind: object) -> BadRow:
    return BadRow(f"holds {kind} in column {column!r}, not text or a list of token ids. Set data.column to another.")


def _text(value: bytes, column: str) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise BadRow(f"holds bytes that are not UTF-8 in column {column!r}. Set data.column to text.") from None


def _ids(value: object, column: str) -> np.ndarray:
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "iu":
            raise wrong_kind(column, "floats")
        return value
    if not isinstance(value, list):
        raise wrong_kind(column, type(value).__name__)
    try:
        return np.frombuffer(array("q", value), np.int64)  # unlike NumPy, array refuses to round a float
    except (TypeError, OverflowError):
        if None in value:
            raise BadRow("holds a null among its token ids. Mend the row.") from None
        if isinstance(value[0], str | bytes | dict | list):
            kind = "strings" if isinstance(value[0], str | bytes) else f"{type(value[0]).__name__}s"
            raise wrong_kind(column, f"a list of {kind}") from None
        raise BadRow("holds a list with something that is not a token id. Mend the row.") from None


def _masked(ids: np.ndarray, record: Mapping[str, object], column: str) -> Row:
    """Drops the `ids` [n] that attention_mask hides, and marks those that the labels score."""
    attended = None if column == "attention_mask" else _mask(record.get("attention_mask"), "attention_mask", len(ids))
    labels = None if column == "labels" else _mask(record.get("labels"), "labels", len(ids))
    if attended is not None:
        kept = attended == 1
        if not (kept | (attended == 0)).all():
            raise _bad_mask("values other than 0 and 1 in attention_mask")
        ids = ids[kept]
        if labels is not None:
            labels = labels[kept]
    if labels is None:
        return Row(ids)
    scored = labels != NOT_SCORED
    if (labels != ids)[scored].any():
        shifted = (labels[:-1] == ids[1:])[scored[:-1]].all() and scored[:-1].any()
        raise _bad_mask(f"labels that are {'already shifted by one' if shifted else 'neither its ids nor -100'}")
    return Row(ids, None if scored.all() else scored)


def _mask(values: object, name: str, length: int) -> np.ndarray | None:
    if not isinstance(values, list | np.ndarray):  # the column is absent, or it labels the whole row with a class
        return None
    if len(values) != length:
        raise _bad_mask(f"{length} ids but {len(values)} values in {name}")
    try:
        return np.frombuffer(array("d", values)) if isinstance(values, list) else values
    except (TypeError, OverflowError):
        raise _bad_mask(f"something other than numbers in {name}") from None


def _bad_mask(cause: str) -> BadRow:
    return BadRow(f"has {cause}. Mend the row, or set data.use_masks=false to train on the ids alone.")
