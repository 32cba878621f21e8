"""Reads the weights of a run's checkpoint or of a Hugging Face model onto a mesh."""

from collections.abc import Callable
from typing import Any

from llmtrain.models.huggingface.reader import Reader
from llmtrain.models.weights import RouterBias
from llmtrain.presets.schema import ModelConfig
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.plan.downloads import download_weights
from llmtrain.trainer.store.run_reference import find_run

# From shapes with shardings, by name, to the arrays.
ReadWeights = Callable[[dict[str, Any]], dict[str, Any]]


def weight_reader(
    source: str, model: ModelConfig, variables: dict[str, Any], hosts: Hosts | None = None
) -> ReadWeights:
    """`source` is RUN@STEP, or a Hugging Face model's name or folder."""
    if not (run := find_run(source)):
        download_weights(hosts or Hosts(), source)
        return Reader(source, model, variables).read
    from llmtrain.trainer.store.checkpoints import read_weights

    step = run.checkpoint().step

    def read(wanted: dict[str, Any]) -> dict[str, Any]:
        stored = {name: stored_name(name, variables[name]) for name in wanted}
        arrays = (
            read_weights(run.folder, {stored[name]: like for name, like in wanted.items()}, step, hosts)
            if wanted
            else {}
        )
        return {name: arrays[stored[name]] for name in wanted}

    return read


def stored_name(name: str, variable: Any) -> str:
    return f"{'router' if isinstance(variable, RouterBias) else 'params'}.{name}"
