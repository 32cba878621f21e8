"""Gives the loop its batches. With each one, the hosts agree on whether to go on."""

import time
from typing import NamedTuple

import grain
import numpy as np

from llmtrain.data.packing import Batch
from llmtrain.presets.errors import UserError
from llmtrain.trainer.cluster.hosts import Hosts


class _News(NamedTuple):
    """What one host tells the others."""

    is_out_of_data: bool = False
    was_stopped: bool = False
    signal: int | None = None


class Feed:
    batches: grain.DatasetIterator  # set once the run has its folder. A signal may come before that.

    def __init__(self, hosts: Hosts, has_epochs: bool) -> None:
        self.hosts, self.has_epochs = hosts, has_epochs
        self.wait_seconds = 0.0  # for the last batch
        self.error: BaseException | None = None  # to be raised once the steps so far are saved
        self.was_stopped = False  # by a call of `stop`
        self._own_signal: int | None = None
        # These two are the same on all hosts.
        self.stop_signal: int | None = None
        self.data_ended = False

    def stop(self, error: BaseException | None = None) -> None:
        """No host gets a further batch."""
        self.was_stopped = True
        self.error = self.error or error

    def stop_for_signal(self, number: int) -> None:
        self._own_signal = self._own_signal or number

    def next_batch(self) -> Batch | None:
        """None on every host or on none. The hosts agree while the devices are busy with the step before."""
        batch, is_out_of_data = None, False
        try:
            asked = time.perf_counter()
            batch = next(self.batches)
            self.wait_seconds = time.perf_counter() - asked
            is_out_of_data = self.has_epochs and _is_all_padding(batch)
        except (UserError, OSError) as error:
            self.stop(error)
        news = self._exchange(_News(is_out_of_data, self.was_stopped, self._own_signal))
        self.data_ended = sum(each.is_out_of_data for each in news) == self.hosts.count
        return None if self.data_ended or self.stop_signal or any(each.was_stopped for each in news) else batch

    def finish(self) -> None:
        """Every host calls it after the last step, so that a signal that came during that step is known too."""
        self._exchange(_News(signal=self._own_signal))

    def _exchange(self, own: _News) -> list[_News]:
        has_news = own != _News()  # usually no host has any, and then nothing is sent
        news = [_News(*each) for each in self.hosts.gather(own if has_news else None).values()]
        self.stop_signal = next((each.signal for each in news if each.signal), None)
        return news


def _is_all_padding(batch: Batch) -> bool:
    """In this host's rows."""
    return not any(np.asarray(shard.data).any() for shard in batch.real.addressable_shards)
