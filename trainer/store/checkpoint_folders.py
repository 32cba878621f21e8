"""Commits, removes and sets aside a checkpoint's folder, so that no crash leaves part of one looking whole.

On a disk a rename decides whether a checkpoint counts. A bucket cannot rename, so there a marker file decides.
Only the host that holds the run's folder calls these functions.
"""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llmtrain.trainer.store.checkpoint_files import delete_folder, files_in, objects_in
from llmtrain.trainer.store.checkpoint_format import WHOLE_MARK
from llmtrain.trainer.store.run_folder import RunFolder

DRAFT = ".orbax-checkpoint-tmp"  # Orbax's own suffix, so that its readers ignore a draft too


def draft_path(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / (str(step) if folder.in_bucket else f"{step}{DRAFT}")


def commit(folder: RunFolder, step: int) -> None:
    draft = draft_path(folder, step)
    files_in(draft).write(WHOLE_MARK, b"{}").result()
    if not folder.in_bucket:
        _rename(draft, str(step))


def remove(folder: RunFolder, step: int) -> None:
    path = folder.checkpoints / str(step)
    folder.confirm_held()
    if folder.in_bucket:
        files_in(path).write(WHOLE_MARK, None).result()
    elif path.exists():
        _rename(path, draft_path(folder, step).name)
    delete_folder(draft_path(folder, step))


def clear_drafts(folder: RunFolder) -> None:
    """Makes ready for a save, by deleting what a save or a removal left unfinished."""
    if not folder.in_bucket:
        folder.checkpoints.mkdir(parents=True, exist_ok=True)
    whole = {str(step) for step in folder.saved_steps()}
    for name in folder.names_in(folder.checkpoints):
        if re.fullmatch(rf"(0|[1-9][0-9]*)({re.escape(DRAFT)}.*)?", name) and name not in whole:
            folder.confirm_held()  # otherwise the draft could be a save that another job is making
            delete_folder(folder.checkpoints / name)


def set_aside(folder: RunFolder, step: int, why: str) -> str:
    """Renames a checkpoint so that no run uses it, and returns the new name."""
    path, stem = folder.checkpoints / str(step), f"{step}.{why}-{time.strftime('%Y%m%d-%H%M%S')}"
    namesakes = sum(name.startswith(stem) for name in folder.names_in(folder.checkpoints))
    aside = f"{stem}-{namesakes + 1}" if namesakes else stem
    if not folder.in_bucket:
        _rename(path, aside)
        return aside
    import fsspec

    folder.confirm_held()
    # fsspec copies inside the store. Its `rename` is not used, because that would take the path for a pattern.
    bucket = fsspec.filesystem("gs")
    keys = objects_in(path)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda key: bucket.cp_file(f"{path}/{key}", f"{path.parent}/{aside}/{key}"), keys))
    remove(folder, step)
    return aside


def names_set_aside(folder: RunFolder) -> list[str]:
    names = folder.names_in(folder.checkpoints)
    return sorted(name for name in names if re.match(r"[0-9]+\.(damaged|diverged)-", name))


def _rename(path: Path, name: str) -> None:
    """Also flushes the parent folder, so that the rename is on the disk before anything that relies on it."""
    path.rename(path.with_name(name))
    parent = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(parent)
    finally:
        os.close(parent)
