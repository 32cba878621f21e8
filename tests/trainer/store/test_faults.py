"""Stores that time out, lose replies or fill up, and jobs that contend for a folder."""

import errno
import fcntl
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import tensorstore
from commands import started
from fake_bucket import LOST_REPLY, SILENCE, fake_bucket
from fsspec.implementations.local import LocalFileSystem
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from llmtrain.data import cache
from llmtrain.data.discovery import list_path
from llmtrain.data.files import DataFile, ReadFailure
from llmtrain.presets import retry
from llmtrain.presets.errors import UserError
from llmtrain.presets.failures import explain
from llmtrain.trainer.store import bucket
from llmtrain.trainer.store.run_folder import RunFolder

NAMES = ["2", "10", "7.damaged-20260101-000000", "12.diverged-20260101-000000", "14.orbax-checkpoint-tmp"]
# The clients read their settings once a process, so each use of the mock has its own.
IN_BUCKET = """
import sys, time
from llmtrain.presets.failures import explain
from llmtrain.presets import retry
from llmtrain.trainer.store import bucket
from llmtrain.trainer.store.run_folder import RunFolder
retry.PAUSES, retry.REQUEST_SECONDS = (0.01, 0.01), 1.5
def attempt(work):
    try:
        print(0, work(), flush=True)
    except Exception as error:
        print(*explain(error)[::-1], flush=True)
"""


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0.01, 0.01))


@contextmanager
def in_bucket(script, variables, *arguments):
    pytest.importorskip("aiohttp")
    with started(([sys.executable, "-c", IN_BUCKET + script, *arguments], variables)) as (process,):
        yield process


def lines_of(script, variables, *arguments):
    with in_bucket(script, variables, *arguments) as process:
        shown, errors = process.communicate()
    assert process.returncode == 0 and "Traceback" not in errors, errors
    return shown.splitlines()


def failing(function, *errors):
    """Raises each of `errors` in turn, and then works."""
    left = list(errors)

    def call(*arguments, **options):
        if left:
            raise left.pop(0)
        return function(*arguments, **options)

    return call


def os_error(number):
    return OSError(number, os.strerror(number))


def explained(work):
    with pytest.raises(Exception) as caught:
        work()
    return explain(caught.value)


@contextmanager
def files_limited_to(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


class LosingReplies:
    """A store that applies every write, and times out on every other one."""

    def __init__(self, store):
        self.store, self.read, self.writes = store, store.read, 0

    def write(self, *arguments, **options):
        reply, written = Future(), self.store.write(*arguments, **options).result()
        self.writes += bool(written.generation)
        if written.generation and self.writes % 2:
            reply.set_exception(TimeoutError())
        else:
            reply.set_result(written)
        return reply


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(bucket, "RENEW_SECONDS", 0.02)
    monkeypatch.setattr(bucket, "EXPIRY_SECONDS", 0.1)
    return tensorstore.KvStore.open("memory://").result()


def test_a_job_keeps_its_lease_through_lost_replies(store):
    lease = bucket.Lease(LosingReplies(store), "lock", "a")
    assert lease.acquire()
    assert all(retry.retried(lease.renew) for _ in range(4)) and not lease.is_lost()
    lease.release()
    assert store.list().result() == []


def test_a_lease_passes_on_from_a_silent_holder_and_never_comes_back(store):
    first, second = (bucket.Lease(store, "lock", holder) for holder in "ab")
    assert first.acquire()
    time.sleep(0.15)
    assert not first.is_lost()  # nobody wanted it
    assert second.acquire()
    first.release()
    assert second.renew()
    third = bucket.Lease(store, "lock", "c")
    assert third.acquire()
    third.release()
    assert second.is_lost() and not second.renew() and store.list().result() == []


def test_a_lease_that_is_renewed_is_shared_only_with_its_holders_hosts(store, monkeypatch):
    launcher, host, other = (bucket.Lease(store, "lock", holder) for holder in "aab")
    assert launcher.acquire()
    monkeypatch.setattr(time, "sleep", lambda _: launcher.renew())
    assert host.acquire() and not other.acquire() and host.renew() and launcher.renew()


SUSPENDED = """
bucket.RENEW_SECONDS, bucket.EXPIRY_SECONDS = 0.2, 1.0
folder = RunFolder("gs://bucket/run")
def train():
    print("training", flush=True)
    while True:
        folder.metrics.write_text(str(time.time()))
        folder.check_held()
        time.sleep(0.01)
with folder.locked():
    attempt(train)
    attempt(folder.make_durable)
    attempt(lambda: folder.write_whole(folder.record, b"mine"))
"""


def test_a_job_goes_on_through_an_outage_and_writes_nothing_once_it_has_lost_the_folder():
    outage, renewals = threading.Event(), threading.Semaphore(0)

    def fault(method, name):
        if method == "POST" and name == "run/.lock":
            renewals.release()
        return 503 if outage.is_set() else None

    with fake_bucket(fault) as (objects, variables), in_bucket(SUSPENDED, variables) as job:
        assert job.stdout.readline() == "training\n"
        outage.set()
        time.sleep(1.5)
        outage.clear()
        before = objects["run/.lock"]
        while objects["run/.lock"] == before:
            assert renewals.acquire(timeout=30)
        job.send_signal(signal.SIGSTOP)
        time.sleep(1.1)
        objects["run/.lock"] = 10**6, b"another 1"
        job.send_signal(signal.SIGCONT)
        lines = job.communicate()[0].splitlines()
    assert len(lines) == 3 and all(line.startswith("2 Another job took gs://bucket/run") for line in lines)
    assert objects == {"run/.lock": (10**6, b"another 1")}


FAULTY_BUCKET = """
for name in sys.argv[1:]:
    def use():
        folder = RunFolder(f"gs://bucket/{name}")
        with folder.locked():
            folder.write_whole(folder.record, b"{}")
            folder.metrics.write_text("line")
            folder.make_durable()
            return folder.read_whole(folder.record), folder.saved_steps()
    attempt(use)
"""


def test_a_buckets_passing_faults_are_retried_and_then_restart_and_others_do_not():
    seen = set()

    def fault(method, name):
        folder = name.partition("/")[0]
        is_first = (method, name) not in seen
        seen.add((method, name))
        if folder.isdecimal():
            return int(folder)
        if folder == "no-lease":
            return 503 if name.endswith(".lock") else None
        if folder == "no-upload":
            return 503 if method == "POST" and name.endswith("metrics.jsonl") else None
        if folder == "silent":
            return SILENCE
        return {"busy": 503, "lossy": LOST_REPLY}[folder] if is_first else None

    passing, lasting = ["429", "502", "503", "no-lease", "no-upload", "silent"], ["401", "403"]
    with fake_bucket(fault) as (objects, variables):
        lines = lines_of(FAULTY_BUCKET, variables, "busy", "lossy", *passing, *lasting)
    assert lines[:2] == ["0 (b'{}', [])"] * 2 and objects["lossy/metrics.jsonl"][1] == b"line"
    assert "busy/.lock" not in objects and "lossy/.lock" not in objects
    codes = [5] * len(passing) + [2] * len(lasting)
    for name, code, line in zip(passing + lasting, codes, lines[2:], strict=True):
        assert line.startswith(f"{code} gs://bucket/{name}"), line
    assert "Service Unavailable" in lines[4] and "Timeout" in lines[7] and "credentials" in lines[9]


ANY_PATH = """
for name in sys.argv[1:]:
    folder = RunFolder(f"gs://bucket/{name}")
    with folder.locked():
        folder.metrics.write_text("line")
        folder.remove_file(folder.path / "mark")
        print(folder.saved_steps(), folder.has_trained(), (folder.path / ".lock").exists())
    print(RunFolder(f"gs://bucket/{name}/new").has_trained())
"""


def test_a_folder_in_a_bucket_may_have_any_name():
    folders = ["project [v2]", "a*", "what?", "50%41", "run #1", "é+&=x", "a/**"]
    with fake_bucket() as (objects, variables):
        for folder in folders:
            objects |= {f"{folder}/checkpoints/{name}/commit_success.txt": (1, b"") for name in NAMES}
            objects |= {f"{folder}/{name}": (1, b"") for name in ("mark", "checkpoints/", "checkpoints/11/part")}
        objects["project v/checkpoints/99/commit_success.txt"] = objects["ab/mark"] = 1, b""
        assert lines_of(ANY_PATH, variables, *folders) == ["[2, 10] True True", "False"] * len(folders)
    assert all(objects[f"{folder}/metrics.jsonl"][1] == b"line" for folder in folders)
    assert [name for name in objects if name.endswith(("/mark", "/.lock"))] == ["ab/mark"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("ab []*?!%#{}~\\'é", min_size=1, max_size=8))
@example("project [v2]")
def test_a_local_folder_may_have_any_name(tmp_path_factory, name):
    folder = RunFolder(str(tmp_path_factory.mktemp("any") / name / "run"))
    with folder.locked():
        assert not folder.has_trained()
        (folder.checkpoints / NAMES[3]).mkdir(parents=True)
        assert folder.has_trained() and folder.saved_steps() == []
        for each in NAMES:
            (folder.checkpoints / each).mkdir(exist_ok=True)
        folder.make_durable()
    assert folder.saved_steps() == [2, 10]


def test_a_folder_stays_locked_while_a_child_of_its_dead_holder_lives():
    holder = """
import os, subprocess, sys
from llmtrain.trainer.store.run_folder import RunFolder
with RunFolder("run").held() as hold:
    subprocess.Popen(["cat"], pass_fds=[hold.descriptor])
    os.kill(os.getpid(), 9)
"""
    with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.wait() == -9
        assert explained(RunFolder("run").locked().__enter__)[1] == 2
        process.stdin.close()
        process.stdout.read()
    with Path("run/.lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # which waits until the child is quite gone
    with RunFolder("run").locked():
        assert Path("run/.lock").exists()


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_lock_keeps_others_out_and_leaves_no_folder_of_its_own(monkeypatch, has_flock):
    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", failing(None, *[os_error(errno.ENOSYS)] * 9))
    Path("old").mkdir()
    with RunFolder("old/new/run").locked(), pytest.raises(UserError, match="Another job"):
        RunFolder("old/new/run").locked().__enter__()
    assert list(Path("old").iterdir()) == []


def test_a_local_data_file_is_read_again_after_a_timeout(monkeypatch):
    Path("a.txt").write_text("text")
    file, read = DataFile.at(LocalFileSystem(), str(Path("a.txt").absolute())), LocalFileSystem.cat_file
    monkeypatch.setattr(LocalFileSystem, "cat_file", failing(read, os_error(errno.ETIMEDOUT), os_error(errno.ESTALE)))
    assert file.read_bytes(0, 4) == b"text"
    monkeypatch.setattr(LocalFileSystem, "cat_file", failing(read, *[os_error(errno.ETIMEDOUT)] * 3))
    message, code = explained(lambda: file.read_bytes(0, 4))
    assert code == 5 and file.name in message and "timed out" in message
    Path("a.txt").unlink()
    message, code = explained(lambda: file.read_bytes(0, 4))
    assert code == 1 and f"{file.name}: No such file" in message


def test_a_web_servers_faults_are_told_apart(monkeypatch):
    pytest.importorskip("aiohttp")
    answers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (answer := answers.pop(0) if answers else 200) == SILENCE:
                self.rfile.read()  # until the client leaves
                return
            self.send_response(200 if answer == "cut" else answer)
            self.send_header("Content-Length", 4)
            self.end_headers()
            self.wfile.write(b"te" if answer == "cut" else b"text")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    monkeypatch.setattr(retry, "REQUEST_SECONDS", 1.0)
    monkeypatch.setitem(fsspec.config.conf, "http", {})
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.txt"
        answers[:] = [503] * 9
        assert explained(lambda: list_path(url, markdown=False))[1] == 5
        answers[:] = [SILENCE]  # listing must have set the time limits, which the later reads use too
        file = list_path(url, markdown=False).files[0].file
        for answer in (SILENCE, "cut", 503):
            answers[:] = [answer]
            assert file.read_bytes(0, 4) == b"text" and not answers
        for answer, code in ((503, 5), (429, 5), (403, 1), (404, 1)):
            answers[:] = [answer] * 3
            message, given_code = explained(lambda: file.read_bytes(0, 4))
            assert given_code == code and url in message
        answers[:] = [503] * 9
        with pytest.raises(ReadFailure):  # fsspec calls it a missing file
            file.now()
        server.shutdown()


def test_a_wrong_address_or_a_tensorstore_error_about_a_file_does_not_pass():
    refused = ConnectionError("Cannot connect")
    assert retry.may_pass(refused)
    refused.__cause__ = socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    assert not retry.may_pass(refused)
    with files_limited_to(10), pytest.raises(ValueError, match="too large") as caught:
        tensorstore.KvStore.open(f"{Path.cwd().as_uri()}/").result().write("a", bytes(100)).result()
    assert not retry.may_pass(caught.value)
    assert retry.may_pass(ValueError(str(caught.value).replace(f"='{errno.EFBIG}'", f"='{errno.ESTALE}'")))


def test_a_write_that_does_not_fit_names_its_file_and_keeps_the_old_one():
    folder = RunFolder("run")
    with folder.locked():
        folder.write_whole(folder.record, b"old")
        with files_limited_to(10):
            message, code = explained(lambda: folder.write_whole(folder.record, bytes(100)))
    assert code == 1 and message.startswith(f"{folder.record}: File too large")
    assert folder.record.read_bytes() == b"old" and sorted(os.listdir("run")) == [".lock", "run.json"]  # noqa: PTH208


def test_the_token_cache_retries_what_may_pass_and_names_its_folder(monkeypatch):
    tokens, rename = cache.Cache("cache"), Path.replace

    def write():
        with tokens.create("a") as file:
            file.write(bytes(100))

    with files_limited_to(10):
        assert explained(write) == (
            f"Cannot write to {tokens.folder}: File too large. Set data.cache_dir to another folder.",
            2,
        )
    monkeypatch.setattr(Path, "replace", failing(rename, *[os_error(errno.EIO)] * 4))
    message, code = explained(write)
    assert code == 5 and str(tokens.folder) in message and list(tokens.folder.iterdir()) == []
    write()
    assert (tokens.folder / "a").read_bytes() == bytes(100)
