"""Runs llmtrain's commands, in this process or as several hosts."""

import os
import socket
import subprocess
from contextlib import contextmanager

import psutil
from typer.testing import CliRunner

from llmtrain.cli.app import app


def invoke(*words, code=0):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def started(*launches):
    """Each launch is a command and its own environment variables."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [psutil.Popen(list(map(str, words)), env=os.environ | own, **options) for words, own in launches]
    try:
        yield processes
    finally:
        for process in processes:
            if process.poll() is None:
                process.kill()
            process.wait()


def by_hand(executable, *jobs):
    address = ["--coordinator", f"127.0.0.1:{free_port()}", "--hosts", len(jobs)]
    return started(*(([executable, *job, *address, "--host-id", index], {}) for index, job in enumerate(jobs)))
