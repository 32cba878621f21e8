"""The state and the data position that training starts from: new, resumed, or taken over from a parent."""

from collections.abc import Sequence
from typing import NamedTuple

from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.plan.positions import first_progress, stored_progress
from llmtrain.trainer.step import Trainer, TrainState
from llmtrain.trainer.store.checkpoints import read_state, restore
from llmtrain.trainer.store.progress import Progress
from llmtrain.trainer.store.run_folder import RunFolder


class Start(NamedTuple):
    state: TrainState
    progress: Progress  # of this host's lanes
    notes: Sequence[str] = ()


def find_start(trainer: Trainer, folder: RunFolder, hosts: Hosts) -> Start:
    plan, rows = trainer.plan, trainer.host_rows
    if handover := plan.past.handover:
        parent = handover.checkpoint
        state = read_state(parent.folder, parent.step, trainer.stored_shapes, hosts).state
        return Start(trainer.from_stored(state), first_progress(plan, rows, hosts))
    if restored := restore(folder, trainer.stored_shapes, hosts):
        progress = stored_progress(plan, restored.position, int(restored.state.step), rows)
        return Start(trainer.from_stored(restored.state), progress, restored.notes)
    return Start(trainer.new_state(hosts), first_progress(plan, rows, hosts))
