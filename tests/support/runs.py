"""Small runs in this process, and what they leave on disk."""

from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from helpers import arguments, plan_for

from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.loop import train_steps
from llmtrain.trainer.run import open_run
from llmtrain.trainer.step import Trainer
from llmtrain.trainer.store.run_folder import RunFolder


def opened_with(*overrides, presets=(), devices=1):
    """With no settings but these."""
    plan = plan_for(*overrides, presets=presets, devices=devices)
    return open_run(Trainer(plan), RunFolder(plan.config.run.dir), Hosts())


def opened(*overrides, devices=1):
    """Four steps of a small Llama in the folder "run", unless the overrides say otherwise."""
    return opened_with(*arguments("llama")[2:], "run.dir=run", "train.steps=4", *overrides, devices=devices)


def steps_of(run, stop_at=None):
    steps = []
    train_steps(run, stop_at, steps.append)
    return steps


def train(*overrides, stop_at=None, devices=1):
    with opened(*overrides, devices=devices) as run:
        return steps_of(run, stop_at)


def train_with(*overrides, stop_at=None, **options):
    with opened_with(*overrides, **options) as run:
        return steps_of(run, stop_at)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def saved_arrays(folder, step):
    """As Orbax reads them, without our code."""
    reader, path = ocp.PyTreeCheckpointHandler(), epath.Path(Path(folder, "checkpoints", str(step), "state").absolute())
    as_numpy = dict.fromkeys(reader.metadata(path).tree, ocp.RestoreArgs(restore_type=np.ndarray))
    return reader.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
