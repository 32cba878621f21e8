"""A pattern of several kinds of layer. No preset has one, so these tests describe it themselves."""

import sys

import jax
import naive
import numpy as np
import pytest
from helpers import RAGGED, assert_close, on_mesh, random_weights, sizes, trainer_for

from llmtrain.data.packing import pack
from llmtrain.models import pattern
from llmtrain.models.generation import Generator
from llmtrain.models.pattern import AttentionKind, LayerKind, Stack
from llmtrain.trainer.plan.flops import flops_per_token
from llmtrain.trainer.planner.costs import device_costs
from llmtrain.trainer.planner.memory import device_work

WINDOW = 3
JOB = "model.layers=6", "model.moe.experts=4", "model.moe.width=16", "model.moe.dense_layers=3"


class Windowed(AttentionKind):
    def first_visible_key(self, query, document_start):
        return jax.numpy.maximum(document_start, query - WINDOW + 1)


@pytest.fixture(autouse=True)
def alternating_layers(monkeypatch):
    """Even layers are dense and have a sliding window. Odd ones have experts."""
    usual = pattern.stacks_of

    def stacks_of(model):
        attention = usual(model)[0].pattern[0].attention
        dense = LayerKind("dense_layers", range(0, 6, 2), Windowed(**vars(attention)), None)
        return [Stack("pairs", (dense, LayerKind("moe_layers", range(1, 6, 2), attention, model.moe)))]

    for name, module in list(sys.modules.items()):
        if name.startswith("llmtrain.") and getattr(module, "stacks_of", None) is usual:
            monkeypatch.setattr(module, "stacks_of", stacks_of)


def naive_logits(weights, batch, model):
    order = [layer for index in range(3) for layer in (("dense_layers", index, WINDOW), ("moe_layers", index, None))]
    return naive.forward(weights, batch, model, order)


@pytest.mark.parametrize(("mesh", "devices"), [("", 1), ("stage=2 context=2", 4)])
def test_a_pattern_is_scanned_and_pipelined_like_the_naive_model(mesh, devices):
    trainer = trainer_for("llama", *JOB, *sizes(mesh), devices=devices)
    params, router = random_weights(trainer)

    def expected(params):
        logits, balance, _ = naive_logits(params | router, RAGGED, trainer.config.model)
        return naive.mean_cross_entropy(logits, RAGGED) + balance

    grads, _ = jax.jit(trainer.gradients)(*on_mesh(trainer, (params, router)), trainer.place(RAGGED))
    jax.block_until_ready(grads)
    assert_close(jax.jit(trainer.placement.to_stored)(grads), jax.jit(jax.grad(expected))(params), 1e-4)


def test_generation_and_the_planner_follow_the_pattern():
    trainer = trainer_for("llama", *JOB)
    params, router = random_weights(trainer)
    weights, ids = params | router, np.arange(10, 20)
    generator = Generator(trainer.decoder, trainer.compute, lambda name, _: weights[name])
    caches, first = generator.start(ids[:8].tolist(), 2)
    expected, _, _ = naive_logits(weights, pack([[ids]], 9), trainer.config.model)
    assert_close(np.array([first, generator.feed(caches, ids[None, 8:9], 8)]), expected[0, 7:], 1e-5)

    costs, work = device_costs(trainer.config, trainer.plan.layout, trainer.weights), device_work(trainer.config, None)
    forward = sum(work[part].runs * (c.flops + c.expert_flops + c.attention_flops) for part, c in costs.items())
    assert 3 * forward / 24 == pytest.approx(flops_per_token(trainer.config.model, trainer.weights, 24))
