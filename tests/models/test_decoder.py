import jax
import naive
import numpy as np
import pytest
from helpers import assert_close, hidden_states, normal, random_batch, random_weights, trainer_for

from llmtrain.models.kernels import choice
from llmtrain.models.layers.rope import embed_positions, softmax_scale
from llmtrain.presets.schema import RopeConfig, YarnConfig


@pytest.mark.parametrize("family", ["llama", "deepseek"])
def test_packed_documents_do_not_see_each_other(family, monkeypatch):
    monkeypatch.setattr(choice, "CPU_TILES", choice.Tiles(64, 64, loss=64, experts=16, experts_together=2))
    trainer = trainer_for(family)
    params, router = random_weights(trainer)
    hidden = jax.jit(lambda batch: hidden_states(trainer, params | router, batch))
    batch = random_batch([[150, 250], [2] * 200], 400)
    changed = np.stack([np.arange(400) < 150, np.arange(400) // 2 % 2 == 0])
    before = hidden(batch)
    after = hidden(batch._replace(inputs=np.where(changed, batch.inputs + 1, batch.inputs)))
    np.testing.assert_array_equal(after[~changed], before[~changed])
    assert (np.abs(after - before)[changed].max(-1) > 1e-3).all()


@pytest.mark.parametrize("yarn", [None, YarnConfig(), YarnConfig(factor=8, mscale_all_dim=0)])
def test_rope_is_exact_at_late_positions_in_bfloat16(yarn):
    rope, positions = RopeConfig(yarn=yarn), np.array([[0, 256, 257, 15_962]])
    x = normal((1, 4, 2, 64))[0].astype("bfloat16")
    turned = embed_positions(positions, 64, rope).rotate(x)
    assert turned.dtype == x.dtype
    assert_close(turned, naive.rotate(x.astype("float32"), positions, rope), 2**-8)


def test_yarn_sharpens_the_softmax_as_in_deepseek_v3():
    assert softmax_scale(192, RopeConfig(yarn=YarnConfig())) == pytest.approx(0.1352338)
