"""Small jobs, batches and comparisons that several test files use."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from llmtrain.data.packing import pack
from llmtrain.models.decoder import Model
from llmtrain.models.weights import with_values
from llmtrain.trainer.plan.plan import make_plan
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.step import Trainer

SUPPORT = Path(__file__).parent
SMALL = "model.width=32 model.mlp_width=48 model.head_dim=8 train.seq_len=24 train.batch_size=8"
LLAMA = f"{SMALL} model.layers=2"
DEEPSEEK = f"""{SMALL} model.layers=3 model.moe.width=16 model.moe.balance_weight=0.1
    model.mla.q_rank=16 model.mla.kv_rank=8 model.mla.rope_dim=8 model.mla.value_dim=12"""


def arguments(family, *overrides):
    """The command line of a small "llama" or "deepseek" job."""
    preset, sizes = {"llama": ("llama-tiny", LLAMA), "deepseek": ("deepseek3-tiny", DEEPSEEK)}[family]
    return ["--preset", preset, *sizes.split(), *overrides]


def plan_for(*overrides, presets=(), devices=1, hosts=1):
    return make_plan(resolve_config(presets, overrides), devices, hosts)


def trainer_for(family, *overrides, devices=1):
    _, preset, *small = arguments(family)
    plan = plan_for(*small, "train.dtype=float32", "model.init_std=0.2", *overrides, presets=[preset], devices=devices)
    return Trainer(plan)


def random_weights(trainer):
    """(params, router), with norms and biases away from 1 and 0 so that a missing one shows."""
    rng = np.random.default_rng(0)
    values = {
        name: jnp.asarray(variable.init_mean + 0.2 * rng.standard_normal(variable.shape), jnp.float32)
        for name, variable in trainer.weights.items()
    }
    return {name: values.pop(name) for name in trainer.trained_weights}, values


def hidden_states(trainer, weights, batch):
    model = Model(with_values(trainer.decoder, weights), trainer.compute)
    hidden, _ = model.blocks(model.embed(batch.inputs), batch.positions, batch.real)
    return hidden


def on_mesh(trainer, weights):
    """(params, router) as the trainer holds them: in a pipeline's slots, and sharded."""
    shardings = jax.tree.map(lambda leaf: leaf.sharding, (trainer.state_shapes.params, trainer.state_shapes.router))
    return jax.jit(trainer.placement.to_slots, out_shardings=shardings)(weights)


def sizes(text):
    """Words such as stage=2 or pipeline.repeats=1 as overrides, with parallelism as the default section."""
    return [word if "." in word or word.startswith("custom") else f"parallelism.{word}" for word in text.split()]


def random_batch(lengths_by_row, length, seed=0, scored_share=1.0):
    rng = np.random.default_rng(seed)
    batch = pack([[rng.integers(0, 258, size + 1) for size in row] for row in lengths_by_row], length)
    return batch._replace(scored=batch.real & (rng.random(batch.real.shape) < scored_share))


RAGGED = random_batch([[24], [5, 9, 10], [1], [], [12, 3], [2] * 12, [23], [7, 7]], 24, scored_share=0.7)


def assert_close(actual, expected, tolerance):
    """Each array's largest error, relative to its largest entry."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), wanted in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert got.shape == wanted.shape
        assert np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max(), jax.tree_util.keystr(path)


def assert_each_matrix_close(trainer, actual, expected, tolerance):
    """Each layer's and expert's own error, in norm, so that a large matrix in a stack cannot hide a small one's."""
    for name, weight in trainer.trained_weights.items():
        stacked = weight.shape[: weight.stacked_dimensions]
        got, wanted = (np.asarray(each[name], np.float64).reshape(*stacked, -1) for each in (actual, expected))
        assert (np.linalg.norm(got - wanted, axis=-1) <= tolerance * np.linalg.norm(wanted, axis=-1)).all(), name


def value_and_grads(function, *inputs, options=None):
    """The output, and the gradients for a fixed random cotangent."""

    def run(*inputs):
        out, backward = jax.vjp(function, *inputs)
        return out, backward(np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype))

    return jax.jit(run, compiler_options=options)(*inputs)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def temporary_bytes(function, *inputs):
    """What the compiled gradient of `function` needs beyond its inputs and outputs."""
    gradient = jax.grad(lambda *inputs: function(*inputs).sum(), argnums=range(len(inputs)))
    return jax.jit(gradient).lower(*inputs).compile().memory_analysis().temp_size_in_bytes
