"""What the processes of a job tell each other, through jax.distributed's key-value store and never the devices."""

import json
import math
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llmtrain.trainer.runtime.jax_internals import KeyValueStore

FOREVER_MS = 20 * 86_400_000  # It is the watchdog that ends a wait, since it can say who is missing.
MAX_NAMED_HOSTS = 8  # in one message


class Hosts:
    """The hosts of a job, as one of them sees them. Without a `client`, this process is the whole job."""

    def __init__(self, client: KeyValueStore | None = None, index: int = 0, count: int = 1) -> None:
        self.client, self.index, self.count = client, index, count

        # The watchdog reads these four.
        self.progress = 0  # Every host passes the same points, and this counts those that this host has reached.
        self.training = False
        self.patience = math.inf  # The seconds allowed for slow work outside training, such as compiling.
        self.error: Exception | None = None  # The error that this host is cleaning up after.

        self._round = 0
        self._last_key: str | None = None
        self.names = self.gather(socket.gethostname())

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def store(self) -> KeyValueStore:
        """The client, for code that runs only after joining a job."""
        assert self.client is not None, "this process has joined a job"
        return self.client

    def name(self, indices: Iterable[int]) -> str:
        """Names hosts for a message, as in "Hosts 0 (node1), 3 (node4)"."""
        names = [f"{index} ({self.names[index]})" for index in sorted(indices)]
        noun = "Hosts" if len(names) > 1 else "Host"
        more = f" and {len(names) - MAX_NAMED_HOSTS:,} more" if len(names) > MAX_NAMED_HOSTS else ""
        return f"{noun} {', '.join(names[:MAX_NAMED_HOSTS])}{more}"

    @contextmanager
    def noting_error(self) -> Iterator[None]:
        """Records the first error for the watchdog.

        Enter it after anything that cleans up, so that a cleanup can neither delay the error nor replace it.
        """
        try:
            yield
        except Exception as error:
            self.error = self.error or error
            raise

    def gather(self, value: Any = None) -> dict[int, Any]:
        """Waits for every host, and returns their JSON values by host. A value of None is left out."""
        self.progress += 1
        if self.count == 1:
            return {} if value is None else {0: value}
        self._round += 1
        prefix = f"llmtrain/round/{self._round}/"
        key = None if value is None else f"{prefix}{self.index}"
        if key:
            self.store.key_value_set(key, json.dumps(value))
        self.store.wait_at_barrier("llmtrain", FOREVER_MS)
        if self._last_key:  # Every host has read the previous round by now.
            self.store.key_value_delete(self._last_key)
        self._last_key = key
        return self.read(prefix)

    def from_first(self, value: Any) -> Any:
        """Waits for every host, and returns host 0's JSON value."""
        return self.gather(value if self.is_first else None).get(0)

    def post(self, prefix: str, value: Any) -> None:
        """Sets this host's JSON value under `prefix`, without waiting for the others."""
        self.store.key_value_set(f"{prefix}{self.index}", json.dumps(value), allow_overwrite=True)

    def read(self, prefix: str) -> dict[int, Any]:
        """Returns the values that have been set under `prefix` so far, in the order of their hosts."""
        values = {}
        for key, text in self.store.key_value_dir_get(prefix):
            _, _, host = key.rpartition("/")
            values[int(host)] = json.loads(text)
        return dict(sorted(values.items()))
