"""Saves by several real processes, and the report of one that fails."""

import re
import sys
import time
from pathlib import Path
from urllib.parse import unquote

import fake_bucket as mock
import pytest
from commands import free_port, started
from helpers import arguments

JOB = ["train", *arguments("llama", "train.dtype=float32", "train.eval_sequences=8", "run.dir=run"), "--devices", "2"]
JOB += ["train.steps=100000", "data.path=synthetic"]


@pytest.mark.parametrize(
    ("failing", "when"),
    [(1, ["checkpoint.every=2"]), (0, ["--stop-at", 2, "run.compile_cache=null"]), (1, ["--stop-at", 2])],
)
def test_a_save_that_fails_on_one_host_ends_all_with_its_error(executable, failing, when):
    place = ["--coordinator", f"127.0.0.1:{free_port()}", "--hosts", 2, "--host-id"]
    small_files = ["bash", "-c", 'ulimit -f 100 && exec "$@"', "bash"]
    launches = [
        ([*(small_files if host == failing else []), executable, *JOB, *when, *place, host], {}) for host in (0, 1)
    ]
    with started(*launches) as hosts:
        outputs = [host.communicate(timeout=240) for host in hosts]
    ended = time.time()
    assert [host.returncode for host in hosts] == [2, 2], outputs

    for shown, errors in outputs:
        errors = " ".join(errors.split())
        assert re.search(r"could not be written to .*checkpoints: .*File too large", errors), errors
        assert errors.count("Error") == 1 and "Traceback" not in errors and "Checkpoint:" not in shown
        assert failing == 0 or "Host 1" in errors
    assert not Path("run/checkpoints/2").exists()
    assert ended - Path("run/checkpoints").stat().st_mtime < 30


SLOW_SAVE_AND_BAD_READ = """
import time
from llmtrain.cli import launch
from llmtrain.presets.errors import UserError
from llmtrain.trainer.store import checkpoints
from llmtrain.trainer.feed import Feed

write, next_batch, calls = checkpoints.write_parts, Feed.next_batch, []
checkpoints.write_parts = lambda *given: time.sleep(3) or write(*given)

def unreadable(_):
    raise UserError("A row cannot be read.")

def fails_after_step_2(feed):
    calls.append(None)
    if len(calls) == 3 and not feed.hosts.is_first:
        type(feed.batches).__next__ = unreadable
    return next_batch(feed)

Feed.next_batch = fails_after_step_2
launch.main()
"""


def test_a_read_error_on_one_host_ends_the_job_only_once_all_have_saved(executable):
    command = [sys.executable, "-c", SLOW_SAVE_AND_BAD_READ, *JOB, "--coordinator", f"127.0.0.1:{free_port()}"]
    with started(*(([*command, "--hosts", 2, "--host-id", host], {}) for host in (0, 1))) as hosts:
        errors = [host.communicate(timeout=240)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [2, 2] and all("A row cannot be read" in each for each in errors)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["2"]


def test_a_first_host_that_is_not_jaxs_saves_to_a_bucket_under_any_name(monkeypatch):
    answer = mock.Handler.answer

    def with_copies(self, path, query, name, body):
        source, is_copy, target = path.partition("/o/")[2].partition("/rewriteTo/b/bucket/o/")
        if not is_copy:
            return answer(self, path, query, name, body)
        self.server.objects[unquote(target)] = self.server.objects[unquote(source)]
        return 200, {"done": True}, {}

    monkeypatch.setattr(mock.Handler, "answer", with_copies)
    command = [sys.executable, Path(mock.__file__).with_name("bucket_hosts.py"), f"127.0.0.1:{free_port()}"]
    with mock.fake_bucket() as (objects, variables), started(*(([*command, n], variables) for n in (0, 1))) as hosts:
        shown, errors = hosts[1].communicate(timeout=240)
        assert hosts[1].returncode == 0, errors
        assert hosts[0].communicate(timeout=60) and hosts[0].returncode == 0
    folders = int(re.search(r"(\d+) folders", shown)[1])
    assert folders > 3
    for kept in (r"2", r"3", r"4\.diverged-[0-9-]+"):  # so no name's pruning has reached into another's folder
        for file in (
            "commit_success.txt",
            "state/ocdbt.process_0/manifest.ocdbt",
            "state/ocdbt.process_1/manifest.ocdbt",
        ):
            assert sum(bool(re.search(rf"/run/checkpoints/{kept}/{file}$", name)) for name in objects) == folders


def test_a_bucket_that_keeps_failing_is_one_short_error_that_restarts(llmtrain):
    faults = {}

    def fault(method, name):
        if method in faults and "/state/ocdbt.process_0/d/" in name:
            return faults[method].pop() if len(faults[method]) > 1 else faults[method][0]

    with mock.fake_bucket(fault) as (_, variables):
        faults["POST"] = [None, mock.LOST_REPLY, 503]
        llmtrain(*JOB, "run.dir=gs://bucket/run", "--stop-at", 1, **variables)
        assert faults["POST"] == [None]
        faults["GET"] = [503]
        errors = llmtrain("export", "gs://bucket/run", "--to", "model", code=5, **variables).stderr
    lines = [line for line in errors.splitlines() if "GOOGLE_AUTH_TOKEN_FOR_TESTING" not in line]
    assert (
        "checkpoints/1 could not be read: ABORTED: Service Unavailable" in " ".join(" ".join(lines).split())
        and len(lines) < 6
    )
