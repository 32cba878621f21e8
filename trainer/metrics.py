"""Writes each step's metrics to metrics.jsonl and to TensorBoard files."""

import json
import math
from typing import Any

from tensorboardX import SummaryWriter

from llmtrain.trainer.run_folder import RunFolder

Metrics = dict[str, Any]


class MetricsLog:
    """Opening it drops the steps after `resumed_step`, which are about to be trained again."""

    def __init__(self, folder: RunFolder, resumed_step: int) -> None:
        self.file = folder.metrics.open("a+b")
        self.file.seek(0)
        self.file.truncate(sum(len(line) for _, line in zip(range(resumed_step), self.file, strict=False)))
        self.file.seek(0, 2)
        self.tensorboard = SummaryWriter(str(folder.tensorboard), purge_step=resumed_step + 1, flush_secs=10)

    def write(self, metrics: Metrics) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self.file.write(json.dumps(finite).encode() + b"\n")
        self.file.flush()
        for name, value in finite.items():
            if name != "step" and value is not None:
                self.tensorboard.add_scalar(name, value, metrics["step"])

    def close(self) -> None:
        self.file.close()
        self.tensorboard.close()
