"""Sends libraries' warnings and errors to a run's log, where they do not break up the display."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the write that matters, and not with a traceback for each line."""


@contextmanager
def logged_to(path: Path, and_not_printed: bool = True) -> Iterator[None]:
    """Appends log records to `path`. With `and_not_printed`, they and Python's warnings go nowhere else."""
    path.parent.mkdir(parents=True, exist_ok=True)
    log = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    log.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    root = logging.getLogger()
    loggers = [root, *(each for each in list(root.manager.loggerDict.values()) if isinstance(each, logging.Logger))]
    printing = [(logger, handler) for logger in loggers for handler in logger.handlers if _prints(handler)]
    # A library's own handler prints too, and its logger may pass nothing on to the root.
    top_loggers = {root} | {logger for logger, _ in printing if not logger.propagate}
    silenced = printing if and_not_printed else []
    for logger, handler in silenced:
        logger.removeHandler(handler)
    # Python prints a warning by itself only as long as no logger has a handler.
    stand_in = None if and_not_printed or root.handlers else logging.lastResort
    if stand_in:
        root.addHandler(stand_in)
    for logger in top_loggers:
        logger.addHandler(log)
    if and_not_printed:
        logging.captureWarnings(True)
    try:
        yield
    finally:
        if and_not_printed:
            logging.captureWarnings(False)
        if stand_in:
            root.removeHandler(stand_in)
        for logger in top_loggers:
            logger.removeHandler(log)
        for logger, handler in silenced:
            logger.addHandler(handler)
        with suppress(OSError):
            log.close()


def _prints(handler: logging.Handler) -> bool:
    handler = getattr(handler, "python_handler", handler)  # absl wraps its own
    stream = getattr(handler, "stream", None)
    return stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
