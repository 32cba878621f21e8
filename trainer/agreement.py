"""The checks that the hosts of a job are about to train the same run, in the same folder."""

import json
import secrets
import time
from typing import Any

from llmtrain.presets.errors import UserError
from llmtrain.presets.resolve import flatten
from llmtrain.trainer.hosts import Hosts
from llmtrain.trainer.plan import Plan
from llmtrain.trainer.record import differences, versions
from llmtrain.trainer.run_folder import RunFolder

# Hosts may keep things in different places. The contents of the data and the tokenizer are compared instead.
PLACES = {"run.dir", "run.compile_cache", "custom_mesh_and_rule", "model.init_from"}
PLACES |= {"data.cache_dir", "data.path", "data.eval_path", "data.tokenizer"}
SECONDS_TO_APPEAR = 60  # a network file system may take this long to show a new file


def check_same_job(plan: Plan, stop_at: int | None, hosts: Hosts) -> None:
    if hosts.count == 1:
        return
    record, run_dir = plan.record(), plan.config.run.dir
    job: dict[str, Any] = {"finds a run in run.dir": bool(run_dir) and RunFolder(str(run_dir)).record.exists()}
    job |= dict([*flatten(record.identity), *flatten(versions(), "version of ")])
    job |= {key: value for key, value in flatten(record.config) if key not in PLACES}
    job |= {"data.eval_path": plan.validation and plan.validation.fingerprint(), "mesh": plan.layout.mesh}
    job = json.loads(json.dumps(job | {"--stop-at": stop_at}))
    own = differences(hosts.from_first(job), job, "{} on host 0, but {}")
    if found := hosts.gather(own[:8] or None):
        raise UserError(
            f"{hosts.name(found)} would train a different job from host 0. Give every host the same command, data "
            "and versions, and a run.dir that all of them see:\n  " + "\n  ".join(found[min(found)])
        )


def check_folder_is_shared(folder: RunFolder, hosts: Hosts, timeout: float) -> None:
    """Each host writes its own part of a checkpoint, so one that cannot see the folder would lose the run."""
    if hosts.count == 1:
        return
    name = f".seen-{secrets.token_hex(8)}"
    if hosts.is_first:
        (folder.path / name).write_bytes(b"")
    mark = folder.path / hosts.from_first(name)
    deadline = time.monotonic() + min(SECONDS_TO_APPEAR, timeout / 2)
    while not (seen := mark.exists()) and time.monotonic() < deadline:
        time.sleep(0.5)
    blind = hosts.gather(None if seen else True)
    if hosts.is_first:
        mark.unlink()
    if blind:
        raise UserError(
            f"{hosts.name(blind)} cannot see {folder.path} as host 0 does. "
            "Put run.dir on a file system that all hosts share, or in a gs:// bucket."
        )
