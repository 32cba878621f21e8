"""Paths as users type them, and where caches go."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from llmtrain.presets.errors import UserError


def local_path(text: str) -> Path:
    if "://" in text:
        raise UserError(f"{text} is a URL, and only local paths work. Mount or copy it, and give that path.")
    if text.partition("/")[0] == "~" and not _has_home():
        raise UserError(f"{text} starts with ~, but this user has no home folder. Set HOME, or give the whole path.")
    # Shells leave the ~ of key=~/path alone. Path.expanduser would raise on a name such as ~draft.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def cache_folder() -> Path:
    ensure_cache_home()
    return local_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "llmtrain"


def ensure_cache_home() -> None:
    """Sets XDG_CACHE_HOME for a user with no home, as in a container. The hub's client and subprocesses use it too."""
    if not os.environ.get("XDG_CACHE_HOME") and not _has_home():
        os.environ["XDG_CACHE_HOME"] = str(_private_temporary_folder())


def _has_home() -> bool:
    return os.environ.get("HOME") != "" and os.path.expanduser("~") != "~"  # noqa: PTH111


def _private_temporary_folder() -> Path:
    """The same folder at each launch, unless other users could write to it: cached programs get executed."""
    folder = Path(tempfile.gettempdir()) / f"llmtrain-cache-{os.getuid()}"
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    is_private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
    return folder if is_private else Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
