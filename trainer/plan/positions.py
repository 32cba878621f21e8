"""Where the lanes of a plan stand at a checkpoint, and before its run's first step."""

from collections.abc import Sequence
from typing import Any

from llmtrain.data.lanes import Position, SourcePosition
from llmtrain.data.leftovers import Leftover, OldLanes, deal
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.plan.lineage import Handover, ParentSource
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.store.migrations import upgrade_position, upgrade_tokens_seen
from llmtrain.trainer.store.progress import Progress


def stored_progress(plan: Plan, stored: dict[str, Any], step: int, rows: Sequence[int]) -> Progress:
    """The progress of the lanes of these batch `rows`, from a checkpoint that was trained on the plan's batches."""
    files = plan.past.version_1_files
    lanes = {row: upgrade_position(stored, row, plan.config, plan.corpus, plan.cuts, files) for row in rows}
    tokens_seen = upgrade_tokens_seen(stored, step, plan.config)
    return Progress(lanes, tokens_seen, stored.get("first_loss"), stored.get("usual_loss"))


def first_progress(plan: Plan, rows: Sequence[int], hosts: Hosts) -> Progress:
    """The progress before the first step of a run or a phase. Every host must call this."""
    if not (handover := plan.past.handover):
        return Progress(dict.fromkeys(rows, Position(0, (SourcePosition(),) * len(plan.cuts))))
    step = handover.checkpoint.step
    if handover.has_same_batches:
        return stored_progress(plan, handover.progress, step, rows)
    by_source = [_source_positions(handover, old, hosts) for old in handover.sources]
    lanes = {row: Position(step, tuple(positions[row] for positions in by_source)) for row in rows}
    return Progress(lanes, handover.tokens_seen)


def _source_positions(handover: Handover, old: ParentSource | None, hosts: Hosts) -> list[SourcePosition]:
    """Where each of the phase's lanes starts in one source."""
    train, parent = handover.config.train, handover.parent
    if old is None:
        return [SourcePosition()] * train.rows
    if handover.keeps_lanes:
        return old.positions

    old_lanes = OldLanes(old.source, old.cuts, parent.train.seq_len, parent.run.seed)
    epoch = max(position.epoch for position in old.positions)
    own_lanes = range(hosts.index, len(old.positions), hosts.count)  # each reads data, so hosts divide the work
    own_leftovers: list[Leftover] = []
    for lane in own_lanes:
        own_leftovers += old_lanes.leftovers(lane, old.positions[lane], epoch)
    by_host = hosts.gather(own_leftovers)
    leftovers = (Leftover(*fields) for sent in by_host.values() for fields in sent)
    shares = deal(leftovers, train.rows, train.seq_len)
    # Only the sum of `trained` over the lanes is ever read, so lane 0 carries all of it.
    return [
        SourcePosition(epoch, trained=old.trained if lane == 0 else 0, ranges=share)
        for lane, share in enumerate(shares)
    ]
