"""`llmtrain train` as users run it, each time in a new process."""

import json
import os
import pty
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import arguments


def without_timings(lines):
    return [{name: value for name, value in line.items() if "second" not in name} for line in lines]


@pytest.mark.parametrize(("family", "mesh"), [("llama", "--devices 4"), ("deepseek", "--preset ds3-large-pp")])
def test_a_stopped_run_resumes_bit_for_bit(llmtrain, read_metrics, family, mesh):
    job = ["train", *mesh.split(), *arguments(family, "train.steps=8", "train.eval_every=4", "model.layers=4")]
    llmtrain(*job, "run.dir=unbroken")
    stopped = llmtrain(*job, "--stop-at", 3).stdout
    assert ("simulating 8 devices" in stopped) == (family == "deepseek")
    (folder,) = Path("runs").iterdir()
    assert len(read_metrics(folder)) == 3

    resumed = llmtrain(*shlex.split(stopped.rpartition("Resume with: llmtrain")[2]))
    assert "resuming after step 3" in resumed.stdout
    assert resumed.stderr == ""
    assert without_timings(read_metrics(folder)) == without_timings(read_metrics("unbroken"))
    assert [line["step"] for line in read_metrics(folder) if "eval_loss" in line] == [4, 8]
    assert "Finished at step 8" in llmtrain("train", f"run.dir={folder}").stdout


def test_it_learns_the_built_in_text_and_logs_it(llmtrain, read_metrics):
    entropy = json.loads(llmtrain("inspect-data", "--json").stdout)["unigram_entropy"]
    result = llmtrain("train", "train.steps=150", "model.layers=2", "run.dir=run")
    lines = read_metrics("run")
    assert lines[-1]["eval_loss"] < entropy - 0.7
    assert all(line["tokens"] == 16 * 128 and line["grad_norm"] > 0 and line["step_seconds"] > 0 for line in lines)
    assert "step 150/150" in result.stdout and "\x1b" not in result.stdout
    (events,) = Path("run/tensorboard").iterdir()
    assert events.read_bytes().count(b"grad_norm") == 150


def test_a_disk_that_takes_no_checkpoint_gives_a_short_error(executable):
    command = ["sh", "-c", 'trap "" XFSZ; ulimit -f 40; exec "$@"', "sh", executable, "train"]
    result = subprocess.run(
        [*command, *arguments("llama", "train.steps=1", "data.path=synthetic")], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert result.stderr.startswith("Error: A checkpoint could not be written")
    assert "Traceback" not in result.stderr


def test_ctrl_c_under_the_live_display_saves_and_says_how_to_resume(executable, read_metrics):
    screen, terminal = pty.openpty()
    command = [executable, "train", *arguments("llama", "train.steps=20000", "run.dir=it's here")]
    environment = {**os.environ, "TERM": "xterm", "JAX_PLATFORMS": "cpu", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        while b"tokens/s" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 130
    assert all(part in shown.decode() for part in ("left", "█", "Resume with: llmtrain train"))
    assert Path("it's here/checkpoints", str(len(read_metrics("it's here")))).is_dir()
