"""The error that the command line shows without a traceback."""

import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
TENSORSTORE_DETAILS = re.compile(r" \[\w+( locations)?='.*", re.DOTALL)  # such as " [source locations='...']"


class UserError(Exception):
    """Something that the user can fix. The message names the cause and the fix."""


class StoreUnavailable(UserError):
    """A disk or an object store did not answer, even when asked again. The same command may work later."""


class Diverged(UserError):
    """The loss has stopped being finite, or has grown far above that of guessing."""

    def __init__(self, message: str, checkpoint: str | None = None) -> None:
        super().__init__(message)
        self.checkpoint = checkpoint  # the last sound one, as RUN@STEP


class StopTraining(Exception):
    """A step's callback raises it to have the run saved and stopped."""


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Adds `path` to an OSError that names no file, such as an error from writing to an open file."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            error.strerror, error.filename = error.strerror or first_line(error), str(path)
        raise


def causes(error: BaseException) -> list[BaseException]:
    """The error, the one that it was raised from, and so on."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


def describe(error: BaseException) -> str:
    """A few words on the root cause of a failed read or write. A timeout often has no message of its own."""
    root = causes(error)[-1]
    if isinstance(root, FileNotFoundError):  # remote file systems give only the path
        return os.strerror(errno.ENOENT)
    text = getattr(root, "strerror", None) or TENSORSTORE_DETAILS.sub("", str(root))
    if not text and any(isinstance(cause, TimeoutError) for cause in causes(error)):
        return "The request timed out"
    return " ".join(text.split())[:300].rstrip(".") or type(root).__name__


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all when none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[near[0]]}?"
    return f"Choose from: {', '.join(by_lower_case.values())}."
