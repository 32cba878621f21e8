"""Tells a fault that may pass, such as a timeout, from one that would happen again, and retries the first kind.

A store that has gone silent is given up on after two requests, and one that answers with errors after four.
"""

import errno
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from llmtrain.presets.errors import StoreUnavailable, causes, describe, naming

Result = TypeVar("Result")

PAUSES = (0.5, 2.0, 5.0)  # in seconds, before each further attempt
RETRY_SECONDS = 10.0  # no attempt starts later than this after the first has failed
REQUEST_SECONDS = 8.0  # how long a store may stay silent

PASSING_ERRNOS = {errno.ETIMEDOUT, errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOTCONN}
PASSING_ERRNOS |= {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ECONNRESET}
PASSING_HTTP_CODES = {408, 429, 500, 502, 503, 504}
# By package and name, as these libraries are optional or slow to import.
PASSING_CLASSES = {
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "gcsfs": {"ChecksumError"},
    "google": {"TransportError"},
    "requests": {"ConnectionError", "Timeout", "ChunkedEncodingError"},  # gcsfs raises the first for a 502
}
# TensorStore raises ValueError for everything. It says ABORTED when its own retries have run out.
TENSORSTORE_STATUS = re.compile(r"(ABORTED|DEADLINE_EXCEEDED|UNAVAILABLE): ")
TENSORSTORE_ERRNO = re.compile(r"(?:os_error_code='|OS error )(\d+)")


def may_pass(error: BaseException) -> bool:
    """Libraries wrap one error in another, and fsspec calls a web server's every failure a missing file."""
    chain = causes(error)
    return any(map(_is_passing, chain)) and not any(map(_is_wrong_address, chain))


def pauses() -> Iterator[float]:
    """Its time counts from the first that is asked for."""
    deadline = time.monotonic() + RETRY_SECONDS
    for pause in PAUSES:
        if time.monotonic() + pause < deadline:
            yield pause


def retried(work: Callable[[], Result]) -> Result:
    """The last attempt's error is raised as it is. StoreUnavailable has had its retries, so they do not multiply."""
    left = pauses()
    while True:
        try:
            return work()
        except Exception as error:
            is_final = any(isinstance(cause, StoreUnavailable) for cause in causes(error))
            if is_final or not may_pass(error) or (pause := next(left, None)) is None:
                raise
        time.sleep(pause)


def retried_at(path: object, work: Callable[[], Result]) -> Result:
    """For work on one file or folder, which its errors then name."""
    try:
        with naming(path):
            return retried(work)
    except Exception as error:
        if may_pass(error):
            raise unavailable(path, error) from error
        raise


def unavailable(path: object, error: BaseException) -> StoreUnavailable:
    return StoreUnavailable(
        f"{path or 'A disk or server'} is out of reach: {describe(error)}. That may pass, so run the command again."
    )


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, TimeoutError | ConnectionError | StoreUnavailable):
        return True
    if any(kind.__name__ in PASSING_CLASSES.get(kind.__module__.partition(".")[0], ()) for kind in type(error).mro()):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in PASSING_ERRNOS
    if isinstance(error, ValueError):
        number = TENSORSTORE_ERRNO.search(str(error))
        return int(number[1]) in PASSING_ERRNOS if number else bool(TENSORSTORE_STATUS.match(str(error)))
    response = getattr(error, "response", None)
    code = getattr(error, "status", None) or getattr(error, "code", None) or getattr(response, "status_code", None)
    return str(code).isdecimal() and int(str(code)) in PASSING_HTTP_CODES


def _is_wrong_address(error: BaseException) -> bool:
    """An unknown host or a bad certificate, which clients report as a failed connection."""
    is_unknown = isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN
    return is_unknown or isinstance(error, ssl.SSLCertVerificationError)
