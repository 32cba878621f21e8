"""Saves and restores the training state and the data position, through Orbax."""

import functools
import json
import logging
import re
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax import Array, lax

from llmtrain.presets.errors import UserError
from llmtrain.trainer.hosts import FOREVER_MS, Hosts
from llmtrain.trainer.run_folder import RunFolder
from llmtrain.trainer.step import TrainState

POSITION = "data"  # its name among the checksums
# TensorStore raises ValueError for everything. Error number 2 is a missing file.
STORE_FAILED = re.compile(
    r"^(ABORTED|CANCELLED|DEADLINE_EXCEEDED|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED|UNAVAILABLE)"
    r"|OS error (?!2\b)|os_error_code='(?!2')"
)


def by_name(state: TrainState) -> dict[str, Any]:
    """The stored form. Names such as "optimizer.adam.mu.embedding" keep it apart from any library's classes."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


@jax.jit
def _sum_words(arrays: dict[str, Array]) -> dict[str, Array]:
    """The same on any mesh, since integers add in any order. Orbax does not notice changed bytes itself."""
    words = {name: lax.bitcast_convert_type(array, jnp.uint32) for name, array in arrays.items()}
    return {name: (each ^ (each >> 15)).sum() for name, each in words.items()}


def checksums(arrays: dict[str, Array]) -> dict[str, int]:
    return {name: int(total) for name, total in jax.device_get(_sum_words(arrays)).items()}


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


class Restored(NamedTuple):
    state: TrainState
    position: dict[str, Any]
    notes: list[str]  # on newer checkpoints that were passed over


def restore(folder: RunFolder, abstract: TrainState, hosts: Hosts) -> Restored | None:
    """The newest sound checkpoint, laid out like `abstract`. Newer ones are set aside, once it has been read."""
    wanted, faults = by_name(abstract), {}
    for step in reversed(hosts.from_first(folder.saved_steps())):
        path = folder.checkpoints / str(step)
        try:
            arrays, position = _read(path, wanted, hosts, whole=True)
        except _Damaged as error:
            faults[path] = str(error)
            continue
        notes = []
        for damaged, fault in faults.items():
            aside = f"{damaged.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
            notes.append(f"The checkpoint {damaged} cannot be restored: {fault}. It is kept as {aside}.")
            if hosts.is_first:
                damaged.rename(damaged.parent / aside)
        hosts.gather()
        return Restored(
            jax.tree.unflatten(jax.tree.structure(abstract), [arrays[name] for name in wanted]), position, notes
        )
    for path, fault in faults.items():
        raise UserError(
            f"The checkpoint {path} cannot be restored: {fault}. There is no older one that can. "
            f"Mend it, or move {folder.checkpoints} away to start again from step 0."
        )
    return None


def read_weights(folder: RunFolder, wanted: dict[str, jax.ShapeDtypeStruct], step: int) -> dict[str, Array]:
    """The `wanted` arrays of a checkpoint. A job may be training there meanwhile."""
    try:
        return _read(folder.checkpoints / str(step), wanted, Hosts(), whole=False)[0]
    except _Damaged as error:
        raise unreadable(folder, step, error) from None


def unreadable(folder: RunFolder, step: int, error: Exception) -> UserError:
    path = folder.checkpoints / str(step)
    if step not in folder.saved_steps():
        return UserError(f"A job has removed {path} meanwhile. Try again, or raise its checkpoint.keep.")
    return UserError(f"The checkpoint {path} cannot be read: {reason(error)}. Move it away to use the one before.")


class _Damaged(Exception):
    """Raised on all hosts alike."""


def _is_damage(error: BaseException) -> bool:
    """Whether it is about the contents. A store that fails to answer says nothing of them."""
    cause = _root_cause(error)
    about_contents = isinstance(cause, FileNotFoundError | ValueError | LookupError | TypeError)
    return about_contents and not STORE_FAILED.search(str(cause))


def _read(path: Path, wanted: dict[str, Any], hosts: Hosts, whole: bool) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays and the data position. With `whole`, an array that is not wanted is an error too."""
    _report_failures_once()
    handler, state, fault = ocp.PyTreeCheckpointHandler(), epath.Path(path / "state"), None
    try:
        sums, position = (json.loads((path / item / "metadata").read_bytes()) for item in ("checksums", "data"))
        stored = handler.metadata(state).tree
        for name in sorted(wanted.keys() | (stored.keys() if whole else ())):
            was, now = (tuple(side[name].shape) if name in side else "absent" for side in (stored, wanted))
            if was != now:
                raise ValueError(f"{name} is {was} there and {now} in this model")
        placed = {name: ocp.ArrayRestoreArgs(sharding=like.sharding) for name, like in wanted.items()}
        arrays = handler.restore(state, args=ocp.args.PyTreeRestore(wanted, restore_args=placed, partial_restore=True))
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them
        fault = reason(error), _is_damage(error)
    if faults := hosts.gather(fault):
        if failures := [why for why, is_damage in faults.values() if not is_damage]:
            raise UserError(
                f"The checkpoint {path} could not be read: {failures[0]}. Nothing was changed, so run the command "
                "again. If it stays unreadable, move it away to use the one before."
            )
        raise _Damaged(faults[min(faults)][0])
    for name, total in checksums(arrays).items():
        if total != sums.get(name):
            raise _Damaged(f"{name} is damaged, as its checksum has changed")
    if whole and sums.get(POSITION, _position_sum(position)) != _position_sum(position):
        raise _Damaged("the data position is damaged, as its checksum has changed")
    return arrays, position


def _position_sum(position: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(position, sort_keys=True).encode())


class Checkpoints:
    """Writes them. Every host must make the same calls."""

    def __init__(self, folder: RunFolder, keep: int) -> None:
        self.folder = folder
        _report_failures_once()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(FOREVER_MS // 1000, post_finalization_callback=folder.make_durable),
        )
        # Compression would save a fourteenth of the bytes, for more CPU time than all the rest of a save.
        handlers = {"state": ocp.PyTreeCheckpointHandler(use_compression=False)}
        handlers |= {name: ocp.JsonCheckpointHandler() for name in ("data", "checksums")}
        with self._writing():
            self.manager = ocp.CheckpointManager(folder.checkpoints, options=options, item_handlers=handlers)

    def save(self, step: int, state: TrainState, position: dict[str, Any]) -> None:
        """Returns once the state is copied. It is written in the background, and appears whole or not at all."""
        arrays = by_name(state)
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(arrays),
            data=ocp.args.JsonSave(position),
            checksums=ocp.args.JsonSave(checksums(arrays) | {POSITION: _position_sum(position)}),
        )
        with self._writing():
            self.manager.save(step, args=items, force=True)

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        with self._writing():
            self.manager.check_for_errors()

    def close(self) -> None:
        with self._writing():
            self.manager.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:
            raise UserError(
                f"A checkpoint could not be written to {self.folder.checkpoints}: {reason(error)}. "
                "The older ones are whole. Free some space, or mend the disk, and run the command again."
            ) from None


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def reason(error: BaseException) -> str:
    error = _root_cause(error)
    # TensorStore's messages are a chain of quoted paths, then the cause, then its own source locations.
    words = re.sub(r'"[^"]*/[^"]*"|\[(source|tensorstore).*', "", str(error), flags=re.DOTALL).split()
    return " ".join(words)[:300].rstrip(".") or type(error).__name__
