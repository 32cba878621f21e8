"""What a plan takes over from the steps that its run, or the parent of a new phase, has already trained."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from llmtrain.data.corpus import Corpus, Source, split_fingerprint
from llmtrain.data.lanes import SourcePosition
from llmtrain.data.sharding import Cuts, cut_into_shares
from llmtrain.presets.keys import data_keys, keys_with
from llmtrain.presets.schema import Config
from llmtrain.presets.traits import Change, Tag
from llmtrain.presets.validate import validate
from llmtrain.trainer.plan.settings import inherited
from llmtrain.trainer.store.migrations import (
    equal_row_cuts,
    upgrade_shares,
    upgrade_source_position,
    upgrade_tokens_seen,
    version_1_fingerprint,
)
from llmtrain.trainer.store.progress import read_stored_progress
from llmtrain.trainer.store.rates import RateSchedule
from llmtrain.trainer.store.record import Origin, Record, read_record, record_of
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import Checkpoint


class Past(NamedTuple):
    step: int  # the plan trains the steps after this one
    cuts: Cuts
    origin: Origin = Origin()
    rates: tuple[RateSchedule, ...] = ()
    version_1_files: list[str] | None = None
    handover: "Handover | None" = None  # if the run has no checkpoint of its own yet


class ParentSource(NamedTuple):
    """A source of a new phase, as its parent read it."""

    source: Source
    cuts: list[int]
    positions: list[SourcePosition]  # by lane

    @property
    def trained(self) -> int:
        return sum(position.trained for position in self.positions)


@dataclass(frozen=True)
class Handover:
    """The data of a new phase, beside its parent's."""

    checkpoint: Checkpoint
    config: Config
    corpus: Corpus | None

    @cached_property
    def record(self) -> Record:
        return record_of(self.checkpoint)

    @cached_property
    def parent(self) -> Config:
        return validate(inherited(self.record))

    @property
    def later_changes(self) -> list[tuple[int, str]]:
        """The changes that the parent made after the checkpoint and the phase inherits, each with its step."""
        changes = [change for change in self.record.changes if change.step >= self.checkpoint.step]
        not_inherited = (*keys_with(Change.EACH_LAUNCH), "devices")
        return [(step, line) for step, lines in changes for line in lines if not line.startswith(not_inherited)]

    @cached_property
    def progress(self) -> dict[str, Any]:
        return read_stored_progress(self.checkpoint)

    @cached_property
    def tokens_seen(self) -> int:
        return upgrade_tokens_seen(self.progress, self.checkpoint.step, self.parent)

    @cached_property
    def sources(self) -> list[ParentSource | None]:
        """How the parent read each of the phase's sources. None stands for a source that is new or has changed."""
        pairs = zip(_sources_of(self.corpus), self._numbers, strict=True)
        return [None if number is None else self._as_read(source, number) for source, number in pairs]

    @property
    def has_same_batches(self) -> bool:
        same_sources = self._numbers == list(range(len(self._fingerprints)))
        return self._has_same_lanes and same_sources and self.config.data.weights == self.parent.data.weights

    @property
    def keeps_lanes(self) -> bool:
        """Whether each lane simply goes on. Version 1's uneven shares are kept only to repeat the parent."""
        return self.has_same_batches or (self._has_same_lanes and not self.record.version_1_files)

    @property
    def _has_same_lanes(self) -> bool:
        ours, theirs = ((each.train.rows, each.train.seq_len, each.run.seed) for each in (self.config, self.parent))
        return ours == theirs

    @cached_property
    def _fingerprints(self) -> list[list[str]]:
        return split_fingerprint(self.record.identity["data.path"])

    @cached_property
    def _numbers(self) -> list[int | None]:
        """Each source's number in the parent, or None if the parent did not have that source."""
        numbers: list[int | None] = []
        for source, column in zip(_sources_of(self.corpus), self.config.data.columns, strict=False):
            unmatched = (number for number in range(len(self._fingerprints)) if number not in numbers)
            numbers.append(next((number for number in unmatched if self._is_same(source, column, number)), None))
        return numbers

    def _is_same(self, source: Source, column: str, number: int) -> bool:
        recorded, is_version_1 = self._fingerprints[number], self.record.cuts is None
        # In these two cases the fingerprint covers only the files, so the settings that make tokens must match too.
        if not source.counted or is_version_1:
            keys = data_keys(Tag.CHANGES_TOKENS)
            ours, theirs = self.config.data.model_dump(include=keys), self.parent.data.model_dump(include=keys)
            parent_column = self.parent.data.columns[number]
            if ours != theirs or column != parent_column:
                return False
        if is_version_1:
            return source.counted and version_1_fingerprint([source], recorded) == recorded
        return source.fingerprint() == recorded

    def _as_read(self, source: Source, number: int) -> ParentSource:
        record, lanes = self.record, self.parent.train.rows
        cuts = equal_row_cuts(source, lanes) if record.cuts is None else record.cuts[number]
        positions = [
            upgrade_source_position(self.progress, lane, number, source, cuts, self.parent, record.version_1_files)
            for lane in range(lanes)
        ]
        return ParentSource(source, cuts, positions)


def _sources_of(corpus: Corpus | None) -> list[Source]:
    """Random tokens have no corpus, and so no sources."""
    return list(corpus.sources) if corpus else []


def find_past(config: Config, corpus: Corpus | None) -> Past:
    lanes = config.train.rows
    folder = RunFolder(config.run.dir) if config.run.dir else None
    record = read_record(folder) if folder and folder.has_trained() else None
    steps = folder.saved_steps() if folder and record else []
    if config.run.parent and not steps:
        return past_of_parent(config, corpus)
    if not record:
        return Past(0, _new_cuts(config, corpus))
    cuts, version_1_files = upgrade_shares(record.cuts, record.version_1_files, corpus, lanes)
    stored_lanes_and_tokens = [(len(source_cuts) - 1, source_cuts[-1]) for source_cuts in cuts]
    if stored_lanes_and_tokens != [(lanes, source.tokens) for source in _sources_of(corpus)]:
        return Past(0, _new_cuts(config, corpus))  # the data has changed, so the resume will be refused
    return Past(max(steps, default=0), cuts, record.origin, record.rates, version_1_files)


def _new_cuts(config: Config, corpus: Corpus | None) -> Cuts:
    tokens = [source.tokens for source in _sources_of(corpus)]
    return cut_into_shares(tokens, config.train.rows, config.train.seq_len)


def past_of_parent(config: Config, corpus: Corpus | None) -> Past:
    assert config.run.parent
    handover = Handover(Checkpoint.parse(config.run.parent), config, corpus)
    step, record, new_cuts = handover.checkpoint.step, handover.record, _new_cuts(config, corpus)
    cuts = [
        old.cuts if old and handover.keeps_lanes else new for old, new in zip(handover.sources, new_cuts, strict=True)
    ]
    if handover.has_same_batches:
        return Past(step, cuts, record.origin, record.rates, record.version_1_files, handover)
    origin = Origin(step, handover.tokens_seen, [old.trained if old else 0 for old in handover.sources])
    return Past(step, cuts, origin, record.rates, handover=handover)
