import jax
import numpy as np
import pytest
from helpers import assert_close, on_mesh, random_weights, sizes, trainer_for

from llmtrain.trainer.optimizer import make_optimizer


def newton_schulz(x):
    x = x / np.linalg.norm(x)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x * 0.2 * np.sqrt(max(x.shape))


def expected_direction(name, first, second):
    """That of the second step, one matrix at a time."""
    if "norm" in name or "router" in name or name in ("embedding", "output"):
        mean, square = 0.09 * first + 0.1 * second, 0.0475 * first**2 + 0.05 * second**2
        return mean / (1 - 0.9**2) / (np.sqrt(square / (1 - 0.95**2)) + 1e-8)
    ahead = second + 0.95 * (second + 0.95 * first)
    each_matrix = np.vectorize(newton_schulz, signature="(m,n)->(m,n)")
    return each_matrix(ahead.swapaxes(2, 3)).swapaxes(2, 3) if name.endswith("gate_up") else each_matrix(ahead)


@pytest.mark.parametrize(("devices", "mesh"), [(1, ""), (16, "stage=2 fsdp=2 expert=2 tensor=2 model.layers=4")])
def test_muon_orthogonalises_each_layer_and_expert_alone(devices, mesh):
    settings = "optimizer.name=muon optimizer.clip_norm=null optimizer.weight_decay=0"
    trainer = trainer_for("deepseek", *sizes(f"{settings} {mesh}"), devices=devices)
    first, router = random_weights(trainer)
    second = {name: np.cos(50 * np.asarray(value)) for name, value in first.items()}
    optimizer = make_optimizer(trainer.config.optimizer, trainer.trained_weights, trainer.compute, rate=-1.0)

    @jax.jit
    def second_update(first, second):
        state = optimizer.update(first, optimizer.init(first), first)[1]
        return trainer.placement.to_stored(optimizer.update(second, state, first)[0])

    updates = second_update(*(jax.block_until_ready(on_mesh(trainer, (grads, router)))[0] for grads in (first, second)))
    expected = {name: expected_direction(name, np.float64(first[name]), np.float64(second[name])) for name in first}
    assert_close(updates, expected, 1e-4)


def test_muon_keeps_one_moment_of_a_matrix_and_shards_it_like_the_weight():
    state = trainer_for("llama", "optimizer.name=muon", devices=4).state_shapes
    moments = [(path[-1].key, leaf) for path, leaf in jax.tree.leaves_with_path(state.optimizer) if leaf.ndim]
    names = [name for name, _ in moments]
    assert (names.count("dense_layers.mlp.up.weight"), names.count("embedding")) == (1, 2)
    assert all(leaf.sharding == state.params[name].sharding for name, leaf in moments)
