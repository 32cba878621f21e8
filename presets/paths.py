"""Paths as users type them."""

import os.path
from pathlib import Path

from llmtrain.presets.errors import UserError


def local_path(text: str) -> Path:
    if "://" in text:
        raise UserError(f"{text} is a URL, and only local paths work. Mount or copy it, and give that path.")
    # Shells leave the ~ of key=~/path alone. Path.expanduser would raise on a name such as ~draft.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def cache_folder() -> Path:
    return local_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "llmtrain"
