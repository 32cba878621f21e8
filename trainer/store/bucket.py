"""The lease on a run folder in an object store, which has no locks."""

import secrets
import time
from typing import TYPE_CHECKING

from llmtrain.presets import retry

if TYPE_CHECKING:
    from tensorstore import KvStore

RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 45.0
FREE = (b"", b"free")  # what a missing object reads as, and what a run of format 1 leaves behind


def open_store(url: str) -> "KvStore":
    """The objects below a gs:// folder. TensorStore would read a URL's `%`, `#` and `?` as syntax."""
    import tensorstore

    bucket, _, folder = url.removeprefix("gs://").partition("/")
    context = {"gcs_request_retries": {"max_retries": 1, "initial_delay": "0.5s"}}  # by default, 32 over 15 minutes
    spec = {"driver": "gcs", "bucket": bucket, "path": f"{folder}/" if folder else "", "context": context}
    return tensorstore.KvStore.open(spec).result()


class Lease:
    """An object that its holder keeps rewriting. Each write names the version it replaces, so only one job wins.

    The object starts with its holder's name. So a job knows its own write when the reply was lost, and several threads
    or processes of a job can renew it. No clocks are compared: a job that wants the lease watches whether it changes.
    """

    def __init__(self, store: "KvStore", key: str, holder: str) -> None:
        self.store, self.key, self._holder = store, key, holder.encode()
        self._version = b""
        self._lost = False
        self._asked_at = 0.0  # by the wall clock, as the monotonic one stands still while a machine sleeps

    def acquire(self) -> bool:
        """Takes a lease that is free, is this job's own or has expired. Returns False if another job renews it."""
        found = retry.retried(self._read)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while found.value not in FREE and not self._is_own(found) and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 2)
            before, found = found, retry.retried(self._read)
            if found.value not in (*FREE, before.value):
                return False
        self._version = found.stamp.generation
        return retry.retried(self.renew)

    def renew(self) -> bool:
        """False once another job has taken the lease, even if that job has ended since."""
        return self._write(b"%s %s" % (self._holder, secrets.token_hex(8).encode()))

    def is_lost(self) -> bool:
        """Asks the store only if the process was suspended. If the store is out of reach, the last answer stands."""
        if abs(time.time() - self._asked_at) > EXPIRY_SECONDS / 2:
            try:
                self.renew()
            except Exception as error:
                if not retry.may_pass(error):
                    raise
        return self._lost

    def release(self) -> None:
        retry.retried(lambda: self._write(None))

    def _write(self, value: bytes | None) -> bool:
        """Returns whether this job still holds the lease afterwards. A `value` of None removes the object."""
        began = time.time()
        try:
            while not self._lost:
                written = self.store.write(self.key, value, if_equal=self._version).result(retry.REQUEST_SECONDS)
                if written.generation and value:
                    self._version = written.generation
                    return True
                # A refused write is tried again if the version in its way is this job's own.
                if not written.generation and self._is_own(found := self._read()):
                    self._version = found.stamp.generation
                else:
                    self._lost = True
            return False
        finally:
            self._asked_at = began

    def _read(self) -> "KvStore.ReadResult":
        return self.store.read(self.key).result(retry.REQUEST_SECONDS)

    def _is_own(self, found: "KvStore.ReadResult") -> bool:
        holder, _, _ = found.value.partition(b" ")
        return holder == self._holder
