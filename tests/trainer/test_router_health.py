"""Each layer's expert load in the metrics."""

import jax
import jax.numpy as jnp
import naive
import numpy as np
import pytest
from helpers import RAGGED, on_mesh, random_weights, sizes, trainer_for

from llmtrain.trainer.metrics import fetch_metrics, router_health


@pytest.mark.parametrize(("mesh", "devices"), [("", 1), ("stage=2 expert=2 pipeline.repeats=1", 4)])
def test_each_layers_load_and_dead_experts_are_the_naive_models(mesh, devices):
    """In the pipeline, three layers with experts leave one of four slots empty."""
    trainer = trainer_for("deepseek", "model.layers=4", "model.moe.experts=32", *sizes(mesh), devices=devices)
    params, router = random_weights(trainer)
    loads = np.array(jax.jit(lambda weights: naive.losses(weights, RAGGED, trainer.config.model)[2])(params | router))
    busiest, dead = loads.max(-1) / loads.mean(-1), (loads == 0).sum(-1)
    assert dead.any() and len(set(busiest)) == 3

    params, router = on_mesh(trainer, (params, router))
    state = trainer.new_state()._replace(params=params, router=router)
    metrics = fetch_metrics(trainer.compile_step()(state, trainer.place(RAGGED))[1], trainer.config.model)
    expected = {"max_expert_load": busiest.max(), "dead_experts": dead.max()}
    for layer in (1, 2, 3):
        expected |= {f"max_expert_load/{layer}": busiest[layer - 1], f"dead_experts/{layer}": dead[layer - 1]}
    assert {name: value for name, value in metrics.items() if "expert" in name} == pytest.approx(expected, abs=1e-3)


def test_the_load_is_right_when_a_steps_choices_pass_int32():
    load = jnp.array([[2**30, 2**30, 2**30, 0]], jnp.int32)
    (busiest,), (dead,) = router_health([load]).values()
    assert (busiest.item(), dead.item()) == pytest.approx((4 / 3, 1))
