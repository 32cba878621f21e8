"""The error that the command line shows without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something that the user can fix. The message names the cause and the fix."""


class StoreUnavailable(UserError):
    """A disk or an object store did not answer, even when asked again. The same command may work later."""


class Diverged(UserError):
    """The loss has stopped being finite, or has grown far above that of guessing."""


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Gives `path` to an OSError that names no file, as one from writing to an open file does not."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            error.strerror, error.filename = error.strerror or first_line(error), str(path)
        raise


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all when none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[near[0]]}?"
    return f"Choose from: {', '.join(by_lower_case.values())}."
