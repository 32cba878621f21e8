"""A thread on each host that does slow work in order, and tells the other hosts' threads when some of it fails."""

import json
import queue
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from llmtrain.presets.errors import StoreUnavailable, UserError
from llmtrain.trainer.cluster.hosts import FOREVER_MS, Hosts

Work = Callable[[], object]


class Background:
    """After an error on any host, no more work is done. All hosts make the same calls, except to `alone`.

    It talks through keys of its own, since `Hosts.gather` belongs to the training thread.
    """

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self.error: Exception | None = None
        self._keys = f"llmtrain/background/{hosts.from_first(secrets.token_hex(8))}/"
        self._round = self._given = self._done = 0
        self._stopped = False
        self._changed = threading.Condition()
        self._tasks: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="checkpoints", daemon=True).start()  # it may wait for a lost host

    def alone(self, work: Work) -> int:
        """Returns a ticket for `wait`."""
        return self._give(lambda: self.error or work())

    def meet(self, on_error: Work = lambda: None) -> int:
        """Later work starts once every host has done its earlier work. The first host tidies up after an error."""
        return self._give(lambda: self._meet(on_error))

    def wait(self, ticket: int) -> None:
        """An error ends the wait at once, as the other hosts may never answer."""
        with self._changed:
            self._changed.wait_for(lambda: self.error or self._done >= ticket)
        if self.error:
            raise self.error

    def close(self, finish: bool) -> None:
        """Without `finish`, work that has not begun is dropped. Other hosts are still told of an error."""
        try:
            with self._changed:
                self._changed.wait_for(lambda: not finish or self._done == self._given)
        finally:
            self._stopped = True
            self._tasks.put(None)

    def _give(self, task: Work) -> int:
        self._tasks.put(task)
        self._given += 1
        return self._given

    def _run(self) -> None:
        while (task := self._tasks.get()) and (self.error or not self._stopped):
            try:
                task()
            except Exception as error:
                self.error = self.error or error
            del task  # it may hold a copy of the state
            with self._changed:
                self._done += 1
                self._changed.notify_all()

    def _meet(self, on_error: Work) -> None:
        hosts, client = self.hosts, self.hosts.client
        self._round += 1
        keys = f"{self._keys}{self._round}/"
        fault = None
        if self.error:
            fault = [f"{hosts.name([hosts.index])}: {self.error}", isinstance(self.error, StoreUnavailable)]
        if not hosts.is_first:
            client.key_value_set(f"{keys}{hosts.index}", json.dumps(fault))
            self._adopt(json.loads(client.blocking_key_value_get(f"{keys}all", FOREVER_MS)))
            return
        for host in range(1, hosts.count):
            told = json.loads(client.blocking_key_value_get(f"{keys}{host}", FOREVER_MS))
            fault = fault or told
        if hosts.count > 1:
            client.key_value_set(f"{keys}all", json.dumps(fault))
            client.key_value_delete(f"{self._keys}{self._round - 1}/")  # every host has read those
        self._adopt(fault)
        if fault:
            with suppress(Exception):
                on_error()

    def _adopt(self, fault: list[Any] | None) -> None:
        if fault and not self.error:
            message, may_pass = fault
            self.error = StoreUnavailable(message) if may_pass else UserError(message)
