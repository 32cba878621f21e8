"""A lane fills one row of every training batch from its own share of the data.

Lanes know nothing of each other or of hosts, so the batches are the same however the lanes are spread over hosts.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from llmtrain.data import order
from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.parts import Workers
from llmtrain.data.sharding import Cuts, TokenRange, next_busy_epoch, share_of
from llmtrain.data.token_file import TokenFile
from llmtrain.presets.schema import Config

# The next group loads during this many windows, or a quarter of them. Sooner, huge parts would fill the disk twice.
PREFETCH_WINDOWS = 64
GOLDEN_RATIO = 0x9E3779B9  # its fraction, in 32 bits


class SourcePosition(NamedTuple):
    epoch: int = 0
    group: int = 0
    window: int = 0
    row_tokens: int = 0  # taken from the window's whole rows
    packed_tokens: int = 0  # taken from its other pieces
    trained: int = 0  # the tokens taken since the run began
    ranges: Sequence[TokenRange] | None = None  # what this epoch takes in place of the lane's share

    def epoch_ranges(self, cuts: Sequence[int], lane: int) -> Sequence[TokenRange]:
        return [share_of(cuts, lane, self.epoch)] if self.ranges is None else self.ranges


@dataclass(frozen=True)
class Position:
    rows: int = 0  # how many the lane has made
    sources: tuple[SourcePosition, ...] = ()

    def __deepcopy__(self, _memo: Any) -> Self:
        return self  # Grain copies every lane's position for every batch

    def to_json(self) -> dict[str, Any]:
        return {"rows": self.rows, "sources": [source._asdict() for source in self.sources]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["rows"], tuple(SourcePosition(**source) for source in stored["sources"]))


class Lane(Protocol):
    @property
    def position(self) -> Position: ...

    def take(self) -> list[np.ndarray]:
        """The pieces of the next row. They fill it, unless the data has ended."""


class _OpenGroup(NamedTuple):
    epoch: int
    number: int
    parts: order.Group
    files: list[Future[TokenFile]]


class SourceLane:
    """A lane's way through one source."""

    def __init__(
        self, config: Config, source: Source, cuts: Sequence[int], lane: int, start: SourcePosition, workers: Workers
    ) -> None:
        self.source, self.cuts, self.lane, self.workers = source, cuts, lane, workers
        self.lanes, self.length, self.epochs = config.train.rows, config.train.seq_len, config.data.epochs
        self.seed = config.run.seed, lane
        self._place, self._trained = start, start.trained
        self._groups = self._open_groups(start)
        self._windows = self._read_windows(start, next(self._groups, None))  # its parts begin to load now
        self._window: order.Window | None = None

    @property
    def position(self) -> SourcePosition:
        if self._window is None:
            return self._place
        rows, packed = self._window.rows.taken, self._window.packed.taken
        return self._place._replace(row_tokens=rows, packed_tokens=packed, trained=self._trained)

    def take(self, tokens: int) -> tuple[list[np.ndarray], int]:
        """The pieces, and how many of the `tokens` are missing because the last epoch has ended."""
        pieces: list[np.ndarray] = []
        while True:
            if self._window:
                taken = self._window.take(tokens)
                count = sum(map(len, taken)) - len(taken)
                pieces, tokens, self._trained = pieces + taken, tokens - count, self._trained + count
            if not tokens or not (following := next(self._windows, None)):
                return pieces, tokens
            self._place, self._window = following

    def _open_groups(self, start: SourcePosition) -> Iterator[_OpenGroup]:
        epoch = start.epoch
        while not self.epochs or epoch < self.epochs:
            is_first = epoch == start.epoch
            ranges = (start if is_first else SourcePosition(epoch)).epoch_ranges(self.cuts, self.lane)
            groups = order.groups(self.source, ranges, self.lanes, *self.seed, epoch)
            for number in range(start.group if is_first else 0, len(groups)):
                files = [self.workers.submit(part.open) for part, _ in groups[number]]
                yield _OpenGroup(epoch, number, groups[number], files)
            epoch = next_busy_epoch(self.cuts, self.lane, epoch + 1)

    def _read_windows(
        self, start: SourcePosition, group: _OpenGroup | None
    ) -> Iterator[tuple[SourcePosition, order.Window]]:
        while group:
            files = [file.result() for file in group.files]
            following = None
            seed = *self.seed, group.epoch, group.number
            windows = order.windows(group.parts, files, self.lanes, self.length, *seed)
            resumed = start if (group.epoch, group.number) == (start.epoch, start.group) else SourcePosition()
            ranges = start.ranges if group.epoch == start.epoch else None
            for number in range(resumed.window, len(windows)):
                if number + max(PREFETCH_WINDOWS, len(windows) // 4) >= len(windows):
                    following = following or next(self._groups, None)
                pieces = [piece for span in windows[number] for piece in span.tokens.read(span.start, span.stop)]
                window = order.Window(pieces, self.length, *seed, number)
                if number == resumed.window:
                    window.skip(resumed.row_tokens, resumed.packed_tokens)
                yield SourcePosition(group.epoch, group.number, number, ranges=ranges), window
            group = following or next(self._groups, None)


class MixedLane:
    """Takes each row from one source, by the sources' weights."""

    def __init__(self, sources: Sequence[SourceLane], rows: int) -> None:
        self.sources, self.rows = sources, rows
        self.phase, self.length = sources[0].lane / sources[0].lanes, sources[0].length

    @property
    def position(self) -> Position:
        return Position(self.rows, tuple(lane.position for lane in self.sources))

    def take(self) -> list[np.ndarray]:
        # Lanes sit evenly round a circle that turns by the golden ratio, so each batch and lane keeps the weights.
        point = (self.phase + self.rows * GOLDEN_RATIO % 2**32 / 2**32) % 1
        self.rows += 1
        pieces: list[np.ndarray] = []
        candidates, missing = list(self.sources), self.length
        while missing and candidates:  # the others fill in for a source that has ended
            chosen, point = _choose([lane.source.weight for lane in candidates], point)
            taken, missing = candidates.pop(chosen).take(missing)
            pieces += taken
        return pieces


def _choose(weights: list[float], point: float) -> tuple[int, float]:
    """The weight on which a point from 0 to 1 falls, and where on that weight, again from 0 to 1."""
    point *= sum(weights)
    for number, weight in enumerate(weights):
        if point < weight or number == len(weights) - 1:
            break
        point -= weight
    return number, point / weight


class RandomLane:
    """Uniform random tokens, one document a row."""

    def __init__(self, config: Config, lane: int, position: Position) -> None:
        assert config.model.vocab_size, "the plan takes the vocabulary from the tokenizer"
        self.vocab_size, self.length, self.seed = config.model.vocab_size, config.train.seq_len, (config.run.seed, lane)
        self.position = position

    def take(self) -> list[np.ndarray]:
        self.position = Position(self.position.rows + 1)
        return [order.random_state(*self.seed, self.position.rows).randint(self.vocab_size, size=self.length + 1)]


def open_lane(config: Config, corpus: Corpus | None, cuts: Cuts, lane: int, start: Position, workers: Workers) -> Lane:
    """No corpus gives random tokens."""
    if corpus is None:
        return RandomLane(config, lane, start)
    starts = start.sources or [SourcePosition()] * len(cuts)
    sources = zip(corpus.sources, cuts, starts, strict=True)
    return MixedLane([SourceLane(config, source, own, lane, at, workers) for source, own, at in sources], start.rows)
