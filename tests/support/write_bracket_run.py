"""Writes tests/support/bracket_run.tar.gz. Run it in an empty folder, with the Python of an install of commit 4d319ee.

That commit left the checkpoints of a run under `project [v2]` without their index. The archive holds such a run from
two hosts, and the arrays that Orbax reads from the same run under a plain path. The arguments are the command that
stands for `llmtrain`.
"""

import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

JOB = """train --hosts 2 --devices 2 model.layers=1 model.width=4 model.mlp_width=4 model.heads=2 data.path=synthetic
    train.batch_size=4 train.seq_len=8 train.steps=1000 train.dtype=float32 --stop-at 3"""

run, plain = Path("project [v2]/run"), Path("plain").absolute()
for folder in (run, plain):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [*sys.argv[1:], *JOB.split(), f"run.dir={folder}", "--coordinator", address, "--host-id"]
    hosts = [subprocess.Popen([*command, host]) for host in "01"]
    assert [host.wait() for host in hosts] == [0, 0]
reader, state = ocp.PyTreeCheckpointHandler(), epath.Path(plain / "checkpoints/3/state")
as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), reader.metadata(state).tree)
np.savez("arrays.npz", **reader.restore(state, restore_args=as_numpy))

for mark in run.rglob("commit_success.txt"):
    mark.write_text("")  # it names this machine's folder
(run / "run.json").write_text((run / "run.json").read_text().replace(f"{Path.cwd()}/", ""))
with tarfile.open("bracket_run.tar.gz", "w:gz") as archive:
    for path in (run / "run.json", run / "metrics.jsonl", run / "checkpoints", "arrays.npz"):
        archive.add(path)
