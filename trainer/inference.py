"""Evaluates a saved model, and generates from it, on a mesh."""

from collections.abc import Iterator
from itertools import chain

import jax

from llmtrain.data.packing import all_batches
from llmtrain.models.generation import Generator
from llmtrain.trainer.saved_model import SavedModel
from llmtrain.trainer.step import Trainer


def running_loss(saved: SavedModel, trainer: Trainer) -> Iterator[tuple[float, int]]:
    """The loss and the tokens of the plan's validation data, summed up to each batch."""
    plan, read = trainer.plan, saved.weights(trainer.variables)
    assert plan.validation
    batches = all_batches(plan.validation, plan.tokenizer, plan.config, trainer.host_rows)
    first = next(batches)  # a fault in the data shows before the weights are read
    weights = read(trainer.stored_state.params | trainer.stored_state.router)
    params = {name: weights.pop(name) for name in trainer.params}
    params, router = jax.block_until_ready(trainer.in_slots(params, weights))
    return trainer.running_loss(params, router, chain([first], batches))


def make_generator(saved: SavedModel, trainer: Trainer) -> Generator:
    read = saved.weights(trainer.variables)
    return Generator(trainer.model, trainer.compute, lambda name, like: read({name: like})[name])
