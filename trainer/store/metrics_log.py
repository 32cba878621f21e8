"""Writes each step's metrics to metrics.jsonl, to TensorBoard files and, if asked, to Weights & Biases."""

import json
import math
import os
import secrets
import time
from itertools import takewhile
from typing import Any

from llmtrain.presets.errors import UserError, naming
from llmtrain.presets.schema import Config
from llmtrain.trainer.store.run_folder import RunFolder


class MetricsLog:
    """Opening it drops the steps after `resumed_step`, which are about to be trained again."""

    def __init__(self, folder: RunFolder, config: Config, resumed_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self.folder = folder
        self.wandb = _start_wandb(folder, config) if config.run.wandb_project else None
        self.file = folder.metrics.open("a+b")
        self.file.seek(0)
        kept_lines = takewhile(lambda line: _step_of(line) <= resumed_step, self.file)
        self.file.truncate(sum(len(line) for line in kept_lines))
        self.file.seek(0, os.SEEK_END)
        folder.tensorboard.mkdir(exist_ok=True)
        with naming(folder.tensorboard):
            # SummaryWriter's thread dies on a full disk, and training would then wait for it forever.
            self.tensorboard = EventsWriter(str(folder.tensorboard / "events"))
        self._event(resumed_step + 1, file_version="brain.Event:2")
        self._event(resumed_step + 1, session_log={"status": "START"})  # TensorBoard drops the steps from here on

    def write(self, metrics: dict[str, Any]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with naming(self.folder.metrics):
            self.file.write(json.dumps(finite).encode() + b"\n")
            self.file.flush()
        known = {name: value for name, value in finite.items() if value is not None}
        scalars = [{"tag": name, "simple_value": float(value)} for name, value in known.items() if name != "step"]
        self._event(metrics["step"], summary={"value": scalars})
        if self.wandb:
            self.wandb.log(known)

    def _event(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with naming(self.folder.tensorboard):
            self.tensorboard.write_event(Event(wall_time=time.time(), step=step, **content))
            self.tensorboard.flush()

    def close(self) -> None:
        with naming(self.folder.metrics):
            self.file.close()
        with naming(self.folder.tensorboard):
            self.tensorboard.close()
        if self.wandb:
            self.wandb.finish()


def _step_of(line: bytes) -> float:
    """A line that was cut short comes after every step. A blank or edited one stays where it is."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return 0


def _start_wandb(folder: RunFolder, config: Config) -> Any:
    try:
        import wandb
    except ImportError:
        raise UserError("run.wandb_project needs llmtrain[wandb]. Install it, or set the key to null.") from None
    identity = folder.path / "wandb-id"
    if not identity.exists():
        identity.write_text(secrets.token_hex(8))
    try:
        run = wandb.init(
            project=config.run.wandb_project,
            name=folder.path.name,
            id=identity.read_text(),
            resume="allow",
            dir=folder.local,
            config=config.model_dump(mode="json"),
            settings=wandb.Settings(console="off", silent=True),
        )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases did not start: {error}\nRun `wandb login`, or set WANDB_MODE=offline."
        ) from None
    run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, and a resumed run's can
    return run
