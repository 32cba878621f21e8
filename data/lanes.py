"""A lane fills one row of every training batch from its own share of the data.

Lanes know nothing of each other or of hosts, so the batches are the same however the lanes are spread over hosts.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from llmtrain.data import order
from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.packing import Pieces, count_tokens
from llmtrain.data.parts import Workers
from llmtrain.data.sharding import Cuts, TokenRange, next_busy_epoch, share_of
from llmtrain.data.token_file import TokenFile
from llmtrain.presets.schema import Config

# The next group starts to load when this many windows are left, or a quarter of the group's windows if that is more.
# Loading it sooner would keep two groups of huge parts on the disk for longer.
PREFETCH_WINDOWS = 64
GOLDEN_RATIO = 0x9E3779B9  # the ratio's fractional part, times 2**32


class SourcePosition(NamedTuple):
    """How far a lane has read in one source. Checkpoints store these fields under their names."""

    epoch: int = 0
    group: int = 0
    window: int = 0
    row_tokens: int = 0  # tokens taken from Window.rows
    packed_tokens: int = 0  # tokens taken from Window.packed
    trained: int = 0  # tokens taken since the run began
    ranges: Sequence[TokenRange] | None = None  # if set, the lane takes these in this epoch instead of its share

    def epoch_ranges(self, cuts: Sequence[int], lane: int) -> Sequence[TokenRange]:
        """All the tokens that the lane takes in this epoch."""
        return [share_of(cuts, lane, self.epoch)] if self.ranges is None else self.ranges


@dataclass(frozen=True)
class Position:
    """How far a lane has read in every source."""

    rows: int = 0  # how many rows the lane has made
    sources: tuple[SourcePosition, ...] = ()

    def __deepcopy__(self, _memo: object) -> Self:
        return self  # Grain copies every lane's position for every batch

    def to_json(self) -> dict[str, Any]:
        return {"rows": self.rows, "sources": [source._asdict() for source in self.sources]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["rows"], tuple(SourcePosition(**source) for source in stored["sources"]))


class Lane(Protocol):
    @property
    def position(self) -> Position: ...

    def take(self) -> Pieces:
        """The pieces of the next row. They fill it, unless the data has ended."""


class _OpenGroup(NamedTuple):
    epoch: int
    number: int
    parts: order.Group
    files: list[Future[TokenFile]]  # one for each part


class SourceLane:
    """Reads one lane's shares of one source, epoch after epoch."""

    def __init__(
        self, config: Config, source: Source, cuts: Sequence[int], lane: int, start: SourcePosition, workers: Workers
    ) -> None:
        self.source, self.cuts, self.lane, self.workers = source, cuts, lane, workers
        self.lane_count = config.train.rows
        self.seq_len = config.train.seq_len
        self.epochs = config.data.epochs
        self.seed = config.run.seed, lane
        self._trained = start.trained
        self._groups = self._open_groups(start)
        first_group = next(self._groups, None)  # starts loading its parts in the background
        self._windows = self._read_windows(start, first_group)
        self._window: order.Window | None = None
        self._window_position = start

    @property
    def position(self) -> SourcePosition:
        if self._window is None:
            return self._window_position
        return self._window_position._replace(
            row_tokens=self._window.rows.taken, packed_tokens=self._window.packed.taken, trained=self._trained
        )

    def take(self, tokens: int) -> tuple[Pieces, int]:
        """Returns the next pieces, and how many of the `tokens` are missing because the last epoch has ended."""
        pieces: Pieces = []
        missing = tokens
        while True:
            if self._window:
                taken = self._window.take(missing)
                count = count_tokens(taken)
                pieces += taken
                missing -= count
                self._trained += count
            following = next(self._windows, None) if missing else None
            if following is None:
                return pieces, missing
            self._window_position, self._window = following

    def _open_groups(self, start: SourcePosition) -> Iterator[_OpenGroup]:
        """Yields the groups from `start` on. A group's parts begin to load when it is yielded."""
        position = start
        while not self.epochs or position.epoch < self.epochs:
            epoch, ranges = position.epoch, position.epoch_ranges(self.cuts, self.lane)
            groups = order.groups(self.source, ranges, self.lane_count, *self.seed, epoch)
            for number in range(position.group, len(groups)):
                files = [self.workers.submit(entry.part.open) for entry in groups[number]]
                yield _OpenGroup(epoch, number, groups[number], files)
            position = SourcePosition(epoch=next_busy_epoch(self.cuts, self.lane, epoch + 1))

    def _read_windows(
        self, start: SourcePosition, group: _OpenGroup | None
    ) -> Iterator[tuple[SourcePosition, order.Window]]:
        """Yields the windows from `start` on, each with the position at which it begins."""
        while group:
            files = [file.result() for file in group.files]
            seed = *self.seed, group.epoch, group.number
            windows = order.windows(group.parts, files, self.lane_count, self.seq_len, *seed)
            is_start_group = (group.epoch, group.number) == (start.epoch, start.group)
            resume_at = start if is_start_group else SourcePosition()
            ranges = start.ranges if group.epoch == start.epoch else None
            prefetch_from = len(windows) - max(PREFETCH_WINDOWS, len(windows) // 4)
            next_group = None
            for number in range(resume_at.window, len(windows)):
                if number >= prefetch_from and next_group is None:
                    next_group = next(self._groups, None)
                pieces = [piece for span in windows[number] for piece in span.file.read(span.start, span.stop)]
                window = order.Window(pieces, self.seq_len, *seed, number)
                if number == resume_at.window:
                    window.skip(resume_at.row_tokens, resume_at.packed_tokens)
                yield SourcePosition(group.epoch, group.number, number, ranges=ranges), window
            group = next_group or next(self._groups, None)


class MixedLane:
    """Takes each row from one source, by the sources' weights."""

    def __init__(self, sources: Sequence[SourceLane], rows: int) -> None:
        self.sources, self.rows = sources, rows
        self.offset = sources[0].lane / sources[0].lane_count
        self.seq_len = sources[0].seq_len

    @property
    def position(self) -> Position:
        return Position(self.rows, tuple(lane.position for lane in self.sources))

    def take(self) -> Pieces:
        # A point in [0, 1) picks the source. The lanes' points are evenly spaced, so each batch follows the weights.
        # They advance by the golden ratio at each row, a low-discrepancy sequence, so each lane follows them too.
        advance = (self.rows * GOLDEN_RATIO) % 2**32 / 2**32
        point = (self.offset + advance) % 1
        self.rows += 1
        pieces: Pieces = []
        candidates, missing = list(self.sources), self.seq_len
        while missing and candidates:  # the others fill in for a source that has ended
            chosen, point = _choose([lane.source.weight for lane in candidates], point)
            taken, missing = candidates.pop(chosen).take(missing)
            pieces += taken
        return pieces


def _choose(weights: list[float], point: float) -> tuple[int, float]:
    """Divides [0, 1) in proportion to the weights, and returns the index of the interval that holds `point`.

    Also returns the point's place within that interval, rescaled to [0, 1), which serves for a further choice.
    """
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
        self.vocab_size = config.model.vocab_size
        self.seq_len = config.train.seq_len
        self.seed = config.run.seed, lane
        self.position = position

    def take(self) -> Pieces:
        self.position = Position(self.position.rows + 1)
        return [order.random_state(*self.seed, self.position.rows).randint(self.vocab_size, size=self.seq_len + 1)]


def open_lane(config: Config, corpus: Corpus | None, cuts: Cuts, lane: int, start: Position, workers: Workers) -> Lane:
    """Opens a lane at the position `start`. Without a corpus, the lane gives random tokens."""
    if corpus is None:
        return RandomLane(config, lane, start)
    starts = start.sources or [SourcePosition()] * len(cuts)
    source_lanes = [
        SourceLane(config, source, source_cuts, lane, source_start, workers)
        for source, source_cuts, source_start in zip(corpus.sources, cuts, starts, strict=True)
    ]
    return MixedLane(source_lanes, start.rows)
