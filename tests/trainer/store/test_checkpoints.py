"""Saving, pruning and reading on one host. Orbax is the independent reader."""

import errno
import hashlib
import logging
import os
import shutil
import sys
import tarfile
import tempfile
import threading
import warnings
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from absl import logging as absl_logging
from helpers import SUPPORT
from hypothesis import example, given, settings
from pretrained import invoke
from safetensors.numpy import load_file
from saved_states import ODD_PARTS, assert_holds, odd_names, save_prune_and_read, state_at, weight_at

from llmtrain.presets import retry
from llmtrain.presets.errors import StoreUnavailable, UserError
from llmtrain.presets.schema import CheckpointConfig
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.runtime.library_log import logged_to
from llmtrain.trainer.store import checkpoint_format, checkpoints
from llmtrain.trainer.store.checkpoints import Checkpoints, by_name, read_state, read_weights, restore
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.weight_parts import read_parts


@pytest.fixture
def folder():
    return RunFolder("run")


def saving(folder, **config):
    return Checkpoints(folder, CheckpointConfig(**config), Hosts())


def save(folder, *steps, **config):
    with saving(folder, **config) as writer:
        for step in steps:
            writer.save(step, state_at(step), {"row": step})
            writer.accept()


def names(folder):
    return sorted(path.name.partition("-2")[0] for path in folder.checkpoints.iterdir())


def fingerprint(root):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).digest())
        for path in (root, *root.rglob("*"))
    }


def largest_file(root):
    return max(filter(Path.is_file, root.rglob("*")), key=lambda path: path.stat().st_size)


def then(monkeypatch, name, after):
    """Calls `after` with the arguments of one of a save's stages, once that has run."""
    stage = getattr(checkpoints, name)
    monkeypatch.setattr(checkpoints, name, lambda *given: (stage(*given), after(*given)))


@settings(max_examples=15)
@given(odd_names("\n", *(["\udce9"] if sys.platform == "linux" else [])), odd_names())
@example("project [v2]", "run")
@example("".join(ODD_PARTS), "1.orbax-checkpoint-tmp")
@example("gs:", "a.__lock")
def test_any_path_works(parent, name):
    with tempfile.TemporaryDirectory(dir=".") as root:
        save_prune_and_read(RunFolder(f"{root}/{parent}/{name}"), Hosts())
        assert [path.name for path in Path(root).iterdir()] == [parent]


@pytest.mark.parametrize("spec", [(), ("a",), (None, "b"), ("b", None, "a"), (("b", "a"),)])
def test_orbax_reads_what_replicas_and_chunks_have_shared_out(folder, monkeypatch, spec):
    monkeypatch.setattr(checkpoint_format, "MIN_SLICE_BYTES", 64)
    monkeypatch.setattr(checkpoint_format, "MAX_CHUNK_BYTES", 1200)
    monkeypatch.setattr(checkpoint_format, "READ_BYTES", 5000)
    state = state_at(5, spec)
    with saving(folder) as writer:
        writer.save(5, state, {"row": 5})
    expected = {"step": 5, "params.w": weight_at(5), "optimizer.mu": np.zeros((2, 512))}
    with ocp.CheckpointManager(folder.checkpoints) as manager:
        read = manager.restore(manager.latest_step())
    assert read.data == {"row": 5}
    placed = ocp.StandardCheckpointer().restore(folder.checkpoints / "5/state", by_name(state))
    ours = by_name(restore(folder, state_at(0, (None, None, "b")), Hosts()).state)
    for arrays in (read.state, placed, ours):
        jax.tree.map(np.testing.assert_array_equal, arrays, expected)
    assert placed["params.w"].sharding == state.params["w"].sharding
    parts = checkpoint_format.copy_to_host(by_name(state))
    assert sum(piece.size for _, piece in parts["params.w"].pieces) == weight_at(5).size  # each value once


def test_a_state_that_is_donated_after_its_save_is_saved_as_it_was(folder, monkeypatch):
    donated, write = threading.Event(), checkpoints.write_parts
    monkeypatch.setattr(checkpoints, "write_parts", lambda *given: donated.wait(60) and write(*given))
    state = jax.jit(lambda state: jax.tree.map(lambda x: x * 1, state))(state_at(1))
    with saving(folder) as writer:
        writer.save(1, state, {})
        jax.block_until_ready(jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)(state))
        donated.set()
    assert_holds(restore(folder, state_at(0), Hosts()).state.params["w"], weight_at(1))


@pytest.mark.parametrize("place", ["project [v2]", "moved"])
def test_checkpoints_that_format_1_left_without_an_index_open_and_stay_untouched(place):
    with tarfile.open(SUPPORT / "bracket_run.tar.gz") as archive:
        archive.extractall(filter="data")
    folder, expected = RunFolder(f"{Path('project [v2]').rename(place)}/run"), dict(np.load("arrays.npz"))
    assert not (folder.checkpoints / "3/state/manifest.ocdbt").exists()
    before = fingerprint(folder.path)

    wanted = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in expected.items()}
    for arrays in (
        restore(folder, wanted, Hosts()).state,
        read_state(folder, 3, wanted, Hosts()).state,
        read_weights(folder, wanted, 3),
    ):
        jax.tree.map(np.testing.assert_array_equal, arrays, expected)
    embedding = expected["params.embedding"]
    ((_, block),) = read_parts(folder, 3, "params.embedding", embedding.shape, 0, 10**9)
    np.testing.assert_array_equal(block, embedding)
    invoke("export", folder.path, "--to", "model")
    exported = load_file(next(Path("model").glob("*.safetensors")))["model.embed_tokens.weight"]
    np.testing.assert_array_equal(exported, embedding.astype(exported.dtype))
    assert fingerprint(folder.path) == before

    shutil.rmtree(folder.checkpoints / "3/state/ocdbt.process_1")
    with pytest.raises(UserError, match="checkpoints/3 cannot be read"):
        read_state(folder, 3, wanted, Hosts())


def test_reading_one_checkpoint_sets_none_aside(folder):
    save(folder, 1, 2)
    largest_file(folder.checkpoints / "2").write_bytes(b"")
    before = fingerprint(folder.path)
    assert read_state(folder, 1, state_at(0), Hosts()).position == {"row": 1}
    with pytest.raises(UserError, match="checkpoints/2 cannot be read"):
        read_state(folder, 2, state_at(0), Hosts())
    assert fingerprint(folder.path) == before


def test_only_an_accepted_checkpoint_prunes_and_milestones_stay(folder):
    save(folder, *range(1, 8), keep=2, keep_every=3)
    assert folder.saved_steps() == [3, 5, 6, 7]
    with saving(folder, keep=1, keep_every=3) as writer:
        for step in (8, 9):
            writer.save(step, state_at(step), {})
        writer.wait()
        assert folder.saved_steps() == [3, 5, 6, 7, 8, 9]
        assert writer.reject() == 7
        assert names(folder) == ["3", "5", "6", "7", "8.diverged", "9.diverged"]
        writer.save(8, state_at(8), {})
        assert writer.reject() == 7  # most likely within the same second
        writer.save(8, state_at(8), {})
        writer.accept()
    assert names(folder) == ["3", "6", "8", "8.diverged", "8.diverged", "9.diverged"]
    with saving(RunFolder("new")) as writer:
        writer.save(1, state_at(1), {})
        assert writer.reject() is None


def test_a_step_is_never_saved_over(folder):
    save(folder, 1)
    with pytest.raises(UserError, match="checkpoints/1 exists already"), saving(folder) as writer:
        writer.save(1, state_at(2), {})
    assert restore(folder, state_at(0), Hosts()).state.step == 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda draft: shutil.rmtree(draft / "state/d"), "NOT_FOUND"),
        (lambda draft: (draft / "data/metadata").write_text('{"row": 3}'), "position is damaged"),
        (lambda draft: (draft / "checksums/metadata").write_text("{"), "checksums/metadata is not"),
    ],
)
def test_a_checkpoint_that_does_not_open_fails_the_job_and_prunes_nothing(folder, monkeypatch, damage, cause):
    save(folder, 1)
    then(monkeypatch, "write_index", lambda draft, *_: damage(draft))
    with pytest.raises(UserError, match=f"step 2 .* does not open: .*{cause}"):
        save(folder, 2, keep=1)
    assert names(folder) == ["1"]


def test_a_missing_chunk_or_a_short_file_is_noticed(folder, monkeypatch):
    save(folder, 1)
    write, read_back = checkpoints.write_parts, checkpoint_format._chunks

    def write_too_little(draft, host, parts):
        write(draft, host, {name: part._replace(pieces=part.pieces[:1]) for name, part in parts.items()})

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"params\.w has 1 of its 2 chunks"):
        patch.setattr(checkpoints, "write_parts", write_too_little)
        save(folder, 2, keep=1)

    def cut_short(store):
        chunks = read_back(store)
        os.truncate(largest_file(folder.checkpoints / "2.orbax-checkpoint-tmp"), 100)
        return chunks

    monkeypatch.setattr(checkpoint_format, "_chunks", cut_short)
    with pytest.raises(UserError, match="could not be written"):
        save(folder, 2, keep=1)
    assert names(folder) == ["1"]


def test_nothing_is_pruned_for_an_earlier_jobs_checkpoint_that_does_not_open(folder):
    save(folder, 1, 2)
    shutil.rmtree(folder.checkpoints / "2/state")
    with pytest.raises(UserError, match=r"step 2 .* does not open"), saving(folder, keep=1) as writer:
        writer.accept()
    assert folder.saved_steps() == [1, 2]


def test_a_checkpoint_that_is_half_deleted_does_not_count_and_is_cleared_later(folder, monkeypatch):
    def crash(path):
        largest_file(path).unlink()
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="Permission denied"):
        patch.setattr(shutil, "rmtree", crash)
        save(folder, 1, 2, keep=1)
    assert folder.saved_steps() == [2] and len(names(folder)) == 2
    (folder.checkpoints / "notes").mkdir()
    save(folder)
    assert names(folder) == ["2", "notes"]


def test_a_job_that_has_lost_its_folder_neither_commits_nor_prunes(folder, monkeypatch):
    def lost():
        raise UserError("Another job took it")

    save(folder, 1, 2)
    for method, steps in (("make_durable", [3]), ("confirm_held", [])):
        monkeypatch.setattr(folder, method, lost)
        with pytest.raises(UserError, match=r"^Another job took it$"), saving(folder, keep=1) as writer:
            for step in steps:
                writer.save(step, state_at(step), {})
            writer.accept()
        assert folder.saved_steps() == [1, 2]


@pytest.mark.parametrize("slow", ["write_index", "_prune"])
def test_training_waits_for_neither_the_check_nor_the_pruning(folder, monkeypatch, slow):
    save(folder, 1)
    trained_on, waits = threading.Event(), []
    owner = Checkpoints if slow == "_prune" else checkpoints
    stage = getattr(owner, slow)
    monkeypatch.setattr(owner, slow, lambda *given: (waits.append(trained_on.wait(30)), stage(*given)))
    with saving(folder, keep=1) as writer:
        for step in (2, 3):
            writer.save(step, state_at(step), {})
            writer.accept()
            writer.raise_if_failed()
        trained_on.set()
    assert waits == [True, True] and folder.saved_steps() == [3]


def test_an_error_in_training_lets_the_save_in_flight_finish(folder):
    with pytest.raises(KeyError), saving(folder) as writer:
        writer.save(1, state_at(1), {})
        raise KeyError
    assert names(folder) == ["1"]


def test_a_resume_with_a_lower_keep_gets_past_a_full_disk(folder, monkeypatch):
    def room_for_three(*_):
        if len(names(folder)) > 3:
            raise ValueError("RESOURCE_EXHAUSTED: Failed to write: No space left on device [os_error_code='28']")

    save(folder, 1, 2)
    (folder.checkpoints / "3.diverged-20270101-000000").mkdir()
    then(monkeypatch, "write_parts", room_for_three)
    with pytest.raises(UserError, match=r"run/checkpoints: .*No space left.*checkpoint\.keep.*3\.diverged-") as raised:
        save(folder, 3, keep=2)
    assert not isinstance(raised.value, StoreUnavailable)
    (folder.checkpoints / "9.orbax-checkpoint-tmp").mkdir()  # as a killed job leaves it
    with saving(folder, keep=1) as writer:
        for step in (3, 4, 5):
            writer.accept()
            writer.save(step, state_at(step), {})
    assert names(folder) == ["3.diverged", "4", "5"]


@pytest.mark.parametrize(
    ("owner", "stage"),
    [
        (checkpoints, "write_parts"),
        (checkpoints, "write_index"),
        (checkpoint_format.StoredCheckpoint, "check_complete"),
        (checkpoint_format, "_read_together"),
    ],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_restarts(folder, monkeypatch, owner, stage):
    monkeypatch.setattr(retry, "PAUSES", (0, 0))
    work, faults = getattr(owner, stage), [1]

    def times_out(*given):
        result = work(*given)
        if faults and faults.pop():
            raise ValueError(f"DEADLINE_EXCEEDED: Connection timed out [os_error_code='{errno.ETIMEDOUT}']")
        return result

    monkeypatch.setattr(owner, stage, times_out)
    save(folder, 1)
    assert_holds(restore(folder, state_at(0), Hosts()).state.params["w"], weight_at(1))
    assert not faults

    faults += [1] * 3
    with pytest.raises(StoreUnavailable, match=r"run/checkpoints.*Connection timed out"):
        save(folder, 2)
        restore(folder, state_at(0), Hosts())
    assert 1 in folder.saved_steps() and not any("damaged" in name for name in names(folder))


def test_libraries_warn_in_the_log_and_not_on_the_display(capfd):
    own = logging.getLogger("library with its own handler")
    own.addHandler(printing := logging.StreamHandler())
    own.propagate = False
    with warnings.catch_warnings(), logged_to(log := Path("logs/host-0.log")):
        warnings.simplefilter("always")
        absl_logging.warning("first")
        logging.getLogger("asyncio").error("second")
        warnings.warn("third", stacklevel=1)
        own.warning("fourth")
        absl_logging.info("chatter")
    assert capfd.readouterr() == ("", "")
    text = log.read_text()
    assert [text.count(f": {word}\n") for word in ("first", "second", "third", "fourth", "chatter")] == [1, 1, 1, 1, 0]
    own.warning("afterwards")
    own.removeHandler(printing)
    assert capfd.readouterr().err == "afterwards\n" and log.read_text() == text
