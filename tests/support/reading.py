"""Reads a file through its reader alone."""

from pathlib import Path

import fsspec
import numpy as np

from llmtrain.data.files import DataFile
from llmtrain.data.readers.base import BadRow, ReadOptions
from llmtrain.data.readers.formats import open_reader


def reader(name, content=None, **options):
    """The reader of a path or URL. If `content` is given, it is written there first."""
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return open_reader(DataFile.at(*fsspec.url_to_fs(str(name))), ReadOptions(**options))


def rows(file, size=1 << 22):
    """All Rows, checked against what their extents state. The first bad one is raised."""
    found = []
    for extent in file.extents(size):
        some = list(file.rows(extent))
        for index, row in enumerate(some):
            if isinstance(row.value, BadRow):
                raise file.fault(file.place(extent, index), row.value)
        assert extent.size > 0
        assert extent.rows in (None, sum(not row.overlap for row in some))
        assert extent.tokens is None or extent.tokens == sum(max(len(row.value) - 1, 0) for row in some)
        found += some
    return found


def documents(some_rows):
    """The rows' values, with fragments joined and with ids as lists."""
    found, continues = [], False
    for row in some_rows:
        value = row.value.tolist() if isinstance(row.value, np.ndarray) else row.value
        assert bool(row.overlap) == continues
        if continues:
            assert found[-1][-row.overlap :] == value[: row.overlap] and len(value) > row.overlap
            found[-1] += value[row.overlap :]
        else:
            found.append(value)
        continues = not row.ends
    assert not continues
    return found


def read(name, content=None, size=1 << 22, **options):
    return documents(rows(reader(name, content, **options), size))


def skipping(name, content=None, **options):
    """Every row's value, except that a bad row gives its place in the file."""
    file = reader(name, content, **options)
    return [
        file.place(extent, index) if isinstance(row.value, BadRow) else row.value
        for extent in file.extents(40)
        for index, row in enumerate(file.rows(extent))
    ]
