"""The z-loss and a user's own objective, against the naive model."""

import jax
import jax.numpy as jnp
import naive
import pytest
from helpers import LLAMA, RAGGED, assert_close, on_mesh, random_weights, sizes, trainer_for

from llmtrain.trainer import UserError, train
from llmtrain.trainer.objectives import Mean, Sums, next_token
from llmtrain.trainer.step import Trainer


def terms(logits, batch):
    """A loss with fractional weights, and a penalty over other tokens."""
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), batch.targets[..., None], -1)[..., 0]
    weights = batch.scored / (1000.0 + batch.positions)
    return Mean((weights * losses).sum(), weights.sum()), Mean((logits.std(-1) * batch.real).sum(), batch.real.sum())


def early_tokens_first(model, batch):
    hidden, routers = model.blocks(model.embed(batch.inputs), batch.positions, batch.real)
    loss, spread = terms(model.logits(hidden), batch)
    return Sums(*loss, routers, penalties={"spread": spread})


def test_its_gradient_is_that_of_one_batch_on_a_mesh_with_accumulation():
    job = sizes("context=2 tensor=2 train.grad_accum=2 model.tie_embeddings=true")
    trainer = Trainer(trainer_for("deepseek", *job, devices=4).plan, objective=early_tokens_first)
    params, router = random_weights(trainer)

    def expected(params):
        logits, balance, _ = naive.forward(params | router, RAGGED, trainer.config.model)
        loss, spread = (term.total / term.weight for term in terms(logits, RAGGED))
        return loss + spread + balance, (loss, spread)

    expected_grads, expected_terms = jax.jit(jax.grad(expected, has_aux=True))(params)
    grads, sums = jax.jit(trainer.gradients)(*on_mesh(trainer, (params, router)), trainer.place(RAGGED))
    spread = sums.penalties["spread"]
    assert_close((sums.loss / sums.weight, spread.total / spread.weight), expected_terms, 1e-5)
    assert_close(grads, expected_grads, 1e-4)


@pytest.mark.parametrize(("mesh", "devices"), [("", 1), ("tensor=2 train.grad_accum=2", 4)])
def test_the_z_loss_is_the_naive_one(mesh, devices):
    trainer = trainer_for("llama", "train.z_loss=0.05", *sizes(mesh), devices=devices)
    params, router = random_weights(trainer)

    def expected(params):
        logits, _, _ = naive.forward(params, RAGGED, trainer.config.model)
        z_loss = 0.05 * (jax.nn.logsumexp(logits, -1) ** 2 * RAGGED.scored).sum() / RAGGED.scored.sum()
        loss = naive.mean_cross_entropy(logits, RAGGED)
        return loss + z_loss, (loss, z_loss)

    expected_grads, expected_terms = jax.jit(jax.grad(expected, has_aux=True))(params)
    grads, sums = jax.jit(trainer.gradients)(*on_mesh(trainer, (params, router)), trainer.place(RAGGED))
    assert_close((sums.loss / sums.weight, sums.penalties["z_loss"].total / sums.weight), expected_terms, 1e-5)
    assert_close(grads, expected_grads, 1e-4)


def test_a_resume_without_it_is_refused():
    job = [*LLAMA.split(), "run.dir=run", "run.compile_cache=null", "train.eval_sequences=8"]
    assert train(job, objective=early_tokens_first, stop_at=1, devices=1).metrics["spread"] > 0
    with pytest.raises(UserError, match="objective: was early_tokens_first, now None"):
        train(job, devices=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"routers": {}}, "return the routers"),
        ({"penalties": {"balance_loss": Mean(1, 1)}}, "reports balance_loss"),
        ({"metrics": {"loss": Mean(1, 1)}}, "reports loss"),
    ],
)
def test_sums_that_would_mislead_are_refused(change, message):
    trainer = Trainer(trainer_for("deepseek").plan, objective=lambda *given: next_token(*given)._replace(**change))
    with pytest.raises(UserError, match=message):
        trainer.trace_step()
