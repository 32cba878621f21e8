"""A copy of a remote file in the cache, for a library that opens only paths."""

import shutil
from pathlib import Path

from llmtrain.data.cache import Cache, digest
from llmtrain.data.files import LARGE_REQUEST, DataFile


def local_copy(file: DataFile, cache_dir: str | None) -> Path:
    """Returns the copy's path. Only one of the processes that use the cache downloads the file."""
    cache, name = Cache(cache_dir), digest("copy", file.name, file.version())
    path = cache.folder / name
    with cache.locked(name):
        cache.mark_used(name)
        if not path.exists() or path.stat().st_size != file.size:
            with file.open() as source, cache.create(name) as copy:
                shutil.copyfileobj(source, copy, LARGE_REQUEST)
    return path
