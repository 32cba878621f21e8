from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import assert_close, random_weights, sizes, trainer_for

from llmtrain.data.packing import pack
from llmtrain.models import generation
from llmtrain.models.generation import Generator, Sampling
from llmtrain.models.weights import with_values
from llmtrain.presets.errors import UserError

IDS = np.random.default_rng(0).integers(0, 258, 25)


def generator_for(trainer, weights):
    return Generator(trainer.model, trainer.compute, lambda name, like: jax.device_put(weights[name], like.sharding))


@pytest.mark.parametrize(
    ("family", "devices", "mesh"),
    [
        ("llama", 16, "data=2 context=2 tensor=4"),
        ("deepseek", 16, "custom_mesh_and_rule=ds3-large-pp stage=2 fsdp=2 expert=2 tensor=2"),
    ],
)
def test_the_cache_gives_the_logits_of_a_whole_pass_on_any_mesh(family, devices, mesh, monkeypatch):
    monkeypatch.setattr(generation, "PROMPT_CHUNK", 8)
    alone = trainer_for(family)
    params, router = random_weights(alone)
    weights, batch = params | router, pack([[IDS]], 24)
    whole = jax.jit(lambda: with_values(alone.model, weights)(batch.inputs, batch.positions, batch.real, alone.compute))
    expected = whole()[0][0, 18:] @ weights["output"]

    generator = generator_for(trainer_for(family, *sizes(mesh), devices=devices), weights)
    caches, first = generator.start(IDS[:19].tolist(), 5)
    later = [generator.feed(caches, IDS[None, at : at + 1], at) for at in range(19, 24)]
    assert_close(np.array([first, *later]), expected, 1e-5)

    program, layer = generator.layers[-1]
    assert program._cache_size() == 2  # one for the prompt's chunks, and one for a token
    inputs = generator._enter(generator.outer["embedding"], IDS[None, :1], 0, 1)
    lowered = program.lower(layer, caches[-1], *inputs)
    assert "all_gather" not in lowered.as_text()  # weights are gathered by hand or not at all
    held = sum(each.addressable_shards[0].data.nbytes for each in jax.tree.leaves(caches[-1]))
    assert lowered.compile().memory_analysis().alias_size_in_bytes == held


def test_on_a_gpu_weights_are_narrowed_once_and_not_for_each_token():
    trainer = trainer_for("llama", "train.dtype=bfloat16")
    trainer.compute = replace(trainer.compute, platform="gpu")
    generator = generator_for(trainer, random_weights(trainer)[0])
    program, layer = generator.layers[0]
    inputs = generator._enter(generator.outer["embedding"], IDS[None, :1], 0, 1)
    text = program.trace(layer, generator._new_caches(256)[0], *inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert "32x48xbf16" in text and "1x2x256x8xbf16" in text
    assert "32x48xf32" not in text and "256x8xf32" not in text
    with pytest.raises(UserError, match="id 320, outside"):
        generator.start([1, 320], 1)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [0, 1, 0, 0]),
        (Sampling(1e-40), [0, 1, 0, 0]),
        (Sampling(1.0), [1, 4, 2, 3]),
        (Sampling(0.5, top_k=9), [1, 16, 4, 9]),
        (Sampling(1.0, top_k=2), [0, 4, 0, 3]),
        (Sampling(1.0, top_p=0.75), [0, 4, 2, 3]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(sampling, weights):
    logits, expected = jax.numpy.log(np.array([1.0, 4, 2, 3])), np.array(weights) / sum(weights)
    drawn = jax.jit(jax.vmap(lambda step: sampling.choose(logits, step)))(np.arange(20_000))
    shares = np.bincount(drawn, minlength=4) / len(drawn)
    np.testing.assert_allclose(shares, expected, atol=0.01)
    assert not shares[expected == 0].any()
