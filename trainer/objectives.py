"""What training minimises. An objective takes the model and a batch, and returns sums over that batch.

It returns sums and not means, so that a step can add up its microbatches and then divide once.
"""

from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple, Protocol

from jax import Array, lax

from llmtrain.data.packing import Batch
from llmtrain.models.decoder import Model, Routers
from llmtrain.models.kernels.portable.loss import cross_entropy_sum
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import TrainConfig
from llmtrain.trainer.metrics import RESERVED_NAMES


class Mean(NamedTuple):
    """A step's value is the sum of its microbatches' totals over the sum of their weights."""

    total: Array
    weight: Array


class Sums(NamedTuple):
    loss: Array
    weight: Array  # what the loss is divided by, such as the number of scored tokens
    routers: Routers  # as `Model.blocks` returned them; empty for a model without experts
    metrics: Mapping[str, Mean] = MappingProxyType({})  # logged under these names
    penalties: Mapping[str, Mean] = MappingProxyType({})  # logged too, and added to the loss for the gradient


class Objective(Protocol):
    def __call__(self, model: Model, batch: Batch, /) -> Sums:
        """It is traced by JAX. Under context parallelism, the batch's tokens come in zigzag order."""


def next_token(model: Model, batch: Batch, z_loss: float = 0.0) -> Sums:
    """Cross-entropy on the scored targets, and with `z_loss` a penalty that keeps the logits from drifting."""
    hidden, routers = model.blocks(model.embed(batch.inputs), batch.positions, batch.real)
    compute, tokens = model.compute, batch.scored.sum()
    kernel = partial(cross_entropy_sum, chunk=compute.kernels.loss_chunk, platform=compute.platform, z_loss=z_loss)
    sums = model.head(kernel, hidden, batch.targets, batch.scored)
    # The kernel's total carries the gradient of both terms. Subtracting the z-loss as a constant leaves that gradient
    # whole, and the logged loss pure cross-entropy. The penalty adds only the value back.
    z_term = lax.stop_gradient(sums.z_loss)
    penalties = {"z_loss": Mean(z_term, tokens)} if z_loss else {}
    return Sums(sums.total - z_term, tokens, routers, penalties=penalties)


def training_objective(config: TrainConfig, own: Objective | None = None) -> Objective:
    """The user's `own`, or else the one that the settings choose. Either gets the routers' balance loss."""
    if own and config.z_loss:
        raise UserError("train.z_loss belongs to the built-in objective. Set it to 0, or add the term to your own.")
    objective = own or partial(next_token, z_loss=config.z_loss)

    def with_balance_loss(model: Model, batch: Batch) -> Sums:
        sums = objective(model, batch)
        _check(sums, model)
        metrics, penalties = dict(sums.metrics), dict(sums.penalties)  # JAX cannot trace the read-only defaults
        if sums.routers:
            total = sum(stats.balance_loss.sum() for stats in sums.routers.values())
            penalties["balance_loss"] = Mean(total, batch.real.sum())  # type: ignore[arg-type]
        return sums._replace(metrics=metrics, penalties=penalties)

    return with_balance_loss


def _check(sums: Sums, model: Model) -> None:
    if model.decoder.config.moe and not sums.routers:
        raise UserError("The objective must return the routers that model.blocks gave it, to keep them balanced.")
    names = [*sums.metrics, *sums.penalties]
    for name in names:
        if name in RESERVED_NAMES or name.startswith("eval_") or names.count(name) > 1:
            raise UserError(f"The objective reports {name}, a name that is in use already. Choose another.")
