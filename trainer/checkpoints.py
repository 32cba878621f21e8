"""Saves and restores the training state and the data position, through Orbax."""

import functools
import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax import Array, lax

from llmtrain.presets.errors import UserError
from llmtrain.trainer.run_folder import RunFolder
from llmtrain.trainer.step import TrainState


def by_name(state: TrainState) -> dict[str, Any]:
    """The stored form. Names such as "optimizer.adam.mu.embedding" keep it apart from any library's classes."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


@jax.jit
def _checksum(array: Array) -> Array:
    """The same on any mesh, since integers add in any order. Orbax does not notice changed bytes itself."""
    words = lax.bitcast_convert_type(array, jnp.uint32)
    return (words ^ (words >> 15)).sum()


def _checksums(arrays: dict[str, Array]) -> dict[str, int]:
    return {name: int(_checksum(array)) for name, array in arrays.items()}  # one at a time, as in validation_loss


@functools.cache
def _report_failures_once() -> None:
    """A failed save or restore raises once, but also logs a traceback for every array that was still in flight."""
    for library in ("absl", "asyncio"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    show = sys.unraisablehook

    def show_others(event: Any) -> None:
        if not any(echo in str(event.exc_value) for echo in ("Event loop is closed", "TensorStore")):
            show(event)

    sys.unraisablehook = show_others


def read_weights(folder: RunFolder, wanted: dict[str, jax.ShapeDtypeStruct]) -> tuple[int, dict[str, Array]]:
    """The step of the newest checkpoint and its `wanted` arrays. It changes nothing, so a job may be training there."""
    _report_failures_once()
    while steps := folder.saved_steps():
        path = folder.checkpoints / str(steps[-1])
        try:
            with _reported(f"The checkpoint {path} cannot be read", "Move it away to use the one before."):
                return steps[-1], _read_arrays(path, wanted)
        except UserError:
            if folder.saved_steps()[-1:] == steps[-1:]:  # or else a job has replaced it meanwhile
                raise
    raise UserError(f"{folder.path} has no checkpoint yet. Train there first, or name another run.")


def _read_arrays(path: Path, wanted: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
    as_stored = {name: ocp.ArrayRestoreArgs(sharding=like.sharding) for name, like in wanted.items()}
    request = ocp.args.PyTreeRestore(wanted, restore_args=as_stored, partial_restore=True)
    arrays = ocp.PyTreeCheckpointHandler().restore(epath.Path(path / "state"), args=request)
    stored = json.loads((path / "checksums" / "metadata").read_bytes())
    if absent := wanted.keys() - stored.keys():
        raise ValueError(f"{min(absent)} is absent there")
    for name, total in _checksums(arrays).items():
        if arrays[name].shape != wanted[name].shape:
            raise ValueError(f"{name} is {arrays[name].shape} there and {wanted[name].shape} in this model")
        if total != stored[name]:
            raise ValueError(f"{name} is damaged, as its checksum has changed")
    return arrays


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder = folder
        _report_failures_once()
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self.manager = ocp.CheckpointManager(folder, options=options, item_names=("state", "data", "checksums"))

    def save(self, step: int, state: TrainState, position: dict[str, Any]) -> None:
        """Returns once the state is copied. It is written in the background, and appears whole or not at all."""
        if step == self.manager.latest_step():
            return
        arrays = by_name(state)
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(arrays),
            data=ocp.args.JsonSave(position),
            checksums=ocp.args.JsonSave(_checksums(arrays)),
        )
        with self._writing():
            self.manager.save(step, args=items, force=True)

    def restore(self, abstract: TrainState) -> tuple[TrainState, dict[str, Any]] | None:
        """The newest checkpoint, laid out like `abstract`, or None if there is none."""
        step = self.manager.latest_step()
        if step is None:
            return None
        wanted = by_name(abstract)
        instead = "resume from the one before" if len(self.manager.all_steps()) > 1 else "start again from step 0"
        with _reported(f"The checkpoint {self.folder / str(step)} cannot be restored", f"Move it away to {instead}."):
            stored = ocp.StandardCheckpointHandler().metadata(self.manager.directory / str(step) / "state").tree
            for name in sorted(wanted.keys() | stored.keys()):
                was, now = (tuple(side[name].shape) if name in side else "absent" for side in (stored, wanted))
                if was != now:
                    raise ValueError(f"{name} is {was} there and {now} in this model")
            items = ocp.args.Composite(
                state=ocp.args.StandardRestore(wanted), data=ocp.args.JsonRestore(), checksums=ocp.args.JsonRestore()
            )
            restored = self.manager.restore(step, args=items)
            for name, total in _checksums(restored.state).items():
                if total != restored.checksums[name]:
                    raise ValueError(f"{name} is damaged, as its checksum has changed")
        state = jax.tree.unflatten(jax.tree.structure(abstract), [restored.state[name] for name in wanted])
        return state, restored.data

    def close(self) -> None:
        with self._writing():
            self.manager.close()

    def _writing(self) -> Any:
        fix = "The older ones are whole. Free some space, or mend the disk, and run the command again."
        return _reported(f"A checkpoint could not be written to {self.folder}", fix)


@contextmanager
def _reported(problem: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        # TensorStore's messages are a chain of quoted paths, then the cause, then its own source locations.
        reason = " ".join(re.sub(r'"[^"]*/[^"]*"|\[(source|tensorstore).*', "", str(cause), flags=re.DOTALL).split())
        raise UserError(f"{problem}: {reason:.300}. {fix}") from None
