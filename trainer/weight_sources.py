"""Reads the weights of a run's checkpoint or of a Hugging Face model onto a mesh."""

from collections.abc import Callable
from typing import Any

from llmtrain.models.huggingface.reader import Reader
from llmtrain.models.weights import Arrays, Weight, Weights
from llmtrain.presets.schema import ModelConfig
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.plan.downloads import download_weights
from llmtrain.trainer.store.checkpoints import read_weights
from llmtrain.trainer.store.run_reference import find_run

Shapes = dict[str, Any]  # by the weights' names, anything with a shape, a dtype and a sharding
ReadWeights = Callable[[Shapes], Arrays]


def weight_reader(source: str, model: ModelConfig, weights: Weights, hosts: Hosts | None = None) -> ReadWeights:
    """`source` is RUN@STEP, or a Hugging Face model's name or folder."""
    run = find_run(source)
    if not run:
        download_weights(hosts or Hosts(), source)
        return Reader(source, model, weights).read
    step = run.checkpoint().step

    def read(wanted: Shapes) -> Arrays:
        if not wanted:
            return {}
        stored = {name: stored_name(name, weights[name]) for name in wanted}
        arrays = read_weights(run.folder, {stored[name]: like for name, like in wanted.items()}, step, hosts)
        return {name: arrays[stored[name]] for name in wanted}

    return read


def stored_name(name: str, weight: Weight) -> str:
    """Its name in a checkpoint, which begins with its field of `TrainState`."""
    return f"params.{name}" if weight.trains else f"router.{name}"
