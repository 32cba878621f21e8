"""A copy of a remote file in the cache folder, for a library that opens only paths."""

import hashlib
import shutil
from pathlib import Path

from filelock import FileLock

from llmtrain.data.files import LARGE_REQUEST, DataFile, ReadFailure
from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import cache_folder, local_path


def local_copy(file: DataFile, cache_dir: str | None) -> Path:
    """Of the processes that share the folder, only one downloads it."""
    folder = (local_path(cache_dir) if cache_dir else cache_folder()) / "copies"
    identity = file.name, file.size, file.stamp or file.sampled_checksum()
    path = folder / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists() or path.stat().st_size != file.size:
                draft = path.with_suffix(".tmp")
                with file.open() as source, draft.open("wb") as copy:
                    shutil.copyfileobj(source, copy, LARGE_REQUEST)
                draft.replace(path)
    except ReadFailure:
        raise
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Set data.cache_dir to another folder.") from None
    return path
