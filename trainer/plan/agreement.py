"""The checks that the hosts of a job are about to train the same run, in the same folder."""

import json
import secrets
import time
import zlib
from typing import Any

from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import ModelFiles
from llmtrain.presets.keys import keys_with
from llmtrain.presets.resolve import flatten
from llmtrain.presets.retry import retried_at
from llmtrain.presets.traits import Tag
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.store.record import differences, versions
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import find_run

SAMPLES, SAMPLE_BYTES = 16, 4096  # from each file of weights
SECONDS_TO_APPEAR = 60  # a network file system may take this long to show a new file


def check_same_job(plan: Plan, stop_at: int | None, hosts: Hosts) -> None:
    if hosts.count == 1:
        return
    job = _describe_job(plan, stop_at)
    own_differences = differences(hosts.from_first(job), job, "{} on host 0, but {}")
    if found := hosts.gather(own_differences[:8] or None):
        raise UserError(
            f"{hosts.name(found)} would train a different job from host 0. Give every host the same command, data "
            "and versions, and a run.dir that all of them see:\n  " + "\n  ".join(found[min(found)])
        )


def _describe_job(plan: Plan, stop_at: int | None) -> dict[str, Any]:
    """Everything that the hosts must agree on, under the names that the error shows."""
    record, run_dir = plan.record(), plan.config.run.dir
    job: dict[str, Any] = {"finds a run in run.dir": RunFolder(run_dir).is_run() if run_dir else False}
    job.update(flatten(record.identity))
    job.update(flatten(versions(), "version of "))
    job["model.init_from"] = _first_weights(plan)
    job["first step"] = plan.past.step + 1
    may_differ = keys_with(Tag.MAY_DIFFER_BY_HOST)
    job |= {key: value for key, value in flatten(record.config) if key not in may_differ}
    job["data.eval_path"] = plan.validation.fingerprint() if plan.validation else None
    job["mesh"] = plan.layout.mesh
    job["--stop-at"] = stop_at
    return json.loads(json.dumps(job))  # host 0's description arrives as JSON, in which tuples are lists


def _first_weights(plan: Plan) -> str | None:
    """A fingerprint of the files that a new run or phase reads its weights from."""
    source = plan.config.run.parent or plan.config.model.init_from
    if not source or (plan.past.step and not plan.past.handover):
        return None
    if run := find_run(source):
        sums = run.folder.checkpoints / str(run.checkpoint().step) / "checksums" / "metadata"
        return f"a checkpoint with the checksum {zlib.crc32(run.folder.read_whole(sums) or b''):08x}"
    if not (folder := ModelFiles(source).folder):
        return source  # a hub model's name includes its commit
    checksum = 0
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            for sample in range(SAMPLES):
                file.seek(path.stat().st_size * sample // SAMPLES)
                checksum = zlib.crc32(file.read(SAMPLE_BYTES), checksum)
    return f"weights with the checksum {checksum:08x}"


def check_folder_is_shared(folder: RunFolder, hosts: Hosts, timeout: float) -> None:
    """Each host writes its own part of a checkpoint, so one that cannot see the folder would lose the run."""
    if hosts.count == 1:
        return
    name = f".seen-{secrets.token_hex(8)}"
    if hosts.is_first:
        folder.write_whole(folder.path / name, b"")
    mark = folder.path / hosts.from_first(name)
    deadline = time.monotonic() + min(SECONDS_TO_APPEAR, timeout / 2)
    while not (seen := retried_at(mark, mark.exists)) and time.monotonic() < deadline:
        time.sleep(0.5)
    blind = hosts.gather(None if seen else True)
    if hosts.is_first:
        folder.remove_file(mark)
    if blind:
        raise UserError(
            f"{hosts.name(blind)} cannot see {folder.path} as host 0 does. "
            "Put run.dir on a file system that all hosts share, or in a gs:// bucket."
        )
