"""Tells a transient fault, such as a timeout, from a permanent one, and retries the transient kind.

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

TRANSIENT_ERRNOS = {errno.ETIMEDOUT, errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOTCONN}
TRANSIENT_ERRNOS |= {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH, errno.ECONNRESET}
TRANSIENT_HTTP_CODES = {408, 429, 500, 502, 503, 504}
# By package and name, as these libraries are optional or slow to import.
TRANSIENT_CLASSES = {
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "gcsfs": {"ChecksumError"},
    "google": {"TransportError"},
    "requests": {"ConnectionError", "Timeout", "ChunkedEncodingError"},  # gcsfs raises the first for a 502
}
# TensorStore raises ValueError for everything. It says ABORTED when its own retries have run out.
TENSORSTORE_STATUS = re.compile(r"(ABORTED|DEADLINE_EXCEEDED|UNAVAILABLE): ")
TENSORSTORE_ERRNO = re.compile(r"(?:os_error_code='|OS error )(\d+)")


def may_pass(error: BaseException) -> bool:
    """Whether the error is transient, so that trying again may work.

    It checks every cause, because libraries wrap one error in another, and fsspec reports any failure of a web server
    as a missing file.
    """
    chain = causes(error)
    return any(map(_is_transient, chain)) and not any(map(_is_wrong_address, chain))


def pauses() -> Iterator[float]:
    """Yields the pause before each retry. RETRY_SECONDS starts to count when the first pause is taken."""
    deadline = time.monotonic() + RETRY_SECONDS
    for pause in PAUSES:
        if time.monotonic() + pause < deadline:
            yield pause


def retried(work: Callable[[], Result]) -> Result:
    """Calls `work`, retries transient errors, and raises the last error unchanged.

    StoreUnavailable is never retried, so that nested calls do not multiply the attempts.
    """
    pauses_left = pauses()
    while True:
        try:
            return work()
        except Exception as error:
            is_final = any(isinstance(cause, StoreUnavailable) for cause in causes(error))
            if is_final or not may_pass(error):
                raise
            pause = next(pauses_left, None)
            if pause is None:
                raise
        time.sleep(pause)


def retried_at(path: object, work: Callable[[], Result]) -> Result:
    """Like `retried`, but errors name `path`, and a transient error that persists becomes StoreUnavailable."""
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


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, TimeoutError | ConnectionError | StoreUnavailable):
        return True
    for error_class in type(error).mro():
        package, _, _ = error_class.__module__.partition(".")
        if error_class.__name__ in TRANSIENT_CLASSES.get(package, ()):
            return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in TRANSIENT_ERRNOS
    if isinstance(error, ValueError):
        number = TENSORSTORE_ERRNO.search(str(error))
        return int(number[1]) in TRANSIENT_ERRNOS if number else bool(TENSORSTORE_STATUS.match(str(error)))
    response = getattr(error, "response", None)
    code = getattr(error, "status", None) or getattr(error, "code", None) or getattr(response, "status_code", None)
    return str(code).isdecimal() and int(str(code)) in TRANSIENT_HTTP_CODES


def _is_wrong_address(error: BaseException) -> bool:
    """An unknown host or a bad certificate, which clients report as a failed connection."""
    is_unknown = isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN
    return is_unknown or isinstance(error, ssl.SSLCertVerificationError)
