"""Compares a trainer's loss and gradients with the naive model's."""

import jax
import naive
import numpy as np
from helpers import assert_close, random_weights

from llmtrain.trainer.runtime.backend import compiler_options


def assert_matches_naive(trainer, batch, loss_tolerance=1e-5, gradient_tolerance=1e-4):
    params, router = random_weights(trainer)

    def objective(params):
        loss, balance, loads = naive.losses(params | router, batch, trainer.config.model)
        return loss + balance, (loss, balance, loads)

    with jax.default_matmul_precision("highest"):
        expected_grads, (expected_loss, balance, loads) = jax.jit(jax.grad(objective, has_aux=True))(params)
    gradients = jax.jit(trainer.gradients, compiler_options=compiler_options(trainer.compute))
    grads, sums = gradients(params, router, trainer.place(batch))
    assert_close(sums.loss / batch.scored.sum(), expected_loss, loss_tolerance)
    assert_close(grads, expected_grads, gradient_tolerance)
    if trainer.config.model.moe:
        assert balance > 0
        assert_close(sums.penalties["balance_loss"].total / batch.real.sum(), balance, loss_tolerance)
        np.testing.assert_array_equal(sums.routers["moe_layers"].load, loads)
