"""What a checkpoint holds beside its arrays: how far the run has come."""

import json
from typing import Any, NamedTuple

from llmtrain.data.lanes import Position
from llmtrain.presets.errors import UserError
from llmtrain.trainer.store.migrations import FORMAT_VERSION
from llmtrain.trainer.store.run_reference import Checkpoint


class Progress(NamedTuple):
    lanes: dict[int, Position]  # by batch row
    tokens_seen: int = 0  # a phase counts its parent's too
    first_loss: float | None = None  # on this data, which a diverged loss is compared with
    usual_loss: float | None = None  # of the recent steps, which a spike is compared with

    def to_json(self) -> dict[str, Any]:
        lanes = {str(row): position.to_json() for row, position in self.lanes.items()}
        return {"format_version": FORMAT_VERSION, **self._asdict(), "lanes": lanes}


def read_stored_progress(checkpoint: Checkpoint) -> dict[str, Any]:
    """The JSON as it was written, in any format. Its checksum is checked when the arrays are read."""
    folder = checkpoint.folder
    path = folder.checkpoints / str(checkpoint.step)
    try:
        return dict(json.loads(folder.read_whole(path / "data" / "metadata") or b""))
    except (ValueError, TypeError):
        raise UserError(f"The checkpoint {path} is damaged or has been removed. Name another step.") from None
