"""Saves and restores the training state and the data position, through Orbax."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from llmtrain.presets.errors import UserError
from llmtrain.trainer.step import TrainState


def by_name(state: TrainState) -> dict[str, Any]:
    """The stored form. Names such as "optimizer.adam.mu.embedding" keep it apart from any library's classes."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self.manager = ocp.CheckpointManager(folder, options=options, item_names=("state", "data"))

    def save(self, step: int, state: TrainState, position: dict[str, Any]) -> None:
        """Returns once the state is copied. It is written in the background, and appears whole or not at all."""
        items = ocp.args.Composite(state=ocp.args.StandardSave(by_name(state)), data=ocp.args.JsonSave(position))
        self.manager.save(step, args=items, force=True)

    def restore(self, abstract: TrainState) -> tuple[TrainState, dict[str, Any]] | None:
        """The newest checkpoint, laid out like `abstract`, or None if there is none."""
        step = self.manager.latest_step()
        if step is None:
            return None
        wanted = by_name(abstract)
        try:
            stored = ocp.StandardCheckpointHandler().metadata(self.manager.directory / str(step) / "state").tree
            # Checked first, so that a missing or extra weight is named.
            for name in sorted(wanted.keys() | stored.keys()):
                was, now = (tuple(side[name].shape) if name in side else "absent" for side in (stored, wanted))
                if was != now:
                    raise ValueError(f"{name} is {was} there and {now} in this model")
            items = ocp.args.Composite(state=ocp.args.StandardRestore(wanted), data=ocp.args.JsonRestore())
            restored = self.manager.restore(step, args=items)
        except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
            raise UserError(
                f"The checkpoint {self.folder / str(step)} cannot be restored: {' '.join(str(error).split()):.200}\n"
                f"Move it out of {self.folder} to resume from the one before."
            ) from None
        state = jax.tree.unflatten(jax.tree.structure(abstract), [restored.state[name] for name in wanted])
        return state, restored.data

    def close(self) -> None:
        self.manager.close()
