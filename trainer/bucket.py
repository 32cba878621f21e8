"""What a run folder needs in an object store, which has no locks and cannot append to a file."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 45.0
FREE = b"free"


class Lease:
    """An object that its holder keeps rewriting. Each write names the version it replaces, so only one job wins.

    No clocks are compared: a job that wants the lease watches whether it still changes.
    """

    def __init__(self, store: Any, key: str) -> None:
        """`store` is a TensorStore key-value store."""
        self.store, self.key = store, key
        self._version = b""
        self.is_lost = False
        self._released = threading.Event()
        self._writing = threading.Lock()

    def acquire(self, meanwhile: Callable[[], None]) -> bool:
        found = self.store.read(self.key).result()
        deadline = time.monotonic() + EXPIRY_SECONDS
        while found.value not in (b"", FREE) and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 2)
            before, found = found, self.store.read(self.key).result()
            if found.value not in (FREE, before.value):
                return False
        self._version = found.stamp.generation
        if not self.renew():
            return False
        threading.Thread(target=self._repeat, args=[self.renew], daemon=True).start()
        threading.Thread(target=self._repeat, args=[meanwhile, 6], daemon=True).start()
        return True

    def renew(self) -> bool:
        """False once another job has taken the lease."""
        return self._write(secrets.token_hex(16).encode())

    def release(self) -> None:
        self._released.set()
        with suppress(ValueError):  # it expires by itself
            self._write(FREE)

    def _write(self, value: bytes) -> bool:
        with self._writing:
            if value != FREE and self._released.is_set():
                return False
            version = self.store.write(self.key, value, if_equal=self._version).result().generation
            self._version = version or self._version
            self.is_lost = not version
            return bool(version)

    def _repeat(self, work: Callable[[], Any], periods: int = 1) -> None:
        while not self._released.wait(periods * RENEW_SECONDS):
            with suppress(Exception):  # a store that stays out of reach fails the next checkpoint, which reports it
                work()
