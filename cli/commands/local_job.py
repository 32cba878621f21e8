"""`train --hosts` and `--restarts`: starts the hosts of a job on this machine, and starts them again."""

from collections.abc import Callable
from contextlib import suppress

import typer
from rich.console import Console

from llmtrain.cli.output import fail, say
from llmtrain.presets.errors import UserError
from llmtrain.presets.failures import BAD_INPUT, DIVERGED, DOES_NOT_FIT
from llmtrain.trainer.cluster.join import Address
from llmtrain.trainer.cluster.launcher import run_local_hosts
from llmtrain.trainer.store.run_folder import RunFolder

MAX_LOCAL_HOSTS = 256
NEVER_RESTARTED = (BAD_INPUT, DOES_NOT_FIT, DIVERGED)  # they would only happen again


def launch(
    console: Console, command: Callable[[Address], list[str]], hosts: int, restarts: int, folder: RunFolder, resume: str
) -> None:
    if hosts > MAX_LOCAL_HOSTS:
        raise UserError(f"At most {MAX_LOCAL_HOSTS} hosts run on one machine. shard-plan --hosts plans for more.")
    with folder.held() as hold:  # also between launches, or a second job could slip in
        for restart in range(1, restarts + 2):  # the number of the restart that would follow this launch
            folder.check_held()
            code, error = run_local_hosts(command, hosts, hold)
            if error is None:
                break
            console.show_cursor()
            if code in NEVER_RESTARTED:
                fail(error, code)
            if restart > restarts or code > 128:  # codes above 128 stand for signals
                logs = folder.local / "logs"
                fail(f"{error}\nLogs: {logs}\nResume with: {resume}" if logs.is_dir() else error, code)
            with suppress(OSError):  # the output may be a file on the disk that filled
                say(console, f"{error}\nRestart {restart} of {restarts}, from the last checkpoint.", "yellow")
    raise typer.Exit(code)
