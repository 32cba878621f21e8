"""The training batches of one host, as a Grain data set whose iterators can be saved and restored."""

import resource
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import grain

from llmtrain.data.corpus import Corpus
from llmtrain.data.lanes import Lane, Position, open_lane
from llmtrain.data.packing import Batch, pack
from llmtrain.data.parts import Workers
from llmtrain.data.sharding import Cuts
from llmtrain.presets.schema import Config

PREFETCHED_BATCHES = 2

# Keyed by the row of the global batch, so that a run can resume on any number of hosts.
Positions = dict[int, Position]
OpenLane = Callable[[int, Position], Lane]


class _LaneIterator(grain.DatasetIterator):
    def __init__(self, open_lane: OpenLane, host_rows: Sequence[int], seq_len: int) -> None:
        super().__init__()
        self._open_lane, self._length = open_lane, seq_len
        self._starts = dict.fromkeys(host_rows, Position())
        # The lanes open at the first batch, after any set_state, so a resumed run does not load the data's beginning.
        self._lanes: dict[int, Lane] = {}

    def __next__(self) -> Batch:
        if not self._lanes:
            self._lanes = {row: self._open_lane(row, start) for row, start in self._starts.items()}
        return pack([lane.take() for lane in self._lanes.values()], self._length)

    def get_state(self) -> Positions:
        if not self._lanes:
            return self._starts
        return {row: lane.position for row, lane in self._lanes.items()}

    def set_state(self, state: Positions) -> None:
        self._starts, self._lanes = {row: state[row] for row in self._starts}, {}


class _LaneDataset(grain.IterDataset):
    def __init__(self, open_lane: OpenLane, host_rows: Sequence[int], seq_len: int) -> None:
        super().__init__()
        self._arguments = open_lane, host_rows, seq_len

    def __iter__(self) -> _LaneIterator:
        return _LaneIterator(*self._arguments)


@contextmanager
def training_batches(
    config: Config,
    corpus: Corpus | None,
    cuts: Cuts,
    host_rows: Sequence[int],
    place: Callable[[Batch], Batch] = lambda batch: batch,
) -> Iterator[grain.DatasetIterator]:
    """Gives an iterator over the `host_rows` of each batch, which are read and passed through `place` ahead of time.

    The iterator never ends. After its last epoch a host gives padding, so that hosts whose data ends first stay in
    step. The data has ended at the first batch that is padding on every host.
    """
    with suppress(ValueError):  # each lane holds token files open, and the usual soft limit is 1,024
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    workers = Workers()
    lanes = _LaneDataset(
        lambda row, start: open_lane(config, corpus, cuts, row, start, workers), host_rows, config.train.seq_len
    )
    batches = iter(
        grain.experimental.ThreadPrefetchIterDataset(lanes.map(place), prefetch_buffer_size=PREFETCHED_BATCHES)
    )
    # The workers close first, because the prefetching thread may be waiting for them.
    with closing(batches), closing(workers):
        yield batches
