"""A command as one host of several, and as the launcher of local hosts."""

import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import typer
from rich.console import Console

from llmtrain.cli.output import BAD_INPUT, DIVERGED, DOES_NOT_FIT, explain, fail, make_console, say
from llmtrain.presets.errors import UserError
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.cluster.join import Address, join, on_tpu_vm, scheduler, share_gpus
from llmtrain.trainer.cluster.launcher import run_local_hosts, tell_launcher
from llmtrain.trainer.cluster.watchdog import Failure, Watchdog
from llmtrain.trainer.store.run_folder import RunFolder

MAX_LOCAL_HOSTS = 256
NEVER_RESTARTED = (BAD_INPUT, DOES_NOT_FIT, DIVERGED)  # they would only happen again


def find_place(hosts: int | None, coordinator: str | None, host_id: int | None) -> Address | str | None:
    """Where this process stands in a job that something else has started, if it does."""
    if coordinator is None and host_id is None:
        return None if hosts == 1 else scheduler() or ("gcetpu" if not hosts and on_tpu_vm() else None)
    if coordinator is None or host_id is None or hosts is None:
        raise UserError("--coordinator, --hosts and --host-id go together. Give all three, on every host.")
    if not (port := re.fullmatch(r"\S+:([0-9]{1,5})", coordinator)) or not 0 < int(port[1]) < 2**16:
        raise UserError(f"--coordinator {coordinator} should be host 0's name and a free port, such as node1:8476.")
    if host_id >= hosts:
        raise UserError(f"--host-id counts from 0, so with --hosts {hosts} it ends at {hosts - 1}.")
    return Address(coordinator, hosts, host_id)


@contextmanager
def joined(place: Address | str | None, timeout: float, simulate: bool, launched: bool = False) -> Iterator[Hosts]:
    """Inside it, an error on any host ends all of them, with that error's message and exit code."""
    if place is None:
        hosts = Hosts()
        try:
            yield hosts
        except Exception as error:
            raise hosts.error or error  # noqa: B904, as `from` would replace its own cause
        return

    def report(message: str, code: int) -> None:
        with suppress(OSError, SystemExit):  # which rich raises for a closed pipe
            make_console().show_cursor()
        with suppress(OSError, SystemExit):
            say(make_console(stderr=True), f"Error: {message}", "red")
        if launched:
            tell_launcher(message, code)

    _keep_libraries_off_standard_output()
    hosts = join(place, timeout)
    watchdog = Watchdog(hosts, timeout, _as_failure, report)
    try:
        if not simulate:
            share_gpus(hosts)
        yield hosts
        hosts.gather()
    except (Exception, KeyboardInterrupt, SystemExit) as last:
        first = hosts.error or last
        failure = _as_failure(first)
        if failure.code == 1 and not explain(first) and (launched or not failure.may_be_echo):
            with suppress(OSError):
                traceback.print_exception(first)
        watchdog.fail(first)
    watchdog.close()


def _as_failure(error: BaseException) -> Failure:
    if isinstance(error, KeyboardInterrupt):
        return Failure("Stopped before training began.", 128 + signal.SIGINT)
    if isinstance(error, SystemExit) or (isinstance(error, BrokenPipeError) and not error.filename):
        return Failure("Standard output was closed.", 128 + signal.SIGPIPE)  # rich raises the one for the other
    if explained := explain(error):
        return Failure(*explained)
    return Failure(f"{type(error).__name__}: {error!s:.1000}", 1, isinstance(error, RuntimeError | ValueError))


def _keep_libraries_off_standard_output() -> None:
    """Gloo prints a line for each of its connections."""
    sys.stdout.flush()
    sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")  # noqa: PTH123, SIM115
    os.dup2(2, 1)


def launch(
    console: Console, command: Callable[[Address], list[str]], hosts: int, restarts: int, folder: RunFolder, resume: str
) -> None:
    if hosts > MAX_LOCAL_HOSTS:
        raise UserError(f"At most {MAX_LOCAL_HOSTS} hosts run on one machine. shard-plan --hosts plans for more.")
    with folder.held() as hold:  # also between launches, or a second job could slip in
        for restart in range(1, restarts + 2):
            folder.check_held()
            code, error = run_local_hosts(command, hosts, hold)
            if error is None:
                break
            console.show_cursor()
            if code in NEVER_RESTARTED:
                fail(error, code)
            if restart > restarts or code > 128:
                logs = folder.local / "logs"
                fail(f"{error}\nLogs: {logs}\nResume with: {resume}" if logs.is_dir() else error, code)
            with suppress(OSError):  # the output may be a file on the disk that filled
                say(console, f"{error}\nRestart {restart} of {restarts}, from the last checkpoint.", "yellow")
    raise typer.Exit(code)
