"""Small states for tests of checkpoints, and one pass through a checkpoint's life that any folder must allow."""

import jax
import numpy as np
from hypothesis import strategies

from llmtrain.presets.schema import CheckpointConfig
from llmtrain.trainer.step import TrainState
from llmtrain.trainer.store.checkpoints import Checkpoints, read_weights, restore
from llmtrain.trainer.store.weight_parts import read_parts

SHAPE = (4, 6, 128)
ODD_PARTS = [
    "[v2]",
    "[",
    "]",
    "[!a]",
    "*",
    "**",
    "?",
    "#",
    "%",
    "%20",
    "%2F",
    "{a,b}",
    " ",
    "é",
    "模型",
    "🙂",
    "'",
    '"',
]
ODD_PARTS += ["\\", "|", "+", "&", ";", "$HOME", "~", "gs:", ".orbax-checkpoint-tmp", ".__lock", "a", "7"]


def odd_names(*more):
    return strategies.lists(strategies.sampled_from([*ODD_PARTS, *more]), min_size=1, max_size=6).map("".join)


def weight_at(step, shape=SHAPE):
    return np.random.default_rng(step).standard_normal(shape, np.float32)


def state_at(step, spec=("a",), shape=SHAPE):
    """On a mesh of two by whatever is left of at most four devices."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, -1)), ("a", "b"))

    def placed(values, *spec):
        return jax.make_array_from_callback(values.shape, jax.NamedSharding(mesh, jax.P(*spec)), values.__getitem__)

    zeros = placed(np.zeros((2, 512), np.float32))  # which a store might take for a chunk that it need not write
    return TrainState(placed(np.array(step, np.int32)), {"w": placed(weight_at(step, shape), *spec)}, {}, {"mu": zeros})


def assert_holds(array, values):
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, values[shard.index])


def save_prune_and_read(folder, hosts):
    with Checkpoints(folder, CheckpointConfig(keep=2), hosts) as checkpoints:
        for step in (1, 2, 3):
            checkpoints.save(step, state_at(step), {"row": step})
            checkpoints.accept()
        checkpoints.save(4, state_at(4), {})
        assert checkpoints.reject() == 3
    assert sorted(name.partition("-")[0] for name in folder.names_in(folder.checkpoints)) == ["2", "3", "4.diverged"]

    restored = restore(folder, state_at(0, (None, "a")), hosts)
    assert restored.position == {"row": 3} and restored.state.step == 3
    assert_holds(restored.state.params["w"], weight_at(3))
    assert_holds(read_weights(folder, {"params.w": state_at(0).params["w"]}, 2, hosts)["params.w"], weight_at(2))
    blocks = [block for _, block in read_parts(folder, 3, "params.w", SHAPE, 1, 1)]
    np.testing.assert_array_equal(np.concatenate(blocks), weight_at(3))
