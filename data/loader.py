"""The training batches of one host, as a Grain data set whose iterators can be saved and restored."""

import resource
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import grain

from llmtrain.data.corpus import Corpus
from llmtrain.data.lanes import OpenLane, lane_opener
from llmtrain.data.packing import Batch, pack
from llmtrain.data.tokenizer import Tokenizer
from llmtrain.presets.schema import Config

PREFETCHED_BATCHES = 2


class _LaneIterator(grain.DatasetIterator):
    def __init__(self, open_lane: OpenLane, host_rows: Sequence[int], length: int) -> None:
        super().__init__()
        self._open_lane, self._length = open_lane, length
        self._lanes = {row: open_lane(row, None) for row in host_rows}

    def __next__(self) -> Batch:
        rows = [lane.take(self._length) for lane in self._lanes.values()]
        return pack(rows, self._length)

    def get_state(self) -> dict[str, Any]:
        """Positions by batch row, so that states from any set of hosts can be joined and split again."""
        return {str(row): list(lane.position) for row, lane in self._lanes.items()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._lanes = {row: self._open_lane(row, tuple(state[str(row)])) for row in self._lanes}


class _LaneDataset(grain.IterDataset):
    def __init__(self, open_lane: OpenLane, host_rows: Sequence[int], length: int) -> None:
        super().__init__()
        self._arguments = open_lane, host_rows, length

    def __iter__(self) -> _LaneIterator:
        return _LaneIterator(*self._arguments)


def training_batches(
    config: Config,
    corpus: Corpus | None,
    tokenizer: Tokenizer,
    host_rows: Sequence[int],
    place: Callable[[Batch], Batch] = lambda batch: batch,
) -> grain.DatasetIterator:
    """The `host_rows` of each batch, read and passed through `place` ahead of time.

    It never ends. After its last epoch a host gives padding, so that hosts whose data ends first stay in step; the
    data has ended at the first batch that is padding on every host.
    """
    with suppress(ValueError):  # each lane may hold a file open, and the usual soft limit is 1,024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    batches = _LaneDataset(lane_opener(config, corpus, tokenizer), host_rows, config.train.seq_len).map(place)
    return iter(grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=PREFETCHED_BATCHES))
