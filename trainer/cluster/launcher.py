"""Runs a job as several processes of this machine. Each holds a line to its launcher on standard input."""

import fcntl
import io
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from llmtrain.presets.retry import retried_at
from llmtrain.trainer.cluster.join import LOOPBACK, Address
from llmtrain.trainer.cluster.signals import STOP_SIGNALS, on_stop_signals
from llmtrain.trainer.cluster.watchdog import HOST_LOST
from llmtrain.trainer.store.run_folder import Hold


class Outcome(NamedTuple):
    code: int
    error: str | None = None


class _Host(NamedTuple):
    number: int
    process: subprocess.Popen
    output: IO[bytes]


def run_local_hosts(command: Callable[[Address], list[str]], count: int, hold: Hold) -> Outcome:
    """Returns once no process is left. The first host's standard output is this process's."""
    with socket.create_server((LOOPBACK, 0)) as free:
        coordinator = f"{LOOPBACK}:{free.getsockname()[1]}"
    running: dict[socket.socket, _Host] = {}
    signals: list[int] = []

    def forward(number: int) -> None:
        for host in running.values():
            host.process.send_signal(signal.SIGKILL if signals else signal.SIGTERM)
        signals.append(number)

    with on_stop_signals(forward, once=False), ExitStack() as stack:
        for index in range(count):
            line, their_end = map(stack.enter_context, socket.socketpair())
            output = stack.enter_context(_scratch_file())
            arguments = command(Address(coordinator, count, index))
            process = subprocess.Popen(
                arguments,
                stdin=their_end.fileno(),
                stdout=output if index else None,
                stderr=output,
                pass_fds=[hold.descriptor],  # so the folder stays locked while any host lives
                env=os.environ | hold.variables,
            )
            their_end.close()
            stack.callback(process.wait)
            stack.callback(process.kill)
            running[line] = _Host(index, process, output)
            if signals:
                return Outcome(128 + signals[0])
        outcome = _wait(running)
    if signals and (outcome.code > 128 or outcome.code == HOST_LOST):
        return Outcome(128 + signals[0], outcome.error and "Stopped without a new checkpoint.")
    return outcome


def _scratch_file() -> IO[bytes]:
    """In memory where the system allows it, so that a host's last words outlast a full disk."""
    if not hasattr(os, "memfd_create"):
        return TemporaryFile("a+b")
    descriptor = os.memfd_create("output")
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return os.fdopen(descriptor, "a+b")


def _wait(running: dict[socket.socket, _Host]) -> Outcome:
    while True:
        ready, _, _ = select.select(running, [], [])
        ended = [(running.pop(line), _reported(line)) for line in ready]
        if reports := [report for _, report in ended if report]:
            return reports[0]
        outcomes = [_outcome(host) for host, _ in ended]
        if failures := [outcome for outcome in outcomes if outcome.error]:
            # JAX aborts the others when the first host dies.
            return min(failures, key=lambda failure: "SIGABRT" in str(failure.error))
        if not running:
            return outcomes[0]


def _reported(line: socket.socket) -> Outcome | None:
    with line.makefile() as said:
        return Outcome(*json.loads(report)) if (report := said.readline()) else None


def _outcome(host: _Host) -> Outcome:
    """Of a host that ended without a report."""
    code = host.process.wait()
    if code == 0 or code - 128 in STOP_SIGNALS:
        return Outcome(code)
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    host.output.seek(0)
    last_words = host.output.read().decode(errors="replace").splitlines()[-10:]  # none, once it has its log
    # An error before it joined the others keeps its exit code, which decides on a restart.
    return Outcome(code if 1 < code < 128 else HOST_LOST, "\n  ".join([f"Host {host.number} {how}.", *last_words]))


def die_with_launcher() -> None:
    def watch() -> None:
        os.read(0, 1)
        os._exit(HOST_LOST)

    threading.Thread(target=watch, daemon=True).start()


def tell_launcher(message: str, code: int) -> None:
    os.write(0, json.dumps([code, message]).encode() + b"\n")


class _Log(io.FileIO):
    def write(self, content: Any) -> int:
        """Drops what does not fit. The metrics or the checkpoint then report the full disk, and with a path."""
        with suppress(OSError):
            return super().write(content)
        return len(content)


def move_output_to(log: Path, display: bool) -> None:
    """Only a job that holds the run folder may write there, so output waits in a file of the launcher's until then."""
    sys.stdout.flush()
    retried_at(log, lambda: log.parent.mkdir(parents=True, exist_ok=True))
    with retried_at(log, lambda: _Log(log, "a")) as file:
        file.write(os.pread(2, os.fstat(2).st_size, 0))
        os.ftruncate(2, 0)
        for descriptor in {1, 2} if display else {1, 2, sys.stdout.fileno()}:
            os.dup2(file.fileno(), descriptor)
    sys.stderr = io.TextIOWrapper(_Log(2, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
    if not display:
        sys.stdout = sys.stderr
