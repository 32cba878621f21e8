"""A thread on each host that does slow work in order, and tells the other hosts' threads when some of it fails."""

import json
import queue
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from llmtrain.presets.errors import StoreUnavailable, UserError
from llmtrain.trainer.cluster.hosts import FOREVER_MS, Hosts

Work = Callable[[], object]


class _Fault(NamedTuple):
    """An error in the form that the other hosts get."""

    message: str
    is_transient: bool


class Background:
    """Does work in the order given, and does no more after an error on any host.

    All hosts must make the same calls, except to `alone`. It talks through keys of its own, since `Hosts.gather`
    belongs to the training thread.
    """

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self.error: Exception | None = None
        self._prefix = f"llmtrain/background/{hosts.from_first(secrets.token_hex(8))}/"
        self._round = 0
        self._tasks_given = self._tasks_done = 0
        self._stopped = False
        self._changed = threading.Condition()
        self._tasks: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        # It is a daemon because it may be waiting for a lost host when the process ends.
        threading.Thread(target=self._run, name="checkpoints", daemon=True).start()

    def alone(self, work: Work) -> int:
        """Queues work for this host alone, and returns a ticket for `wait`."""

        def unless_failed() -> None:
            if not self.error:
                work()

        return self._give(unless_failed)

    def meet(self, on_error: Work = lambda: None) -> int:
        """Queues a barrier, so that later work starts once every host has done its earlier work.

        If any of that work failed, every host gets the error and host 0 calls `on_error`. Returns a ticket for `wait`.
        """
        return self._give(lambda: self._meet(on_error))

    def wait(self, ticket: int) -> None:
        """Waits for the ticket's work. An error is raised at once, as the other hosts may never answer."""
        with self._changed:
            self._changed.wait_for(lambda: self.error or self._tasks_done >= ticket)
        if self.error:
            raise self.error

    def close(self, finish: bool) -> None:
        """Ends the thread. Without `finish`, work that has not begun is dropped, but other hosts hear of an error."""
        try:
            with self._changed:
                self._changed.wait_for(lambda: not finish or self._tasks_done == self._tasks_given)
        finally:
            self._stopped = True
            self._tasks.put(None)

    def _give(self, task: Work) -> int:
        self._tasks.put(task)
        self._tasks_given += 1
        return self._tasks_given

    def _run(self) -> None:
        while task := self._tasks.get():
            if self._stopped and not self.error:  # After an error, the queued barriers must still tell the others.
                return
            try:
                task()
            except Exception as error:
                self.error = self.error or error
            del task  # It may hold a copy of the training state.
            with self._changed:
                self._tasks_done += 1
                self._changed.notify_all()

    def _meet(self, on_error: Work) -> None:
        fault = None
        if self.error:
            message = f"{self.hosts.name([self.hosts.index])}: {self.error}"
            fault = _Fault(message, is_transient=isinstance(self.error, StoreUnavailable))
        if self.hosts.count > 1:
            fault = self._first_fault_of_all_hosts(fault)
        if not fault:
            return
        if not self.error:
            self.error = StoreUnavailable(fault.message) if fault.is_transient else UserError(fault.message)
        if self.hosts.is_first:
            with suppress(Exception):
                on_error()

    def _first_fault_of_all_hosts(self, fault: _Fault | None) -> _Fault | None:
        """Every host sends its fault, or None, to host 0, which answers once it has heard from all of them."""
        hosts, store = self.hosts, self.hosts.store
        self._round += 1
        prefix = f"{self._prefix}{self._round}/"
        if not hosts.is_first:
            store.key_value_set(f"{prefix}{hosts.index}", json.dumps(fault))
            return self._receive(f"{prefix}all")
        for host in range(1, hosts.count):
            theirs = self._receive(f"{prefix}{host}")
            fault = fault or theirs
        store.key_value_set(f"{prefix}all", json.dumps(fault))
        store.key_value_delete(f"{self._prefix}{self._round - 1}/")  # Every host has read the previous round.
        return fault

    def _receive(self, key: str) -> _Fault | None:
        fields = json.loads(self.hosts.store.blocking_key_value_get(key, FOREVER_MS))
        return _Fault(*fields) if fields else None
