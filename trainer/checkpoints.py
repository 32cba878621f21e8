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
from jax.experimental import multihost_utils

from llmtrain.presets.errors import UserError
from llmtrain.trainer.hosts import FOREVER_MS, Hosts
from llmtrain.trainer.run_folder import RunFolder
from llmtrain.trainer.step import TrainState

POSITION = "data"  # its name among the checksums


def by_name(state: TrainState) -> dict[str, Any]:
    """The stored form. Names such as "optimizer.adam.mu.embedding" keep it apart from any library's classes."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


@functools.partial(jax.jit, static_argnums=1)
def _sum_words(arrays: list[Array], shardings: tuple[Any, ...]) -> Array:
    """A row of sums for each device. An all-reduce here would hang CPU hosts under JAX 0.12."""

    def total(array: Array) -> Array:
        words = lax.bitcast_convert_type(array, jnp.uint32)
        return (words ^ (words >> 15)).sum()

    if shardings[0].num_devices == 1:
        return jnp.stack([total(array) for array in arrays])[None]
    mesh, specs = shardings[0].mesh, [sharding.spec for sharding in shardings]

    def on_device(shards: list[Array]) -> Array:
        copied_along = [set(mesh.axis_names) - set(jax.tree.leaves(tuple(spec))) for spec in specs]
        first_copy = [sum(map(lax.axis_index, sorted(axes))) == 0 for axes in copied_along]
        return jnp.where(jnp.array(first_copy), jnp.stack([*map(total, shards)]), 0)[None]

    return jax.shard_map(on_device, mesh=mesh, in_specs=(specs,), out_specs=jax.P(mesh.axis_names), check_vma=False)(
        arrays
    )


def _checksums(arrays: dict[str, Array]) -> dict[str, int]:
    """The same on any mesh, since integers add in any order. Orbax does not notice changed bytes itself."""
    totals = _sum_words(list(arrays.values()), tuple(array.sharding for array in arrays.values()))
    rows = multihost_utils.process_allgather(totals, tiled=True)
    return dict(zip(arrays, rows.sum(0, dtype=rows.dtype).tolist(), strict=True))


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
        except _Unreadable as error:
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


def read_weights(
    folder: RunFolder, wanted: dict[str, jax.ShapeDtypeStruct], step: int | None = None
) -> tuple[int, dict[str, Array]]:
    """The step and `wanted` arrays of a checkpoint, by default the newest. A job may be training there meanwhile."""
    while steps := [step] if step else folder.saved_steps():
        path = folder.checkpoints / str(steps[-1])
        try:
            return steps[-1], _read(path, wanted, Hosts(), whole=False)[0]
        except _Unreadable as error:
            if steps[-1] in folder.saved_steps():
                raise UserError(
                    f"The checkpoint {path} cannot be read: {error}. Move it away to use the one before."
                ) from None
            if step:
                raise UserError(
                    f"A job has removed {path} meanwhile. Try again, or raise its checkpoint.keep."
                ) from None
    raise UserError(f"{folder.path} has no checkpoint yet. Train there first, or name another run.")


class _Unreadable(Exception):
    """Raised on all hosts alike."""


def _read(path: Path, wanted: dict[str, Any], hosts: Hosts, whole: bool) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays and the data position. With `whole`, an array that is not wanted is an error too."""
    _report_failures_once()
    handler, state, fault = ocp.PyTreeCheckpointHandler(), epath.Path(path / "state"), None
    try:
        checksums, position = (json.loads((path / item / "metadata").read_bytes()) for item in ("checksums", "data"))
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
        fault = _reason(error)
    if faults := hosts.gather(fault):
        raise _Unreadable(faults[min(faults)])
    for name, total in _checksums(arrays).items():
        if total != checksums.get(name):
            raise _Unreadable(f"{name} is damaged, as its checksum has changed")
    if whole and checksums.get(POSITION, _position_sum(position)) != _position_sum(position):
        raise _Unreadable("the data position is damaged, as its checksum has changed")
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
            checksums=ocp.args.JsonSave(_checksums(arrays) | {POSITION: _position_sum(position)}),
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
                f"A checkpoint could not be written to {self.folder.checkpoints}: {_reason(error)}. "
                "The older ones are whole. Free some space, or mend the disk, and run the command again."
            ) from None


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    # TensorStore's messages are a chain of quoted paths, then the cause, then its own source locations.
    words = re.sub(r'"[^"]*/[^"]*"|\[(source|tensorstore).*', "", str(error), flags=re.DOTALL).split()
    return " ".join(words)[:300].rstrip(".") or type(error).__name__
