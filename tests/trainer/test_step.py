import jax
import naive
import numpy as np
import pytest
from against_naive import assert_matches_naive
from corpora import corpus_of
from helpers import (
    RAGGED,
    assert_close,
    assert_each_matrix_close,
    on_mesh,
    random_batch,
    random_weights,
    sizes,
    trainer_for,
)

from llmtrain.data.packing import pack
from llmtrain.data.validation import sampled_batches
from llmtrain.models.kernels import choice
from llmtrain.trainer.runtime.backend import compiler_options


@pytest.mark.parametrize(
    ("family", "devices", "overrides"),
    [
        ("llama", 1, ""),
        ("llama", 1, "train.remat=none model.tie_embeddings=true"),
        ("llama", 8, "train.remat=full train.scan_layers=false"),
        ("deepseek", 1, ""),
        ("deepseek", 1, "model.moe.dense_layers=0 model.moe.shared_experts=0 model.mla=null model.moe.top_groups=4"),
        ("deepseek", 4, "train.remat=full train.grad_accum=2"),
        ("deepseek", 4, "model.mla=null model.moe.scoring=softmax parallelism.expert=2"),
    ],
)
def test_loss_and_gradients_match_the_naive_model(family, devices, overrides, monkeypatch):
    monkeypatch.setattr(choice, "CPU_TILES", choice.Tiles(8, 8, loss=20, experts=16, experts_together=2))
    assert_matches_naive(trainer_for(family, *overrides.split(), devices=devices), RAGGED)


def test_bfloat16_is_near_the_naive_model():
    assert_matches_naive(trainer_for("llama", "train.dtype=bfloat16"), RAGGED, 1e-3, 5e-2)


@pytest.mark.parametrize(
    ("family", "devices", "mesh"),
    [
        ("llama", 4, "tensor=2"),
        ("deepseek", 4, "expert=2"),
        ("deepseek", 8, "custom_mesh_and_rule=ds3-large-pp stage=2 expert=2"),
    ],
)
def test_bfloat16_on_a_mesh_is_near_the_naive_model_in_every_matrix(family, devices, mesh):
    """Rounding may change a token's experts, which is no fault. So the biases settle each layer's choice."""
    trainer = trainer_for(family, "train.dtype=bfloat16", *sizes(mesh), devices=devices)
    params, router = random_weights(trainer)
    router = {name: 10 * np.float32([[1, 0, 0, 0, 0, 1, 0, 0], [0, 0, 0, 0, 0, 0, 1, 1]]) for name in router}

    def objective(params):
        loss, balance, _ = naive.losses(params | router, RAGGED, trainer.config.model)
        return loss + balance, loss

    expected, loss = jax.jit(jax.grad(objective, has_aux=True))(params)
    gradients = jax.jit(trainer.gradients, compiler_options=compiler_options(trainer.compute))
    grads, sums = jax.block_until_ready(gradients(*on_mesh(trainer, (params, router)), trainer.place(RAGGED)))
    assert_close(sums.loss / sums.weight, loss, 1e-3)
    assert_each_matrix_close(trainer, jax.jit(trainer.placement.to_stored)(grads), expected, 5e-2)


def test_microbatches_of_1_100_and_0_tokens_give_the_gradient_of_one_batch():
    trainer = trainer_for("llama", "train.batch_size=3", "train.seq_len=100", "train.grad_accum=3")
    assert_matches_naive(trainer, random_batch([[1], [100], []], 100))


def test_steps_follow_adamw_written_by_hand():
    settings = "train.steps=3 optimizer.warmup_steps=1 optimizer.learning_rate=0.01 optimizer.eps=1e-4"
    trainer = trainer_for("llama", *settings.split(), "optimizer.clip_norm=0.5")
    state, step = trainer.new_state(), trainer.compile_step()
    params = {name: np.array(value, np.float64) for name, value in state.params.items()}
    first, second = dict.fromkeys(params, 0), dict.fromkeys(params, 0)
    gradient = jax.jit(jax.grad(lambda params: naive.losses(params, RAGGED, trainer.config.model)[0]))
    for count, rate in enumerate(np.array([0.01, 0.0055, 0.001]) * RAGGED.real.mean(), 1):
        grads = gradient(params)
        norm = np.sqrt(sum(np.square(grad).sum() for grad in grads.values()))
        assert norm > 0.5
        for name, grad in grads.items():
            grad = np.array(grad) * 0.5 / norm
            first[name], second[name] = 0.9 * first[name] + 0.1 * grad, 0.95 * second[name] + 0.05 * grad**2
            update = first[name] / (1 - 0.9**count) / (np.sqrt(second[name] / (1 - 0.95**count)) + 1e-4)
            params[name] = params[name] - rate * (update + (0 if "norm" in name else 0.1 * params[name]))
        state, metrics = step(state, trainer.place(RAGGED))
        assert_close((metrics.scalars["grad_norm"], metrics.scalars["learning_rate"]), (norm, rate), 1e-5)
    assert_close(state.params, params, 1e-5)


def test_router_bias_moves_once_a_step_by_the_global_load():
    trainer = trainer_for("deepseek", "train.grad_accum=2", "model.moe.bias_rate=1e-3", devices=2)
    state = trainer.new_state()
    loads = jax.jit(lambda weights: naive.losses(weights, RAGGED, trainer.config.model)[2])(state.params | state.router)
    state, _ = trainer.compile_step()(state, trainer.place(RAGGED))
    expected = 1e-3 * np.sign(loads.mean(-1, keepdims=True) - loads)
    assert {-1, 1} <= set(np.sign(expected).ravel())
    assert_close(state.router, {"moe_layers.mlp.router.bias": expected}, 1e-6)


def test_a_step_that_is_not_finite_changes_nothing():
    trainer = trainer_for("llama")
    state = trainer.new_state()
    state.params["embedding"] = state.params["embedding"].at[RAGGED.inputs[0, 0]].set(np.inf)
    before = jax.tree.map(np.array, state[1:])
    state, metrics = trainer.compile_step()(state, trainer.place(RAGGED))
    assert metrics.scalars["skipped"] and state.step == 1
    jax.tree.map(np.testing.assert_array_equal, state[1:], before)


def test_weights_and_moments_are_sharded_and_start_the_same_on_any_mesh():
    alone, sharded = (trainer_for("llama", devices=devices).new_state() for devices in (1, 4))
    jax.tree.map(np.testing.assert_array_equal, alone, sharded)
    adam = sharded.optimizer["adam"]
    for tree in (sharded.params, adam.mu, adam.nu):
        assert tree["dense_layers.mlp.up.weight"].addressable_shards[0].data.shape == (2, 8, 48)
        assert tree["embedding"].addressable_shards[0].data.shape == (320, 8)


@pytest.mark.parametrize(("batch_size", "hosts"), [(1, 1), (4, 1), (64, 1), (4, 4), (64, 4)])
def test_validation_loss_is_the_mean_over_documents_for_any_batch_and_hosts(batch_size, hosts):
    texts = ["a", "five rows", "of which one is longer than a whole sequence of tokens", "", "and the last one"]
    trainer = trainer_for("llama", f"train.batch_size={batch_size}")
    params, router = random_weights(trainer)
    corpus = corpus_of(texts)
    by_host = [sampled_batches(corpus, trainer.config, rows)[0] for rows in np.split(np.arange(batch_size), hosts)]
    batches = [jax.tree.map(lambda *parts: np.concatenate(parts), *step) for step in zip(*by_host, strict=True)]
    state = trainer.state_shapes._replace(params=params, router=router)

    documents = [np.array([256, *text.encode(), 257]) for text in texts]
    alone = pack([[ids[start : start + 25]] for ids in documents for start in range(0, len(ids) - 1, 24)], 24)
    assert sum(batch.real.sum() for batch in batches) == sum(len(text) + 1 for text in texts)
    assert_close(
        trainer.validation_loss(state, batches).mean, naive.losses(params, alone, trainer.config.model)[0], 1e-6
    )
