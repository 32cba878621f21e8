"""Tells a fault that may pass, such as a timeout, from one that would happen again, and retries the first kind."""

import errno
import re
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

PAUSES = (0.5, 2.0, 5.0)  # in seconds, before each further attempt
PASSING_ERRNOS = {errno.ETIMEDOUT, errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EHOSTUNREACH, errno.ENETUNREACH}
# TensorStore raises ValueError for everything.
PASSING_STATUS = re.compile(r"^(ABORTED|DEADLINE_EXCEEDED|UNAVAILABLE)")


def may_pass(error: BaseException) -> bool:
    if error.__cause__:
        return may_pass(error.__cause__)
    if isinstance(error, OSError):
        return isinstance(error, TimeoutError | ConnectionError) or error.errno in PASSING_ERRNOS
    return isinstance(error, ValueError) and bool(PASSING_STATUS.match(str(error)))


def retried(work: Callable[[], Result]) -> Result:
    """The last attempt's error is raised as it is."""
    for pause in PAUSES:
        try:
            return work()
        except Exception as error:
            if not may_pass(error):
                raise
        time.sleep(pause)
    return work()
