"""What the processes of a job tell each other, through jax.distributed's key-value store and never the devices."""

import json
import math
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

FOREVER_MS = 20 * 86_400_000  # the watchdog ends a wait, since it can say who is missing


class Hosts:
    """Without a `client`, this process is the whole job."""

    def __init__(self, client: Any = None, index: int = 0, count: int = 1) -> None:
        self.client, self.index, self.count = client, index, count
        self.progress = 0  # how many of the points that every host passes this one has reached
        self.training = False
        self.patience = math.inf  # the seconds for work outside training that all are doing, such as compiling
        self.error: Exception | None = None  # what this host is cleaning up after
        self._round = 0
        self._last_key: str | None = None
        self.names = self.gather(socket.gethostname())

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def name(self, indices: Iterable[int]) -> str:
        names = [f"{index} ({self.names[index]})" for index in sorted(indices)]
        more = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
        return f"Host{'s' * (len(names) > 1)} {', '.join(names[:8])}{more}"

    @contextmanager
    def noting_error(self) -> Iterator[None]:
        """Goes inside any cleanup, so that one which waits or fails can neither hold up an error nor replace it."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error
            raise

    def gather(self, value: Any = None) -> dict[int, Any]:
        """Waits for every host, and returns by host the JSON values that are not None."""
        self.progress += 1
        if self.count == 1:
            return {} if value is None else {0: value}
        self._round += 1
        folder = f"llmtrain/round/{self._round}/"
        key = None if value is None else f"{folder}{self.index}"
        if key:
            self.client.key_value_set(key, json.dumps(value))
        self.client.wait_at_barrier("llmtrain", FOREVER_MS)
        if self._last_key:  # every host has read it by now
            self.client.key_value_delete(self._last_key)
        self._last_key = key
        return self.read(folder)

    def from_first(self, value: Any) -> Any:
        return self.gather(value if self.is_first else None).get(0)

    def read(self, folder: str) -> dict[int, Any]:
        entries = self.client.key_value_dir_get(folder)
        return dict(sorted((int(key.rpartition("/")[2]), json.loads(text)) for key, text in entries))

    def post(self, folder: str, value: Any) -> None:
        self.client.key_value_set(f"{folder}{self.index}", json.dumps(value), allow_overwrite=True)
