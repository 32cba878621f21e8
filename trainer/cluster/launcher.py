"""Runs a job as several processes of this machine.

Each host's standard input is a socket to the launcher. The host sends its error through it, and either side learns
from its closing that the other has ended.
"""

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

SIGNAL_EXIT = 128  # A process that a signal stops exits with this code plus the signal's number.
STDIN, STDOUT, STDERR = 0, 1, 2
LAST_LINES = 10  # of a failed host's output, to show with its error


class Hold(NamedTuple):
    """What a child process needs in order to work in a folder that its parent holds."""

    descriptor: int
    variables: dict[str, str]


class Outcome(NamedTuple):
    """How a job ended: its exit code, and the error to show if there is one."""

    code: int
    error: str | None = None


class _Host(NamedTuple):
    number: int
    process: subprocess.Popen
    output: IO[bytes]


def run_local_hosts(command: Callable[[Address], list[str]], count: int, hold: Hold) -> Outcome:
    """Runs `count` hosts, and returns once none is left. Host 0 writes to this process's standard output."""
    with socket.create_server((LOOPBACK, 0)) as free:
        _, port = free.getsockname()
    coordinator = f"{LOOPBACK}:{port}"
    running: dict[socket.socket, _Host] = {}
    signals: list[int] = []

    def forward(number: int) -> None:
        """The first signal asks the hosts to save and stop, and the second kills them."""
        for host in running.values():
            host.process.send_signal(signal.SIGKILL if signals else signal.SIGTERM)
        signals.append(number)

    with on_stop_signals(forward, once=False), ExitStack() as stack:
        for index in range(count):
            our_end, their_end = map(stack.enter_context, socket.socketpair())
            output = stack.enter_context(_scratch_file())
            arguments = command(Address(coordinator, count, index))
            process = subprocess.Popen(
                arguments,
                stdin=their_end.fileno(),
                stdout=None if index == 0 else output,
                stderr=output,
                pass_fds=[hold.descriptor],  # The folder then stays locked while any host lives.
                env=os.environ | hold.variables,
            )
            their_end.close()
            stack.callback(process.wait)
            stack.callback(process.kill)
            running[our_end] = _Host(index, process, output)
            if signals:
                return Outcome(SIGNAL_EXIT + signals[0])
        outcome = _wait(running)
    if signals and (outcome.code > SIGNAL_EXIT or outcome.code == HOST_LOST):
        return Outcome(SIGNAL_EXIT + signals[0], "Stopped without a new checkpoint." if outcome.error else None)
    return outcome


def _scratch_file() -> IO[bytes]:
    """Opens a file for a host's early output. It is in memory where possible, so that a full disk loses nothing."""
    if not hasattr(os, "memfd_create"):
        return TemporaryFile("a+b")
    descriptor = os.memfd_create("output")
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return os.fdopen(descriptor, "a+b")


def _wait(running: dict[socket.socket, _Host]) -> Outcome:
    """Returns as soon as one host fails, or when all have ended."""
    while True:
        ready, _, _ = select.select(running, [], [])
        ended = [running.pop(connection) for connection in ready]
        for connection in ready:
            if report := _read_report(connection):
                return report
        outcomes = [_unreported_outcome(host) for host in ended]
        if failures := [outcome for outcome in outcomes if outcome.error]:
            # JAX aborts the others when host 0 dies, so any other failure is more likely the cause.
            causes = [failure for failure in failures if "SIGABRT" not in str(failure.error)]
            return (causes or failures)[0]
        if not running:
            return outcomes[0]


def _read_report(connection: socket.socket) -> Outcome | None:
    """Returns what the host sent with `tell_launcher`, or None if it ended without a report."""
    with connection.makefile() as stream:
        report = stream.readline()
    return Outcome(*json.loads(report)) if report else None


def _unreported_outcome(host: _Host) -> Outcome:
    code = host.process.wait()
    if code == 0 or code - SIGNAL_EXIT in STOP_SIGNALS:
        return Outcome(code)
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    host.output.seek(0)  # The file is empty once the host has moved its output to its log.
    last_lines = host.output.read().decode(errors="replace").splitlines()[-LAST_LINES:]
    message = "\n  ".join([f"Host {host.number} {how}.", *last_lines])
    # An error from before the host joined the others keeps its exit code, which decides on a restart.
    return Outcome(code if 1 < code < SIGNAL_EXIT else HOST_LOST, message)


def die_with_launcher() -> None:
    """Ends this host when its launcher ends, even by SIGKILL."""

    def watch() -> None:
        os.read(STDIN, 1)  # The launcher never writes, so this returns when the socket closes.
        os._exit(HOST_LOST)

    threading.Thread(target=watch, daemon=True).start()


def tell_launcher(message: str, code: int) -> None:
    """Sends this host's error to its launcher, which shows it."""
    os.write(STDIN, json.dumps(Outcome(code, message)).encode() + b"\n")


class _Log(io.FileIO):
    def write(self, content: Any) -> int:
        """Drops what does not fit. The metrics or the checkpoint then report the full disk, and with a path."""
        with suppress(OSError):
            return super().write(content)
        return len(content)


def move_output_to(log: Path, display: bool) -> None:
    """Sends this host's output to `log`, beginning with what it has written so far.

    Only a job that holds the run folder may write there, so until then the output waits in a file of the launcher's.
    With `display`, `sys.stdout` keeps going to the terminal.
    """
    sys.stdout.flush()
    retried_at(log, lambda: log.parent.mkdir(parents=True, exist_ok=True))
    with retried_at(log, lambda: _Log(log, "a")) as file:
        file.write(os.pread(STDERR, os.fstat(STDERR).st_size, 0))
        os.ftruncate(STDERR, 0)
        descriptors = {STDOUT, STDERR}  # After joining, `sys.stdout` has a descriptor of its own.
        if not display:
            descriptors.add(sys.stdout.fileno())
        for descriptor in descriptors:
            os.dup2(file.fileno(), descriptor)
    sys.stderr = io.TextIOWrapper(_Log(STDERR, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
    if not display:
        sys.stdout = sys.stderr
