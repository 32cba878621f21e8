"""Evaluates a saved model, and generates from it, on a mesh."""

from collections.abc import Iterator

import jax

from llmtrain.data.validation import Loss, all_batches
from llmtrain.models.generation import Generator
from llmtrain.trainer.saved.saved_model import SavedModel
from llmtrain.trainer.step import Trainer
from llmtrain.trainer.weight_sources import ReadWeights, weight_reader


def running_losses(saved: SavedModel, trainer: Trainer) -> Iterator[list[Loss]]:
    """The loss of each source of the plan's validation data, summed up to each batch."""
    plan, read = trainer.plan, _reader(saved, trainer)
    assert plan.validation
    stored = trainer.stored_shapes
    values = jax.block_until_ready(trainer.weights_from_stored(read(stored.params | stored.router)))
    losses = [Loss(0.0, 0)] * len(plan.validation.sources)
    for number, source in enumerate(plan.validation.sources):
        for loss in trainer.running_loss(values, all_batches(source, plan.config, trainer.host_rows)):
            losses[number] = loss
            yield losses


def make_generator(saved: SavedModel, trainer: Trainer) -> Generator:
    read = _reader(saved, trainer)
    return Generator(trainer.decoder, trainer.compute, lambda name, like: read({name: like})[name])


def _reader(saved: SavedModel, trainer: Trainer) -> ReadWeights:
    return weight_reader(saved.weights, saved.config.model, trainer.weights)
