"""This process as one host of a job: finding its place, and ending all hosts when one of them fails."""

import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from llmtrain.presets.errors import UserError
from llmtrain.presets.failures import explain
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.cluster.join import Address, join, on_tpu_vm, scheduler, share_gpus
from llmtrain.trainer.cluster.watchdog import Failure, Watchdog

BUG = 1  # the exit code

Place = Address | str  # given by hand, or the name of the scheduler that knows it


class Reporter(Protocol):
    def failed(self, message: str, code: int) -> None:
        """The process is about to exit with this code. The call may come from any thread."""

    def crashed(self, error: BaseException, may_be_echo: bool) -> None:
        """An error that has no short message. It `may_be_echo` of another host's failure."""


def find_place(hosts: int | None, coordinator: str | None, host_id: int | None) -> Place | None:
    """Where this process stands in a job that something else has started, if it does."""
    if coordinator is None and host_id is None:
        if hosts == 1:
            return None
        return scheduler() or ("gcetpu" if not hosts and on_tpu_vm() else None)
    if coordinator is None or host_id is None or hosts is None:
        raise UserError("--coordinator, --hosts and --host-id go together. Give all three, on every host.")
    port = re.fullmatch(r"\S+:([0-9]{1,5})", coordinator)
    if not port or not 0 < int(port[1]) < 2**16:
        raise UserError(f"--coordinator {coordinator} should be host 0's name and a free port, such as node1:8476.")
    if host_id >= hosts:
        raise UserError(f"--host-id counts from 0, so with --hosts {hosts} it ends at {hosts - 1}.")
    return Address(coordinator, hosts, host_id)


@contextmanager
def joined(place: Place | None, timeout: float, simulate: bool, reporter: Reporter) -> Iterator[Hosts]:
    """Without a `place`, this process is the whole job, and errors are raised as usual.

    With one, an error on any host ends every host's process, with that error's message and exit code. A host that
    waits in a collective cannot be made to raise.
    """
    if place is None:
        hosts = Hosts()
        try:
            yield hosts
        except Exception as error:
            raise hosts.error or error  # noqa: B904, as `from` would replace its own cause
        return

    _keep_libraries_off_standard_output()
    hosts = join(place, timeout)
    watchdog = Watchdog(hosts, timeout, _as_failure, reporter.failed)
    try:
        if not simulate:
            share_gpus(hosts)
        yield hosts
        hosts.gather()
    except (Exception, KeyboardInterrupt, SystemExit) as last:
        first = hosts.error or last
        failure = _as_failure(first)
        if failure.code == BUG and not explain(first):
            reporter.crashed(first, failure.may_be_echo)
        watchdog.fail(first)
    watchdog.close()


def _as_failure(error: BaseException) -> Failure:
    if isinstance(error, KeyboardInterrupt):
        return Failure("Stopped before training began.", 128 + signal.SIGINT)
    # For a closed pipe, rich raises SystemExit.
    if isinstance(error, SystemExit) or (isinstance(error, BrokenPipeError) and not error.filename):
        return Failure("Standard output was closed.", 128 + signal.SIGPIPE)
    if explained := explain(error):
        return Failure(*explained)
    is_like_a_broken_collective = isinstance(error, RuntimeError | ValueError)
    return Failure(f"{type(error).__name__}: {error!s:.1000}", BUG, may_be_echo=is_like_a_broken_collective)


def _keep_libraries_off_standard_output() -> None:
    """Gloo prints a line for each of its connections."""
    sys.stdout.flush()
    sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")  # noqa: PTH123, SIM115
    os.dup2(2, 1)
