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
from llmtrain.trainer.cluster import Address, join, on_tpu_vm, scheduler, share_gpus
from llmtrain.trainer.hosts import Hosts
from llmtrain.trainer.local_hosts import run_local_hosts, tell_launcher
from llmtrain.trainer.run_folder import RunFolder
from llmtrain.trainer.watchdog import Watchdog

MAX_LOCAL_HOSTS = 256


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
        yield Hosts()
        return

    def report(message: str, code: int) -> None:
        with suppress(OSError):
            make_console().show_cursor()
            say(make_console(stderr=True), f"Error: {message}", "red")
        if launched:
            tell_launcher(message, code)

    _keep_libraries_off_standard_output()
    hosts = join(place, timeout)
    watchdog = Watchdog(hosts, timeout, report)
    try:
        if not simulate:
            share_gpus(hosts)
        yield hosts
    except KeyboardInterrupt:
        watchdog.fail("Stopped before training began.", 130, expected=True)
    except (BrokenPipeError, SystemExit):  # rich raises the one for the other
        watchdog.fail("Standard output was closed.", 128 + signal.SIGPIPE, expected=True)
    except Exception as error:
        if explained := explain(error):
            watchdog.fail(*explained, expected=True)
        if launched or not isinstance(error, RuntimeError | ValueError):  # which collectives raise for a lost host
            traceback.print_exc()
        watchdog.fail(f"{type(error).__name__}: {error!s:.1000}", 1, expected=False)
    hosts.gather()
    watchdog.close()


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
    for restart in range(1, restarts + 2):
        code, error = run_local_hosts(command, hosts)
        if error is None:
            raise typer.Exit(code)
        console.show_cursor()
        if code in (BAD_INPUT, DOES_NOT_FIT, DIVERGED):  # it would only happen again
            fail(error, code)
        if restart > restarts or code > 128:
            after = f"\nLogs: {folder.local / 'logs'}\nResume with: {resume}" if folder.record.exists() else ""
            fail(error + after, code)
        say(console, f"{error}\nRestart {restart} of {restarts}, from the last checkpoint.", "yellow")
