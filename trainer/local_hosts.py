"""Runs a job as several processes of this machine. Each holds a line to its launcher on standard input."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from llmtrain.trainer.cluster import LOOPBACK, Address
from llmtrain.trainer.signals import STOP_SIGNALS, on_stop_signals
from llmtrain.trainer.watchdog import HOST_LOST


class Outcome(NamedTuple):
    code: int
    error: str | None = None


class _Host(NamedTuple):
    number: int
    process: subprocess.Popen
    output: IO[bytes]


def run_local_hosts(command: Callable[[Address], list[str]], count: int) -> Outcome:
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
            output = stack.enter_context(TemporaryFile("a+b"))
            arguments = command(Address(coordinator, count, index))
            process = subprocess.Popen(
                arguments, stdin=their_end.fileno(), stdout=output if index else None, stderr=output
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


def _wait(running: dict[socket.socket, _Host]) -> Outcome:
    while True:
        ready, _, _ = select.select(running, [], [])
        outcomes = [_outcome(running.pop(line), line) for line in ready]
        if failures := [outcome for outcome in outcomes if outcome.error]:
            # JAX aborts the others when the first host dies.
            return min(failures, key=lambda failure: (failure.code != HOST_LOST, "SIGABRT" in str(failure.error)))
        if not running:
            return outcomes[0]


def _outcome(host: _Host, line: socket.socket) -> Outcome:
    with line.makefile() as said:
        if report := said.readline():
            return Outcome(*json.loads(report))
    code = host.process.wait()
    if code == 0 or code - 128 in STOP_SIGNALS:
        return Outcome(code)
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    host.output.seek(0)
    last_words = host.output.read().decode(errors="replace").splitlines()[-10:]  # none, once it has its log
    return Outcome(HOST_LOST, "\n  ".join([f"Host {host.number} {how}.", *last_words]))


def die_with_launcher() -> None:
    def watch() -> None:
        os.read(0, 1)
        os._exit(HOST_LOST)

    threading.Thread(target=watch, daemon=True).start()


def tell_launcher(message: str, code: int) -> None:
    os.write(0, json.dumps([code, message]).encode() + b"\n")


def move_output_to(log: Path, display: bool) -> None:
    """Only a job that holds the run folder may write there, so output waits in a file of the launcher's until then."""
    sys.stdout.flush()
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        file.write(os.pread(2, os.fstat(2).st_size, 0))
        os.ftruncate(2, 0)
        for descriptor in {1, 2} if display else {1, 2, sys.stdout.fileno()}:
            os.dup2(file.fileno(), descriptor)
