import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import sizes, trainer_for
from pretrained import invoke

from llmtrain.models.huggingface.reader import Reader
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import CheckpointConfig
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.saved import exporting
from llmtrain.trainer.store.checkpoints import Checkpoints
from llmtrain.trainer.store.record import write_record
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.weight_parts import read_parts

NAME = "moe_layers.mlp.gate_up"


@pytest.fixture
def saved():
    """A run's folder, with a checkpoint from a sharded mesh, and its trainer and weights."""
    trainer = trainer_for("deepseek", *sizes("expert=2 fsdp=2 model.layers=4 data.path=synthetic"), devices=4)
    rng = np.random.default_rng(0)
    state = jax.tree.map(
        lambda like: jax.device_put(rng.standard_normal(like.shape).astype(like.dtype), like.sharding),
        trainer.stored_shapes._replace(optimizer={}),
    )
    folder = RunFolder("run")
    folder.path.mkdir()
    write_record(folder, trainer.plan.record())
    with Checkpoints(folder, CheckpointConfig(keep=1), Hosts()) as checkpoints:
        checkpoints.save(1, state, {})
    return folder, trainer, state.params | state.router


def test_an_export_in_little_memory_holds_the_checkpoints_weights(saved, monkeypatch):
    _, trainer, weights = saved
    monkeypatch.setattr(exporting, "MEMORY_FRACTION", 0)
    invoke("export", "run", "--to", "model")
    wanted = trainer.stored_shapes.params | trainer.stored_shapes.router
    exported = Reader("model", trainer.config.model, trainer.weights).read(wanted)
    jax.tree.map(np.testing.assert_array_equal, exported, weights)


def test_blocks_follow_the_shards_keep_to_their_size_and_are_checked(saved):
    folder, _, weights = saved
    weight = np.asarray(weights[NAME])

    def blocks(experts):
        return list(read_parts(folder, 1, f"params.{NAME}", weight.shape, 2, experts * weight[0, 0].nbytes))

    for experts, first in ((100, (3, 4)), (8, (2, 4)), (3, (1, 3))):
        read = blocks(experts)
        assert read[0][1].shape[:2] == first and sum(block.size for _, block in read) == weight.size
        for (layer, expert), block in read:
            np.testing.assert_array_equal(block, weight[layer:, expert:][: len(block), : block.shape[1]])

    row = weight[-1, -1, -1, -1].tobytes()
    for path in filter(Path.is_file, folder.checkpoints.rglob("*")):
        path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    with pytest.raises(UserError, match="gate_up is damaged"):
        blocks(3)
    assert "gate_up is damaged" in invoke("export", "run", "--to", "model", code=2).stderr
    assert not Path("model").exists()
    shutil.rmtree(folder.checkpoints / "1")
    with pytest.raises(UserError, match="A job has removed"):
        blocks(3)
