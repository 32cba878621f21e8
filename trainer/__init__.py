"""Trains, evaluates, samples and exports language models. docs/python.md describes these functions."""

from llmtrain.presets.errors import Diverged, StopTraining, UserError
from llmtrain.trainer.api.arguments import Cluster
from llmtrain.trainer.api.evaluation import Evaluation, evaluate
from llmtrain.trainer.api.exporting import Export, export
from llmtrain.trainer.api.generation import Generation, generate
from llmtrain.trainer.api.training import Training, train

__all__ = [
    "Cluster",
    "Diverged",
    "Evaluation",
    "Export",
    "Generation",
    "StopTraining",
    "Training",
    "UserError",
    "evaluate",
    "export",
    "generate",
    "train",
]
