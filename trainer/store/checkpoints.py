"""Saves and restores the training state and the data position, and decides which checkpoints stay."""

import errno
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
from jax import Array

from llmtrain.presets.errors import StoreUnavailable, UserError
from llmtrain.presets.retry import Result, may_pass
from llmtrain.presets.schema import CheckpointConfig
from llmtrain.trainer.cluster.background import Background
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.store import checkpoint_folders as folders
from llmtrain.trainer.store.checkpoint_files import reason, retried_in_store
from llmtrain.trainer.store.checkpoint_format import (
    StoredCheckpoint,
    checksums,
    copy_to_host,
    read_arrays,
    write_index,
    write_parts,
)
from llmtrain.trainer.store.run_folder import RunFolder

State = TypeVar("State")  # a tree of arrays

# TensorStore raises ValueError for everything. Error number 2 is a missing file.
STORE_FAILED = re.compile(
    r"^(ABORTED|CANCELLED|DEADLINE_EXCEEDED|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED|UNAVAILABLE)"
    r"|OS error (?!2\b)|os_error_code='(?!2')"
)


def by_name(state: State) -> dict[str, Any]:
    """The arrays under names such as "optimizer.adam.mu.embedding", which depend on no library's classes."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


class Restored(NamedTuple, Generic[State]):
    state: State
    position: dict[str, Any]
    notes: list[str]  # on newer checkpoints that were passed over


def restore(folder: RunFolder, abstract: State, hosts: Hosts) -> Restored[State] | None:
    """The newest sound checkpoint, laid out like `abstract`. Newer ones are set aside, once it has been read."""
    faults = {}
    steps = hosts.from_first(folder.saved_steps() if hosts.is_first else None)
    for step in reversed(steps):
        try:
            restored = _read_whole(folder, step, abstract, hosts)
        except _Damaged as error:
            faults[step] = f"The checkpoint {folder.checkpoints / str(step)} cannot be restored: {error}."
            continue
        notes = []
        if hosts.is_first:
            for damaged, fault in faults.items():
                new_name = _attempt(folder, partial(folders.set_aside, folder, damaged, "damaged"))
                notes.append(f"{fault} It is kept as {new_name}.")
        return restored._replace(notes=hosts.from_first(notes))
    if faults:
        raise UserError(
            f"{faults[max(faults)]} There is no older one that can. "
            f"Mend it, or move {folder.checkpoints} away to start again from step 0."
        )
    return None


def read_state(folder: RunFolder, step: int, abstract: State, hosts: Hosts) -> Restored[State]:
    """Reads one whole checkpoint. Nothing is written, so a job may be training there meanwhile."""
    try:
        return _read_whole(folder, step, abstract, hosts)
    except _Damaged as error:
        raise unreadable(folder, step, error) from None


def read_weights(
    folder: RunFolder, wanted: dict[str, jax.ShapeDtypeStruct], step: int, hosts: Hosts | None = None
) -> dict[str, Array]:
    """The `wanted` arrays of a checkpoint. A job may be training there meanwhile."""
    try:
        return _read(folder, step, wanted, hosts or Hosts(), whole=False).arrays
    except _Damaged as error:
        raise unreadable(folder, step, error) from None


def unreadable(folder: RunFolder, step: int, error: Exception) -> UserError:
    path = folder.checkpoints / str(step)
    if not isinstance(error, _Damaged) and not _is_damage(error):
        return _read_failure(folder, step, reason(error), may_pass(error))
    if step not in folder.saved_steps():
        return UserError(f"A job has removed {path} meanwhile. Try again, or raise its checkpoint.keep.")
    return UserError(f"The checkpoint {path} cannot be read: {reason(error)}. Move it away to use the one before.")


def _read_failure(folder: RunFolder, step: int, why: str, passing: bool) -> UserError:
    kind = StoreUnavailable if passing else UserError
    return kind(
        f"The checkpoint {folder.checkpoints / str(step)} could not be read: {why}. Nothing was changed, so run the "
        "command again. If it stays unreadable, move it away to use the one before."
    )


class _Damaged(Exception):
    """Raised on all hosts alike."""


class _Fault(NamedTuple):
    why: str
    is_damage: bool
    may_pass: bool


class _Contents(NamedTuple):
    arrays: dict[str, Array]
    position: dict[str, Any]


def _is_damage(error: Exception) -> bool:
    """Whether the error shows that the checkpoint's contents are wrong. A store that does not answer shows nothing."""
    about_contents = isinstance(error, FileNotFoundError | ValueError)
    return about_contents and not STORE_FAILED.search(str(error)) and not may_pass(error)


def _read_whole(folder: RunFolder, step: int, abstract: State, hosts: Hosts) -> Restored[State]:
    wanted = by_name(abstract)
    arrays, position = _read(folder, step, wanted, hosts, whole=True)
    return Restored(jax.tree.unflatten(jax.tree.structure(abstract), [arrays[name] for name in wanted]), position, [])


def _read(
    folder: RunFolder, step: int, wanted: dict[str, jax.ShapeDtypeStruct], hosts: Hosts, whole: bool
) -> _Contents:
    """With `whole`, the data position is read too, and a stored array that is not wanted is an error."""
    fault = None
    try:
        checkpoint = retried_in_store(partial(StoredCheckpoint, folder.checkpoints / str(step)))
        position = retried_in_store(checkpoint.position) if whole else {}
        names = [name for name in checkpoint.names if whole or name in wanted]
        stored = retried_in_store(partial(checkpoint.open, names))
        for name in sorted(wanted.keys() | stored.keys()):
            was = tuple(stored[name].shape) if name in stored else "absent"
            now = tuple(wanted[name].shape) if name in wanted else "absent"
            if was != now:
                raise ValueError(f"{name} is {was} there and {now} in this model")
        arrays = read_arrays(stored, wanted)
    except (OSError, ValueError, StoreUnavailable) as error:
        fault = _Fault(reason(error), _is_damage(error), may_pass(error))
    faults = [_Fault(*fields) for fields in hosts.gather(fault).values()]
    failures = [each for each in faults if not each.is_damage]
    if failures:
        raise _read_failure(folder, step, failures[0].why, failures[0].may_pass)
    if faults:
        raise _Damaged(faults[0].why)
    for name, total in checksums(arrays).items():
        if total != checkpoint.checksums[name]:
            raise _Damaged(f"{name} is damaged, as its checksum has changed")
    return _Contents(arrays, position)


class Checkpoints:
    """Writes and prunes checkpoints in the background. Every host must make the same calls.

    Each host writes its own part. Host 0, which holds the folder, then checks that the whole opens, and commits it.
    """

    def __init__(self, folder: RunFolder, config: CheckpointConfig, hosts: Hosts) -> None:
        self.folder, self.config, self.hosts = folder, config, hosts
        self._unaccepted: list[int] = []  # the steps saved since the last `accept` or `reject`
        self._may_prune = True
        self._opens: int | None = None  # the newest step whose checkpoint is known to open
        if hosts.is_first:  # now, since the room may be needed before the first save
            _attempt(self.folder, partial(folders.clear_drafts, folder))
        self._background = Background(hosts)
        self._written = 0  # the ticket of this host's last write

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.wait()
        finally:
            self._background.close(finish=self.hosts.count == 1)

    def is_due(self, step: int) -> bool:
        every, keep_every = self.config.every, self.config.keep_every
        is_milestone = step % keep_every == 0 if keep_every else False
        return step % every == 0 or is_milestone

    def save(self, step: int, state: State, position: dict[str, Any]) -> None:
        """Returns once the state is copied. The checkpoint appears later, whole and known to open, or not at all."""
        background, draft = self._background, folders.draft_path(self.folder, step)
        background.wait(self._written)  # a host has room for one copy
        arrays = by_name(state)
        sums, parts = checksums(arrays), copy_to_host(arrays)
        self._unaccepted.append(step)
        self._may_prune = True

        self._on_first(partial(self._check_is_new, step))
        background.meet()  # so no host writes before the first has pruned
        self._written = background.alone(
            partial(_attempt, self.folder, partial(write_parts, draft, self.hosts.index, parts))
        )
        background.meet(on_error=self._clear_failed_save)
        self._on_first(partial(write_index, draft, self.hosts.count, sums, position))
        self._on_first(partial(self._check_opens, step, draft))
        self._on_first(self._make_durable)
        self._on_first(partial(folders.commit, self.folder, step))
        background.meet(on_error=self._clear_failed_save)

    def accept(self) -> None:
        """Declares the newest checkpoint sound. Older ones are pruned once it is also known to open."""
        if self._may_prune and self.hosts.is_first:
            self._background.alone(self._prune)
        self._unaccepted, self._may_prune = [], False

    def reject(self) -> int | None:
        """Sets aside what was saved since the last `accept`, and returns the newest step that is left."""
        for step in reversed(self._unaccepted):
            self._on_first(partial(folders.set_aside, self.folder, step, "diverged"))
        self._unaccepted, self._may_prune = [], False
        self.wait()
        steps = self.hosts.from_first(self.folder.saved_steps() if self.hosts.is_first else None)
        return max(steps, default=None)

    def raise_if_failed(self) -> None:
        """Raises if the work in the background has failed."""
        self._background.wait(0)

    def wait(self) -> None:
        """Returns once all hosts have done their work in the background, and raises if it failed on any."""
        self._background.wait(self._background.meet())

    def _on_first(self, work: Callable[[], object]) -> None:
        if self.hosts.is_first:
            self._background.alone(partial(_attempt, self.folder, work))

    def _clear_failed_save(self) -> None:
        if not isinstance(self._background.error, StoreUnavailable):  # asking again would only delay the error
            folders.clear_drafts(self.folder)

    def _check_is_new(self, step: int) -> None:
        self.folder.confirm_held()
        if step in self.folder.saved_steps():  # in a bucket it would be written over
            raise UserError(f"{self.folder.checkpoints / str(step)} exists already. Move it away, and run again.")

    def _check_opens(self, step: int, path: Path) -> None:
        try:
            StoredCheckpoint(path).check_complete()
        except (OSError, ValueError) as error:
            if not _is_damage(error):
                raise
            raise UserError(
                f"The checkpoint of step {step} in {self.folder.checkpoints} does not open: {reason(error)}. "
                "The older ones are kept. Check that all hosts share this folder, and run the command again."
            ) from None
        self._opens = step

    def _make_durable(self) -> None:
        """Never repeated, as a second flush reports success for what the first one lost."""
        try:
            self.folder.make_durable()
        except OSError as error:
            raise _write_failure(self.folder, error) from None

    def _prune(self) -> None:
        steps, every = self.folder.saved_steps(), self.config.keep_every
        prunable = [step for step in steps if not every or step % every != 0]  # milestones always stay
        surplus = prunable[: -self.config.keep]
        if not surplus:
            return
        if self._opens != steps[-1]:
            _attempt(self.folder, partial(self._check_opens, steps[-1], self.folder.checkpoints / str(steps[-1])))
        for step in surplus:
            _attempt(self.folder, partial(folders.remove, self.folder, step))


def _attempt(folder: RunFolder, work: Callable[[], Result]) -> Result:
    """Retries `work`, which must be safe to repeat, and reports its failure as a failed write."""
    try:
        return retried_in_store(work)
    except Exception as error:  # each layer of a bucket's client has its own kinds
        if isinstance(error, UserError | MemoryError) and not error.__cause__:
            raise
        raise _write_failure(folder, error) from None


def _write_failure(folder: RunFolder, error: Exception) -> UserError:
    failed = f"A checkpoint could not be written to {folder.checkpoints}: {reason(error)}. The older ones are whole."
    if may_pass(error):
        return StoreUnavailable(f"{failed} That may pass, so run the command again.")
    if not any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
        return UserError(f"{failed} Mend that, and run the command again.")
    advice = "Free some space or lower checkpoint.keep, and run the command again."
    if aside := folders.names_set_aside(folder):
        advice += f" Those that were set aside there take room and are never pruned: {', '.join(aside[:8])}."
    return UserError(f"{failed} {advice}")
