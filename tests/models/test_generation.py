from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import assert_close, hidden_states, random_weights, sizes, trainer_for

from llmtrain.data.packing import pack
from llmtrain.models import generation
from llmtrain.models.generation import Generator
from llmtrain.models.kernels.choice import portable_kernels
from llmtrain.models.sampling import Sampling
from llmtrain.presets.errors import UserError

IDS = np.random.default_rng(0).integers(0, 258, 25)


def one_token(generator, kind):
    x, positions, real = generator.embed(generator.outer["embedding"], IDS[None, :1], 0, 1)
    return x, positions[kind.name], real


def generator_for(trainer, weights):
    return Generator(trainer.decoder, trainer.compute, lambda name, like: jax.device_put(weights[name], like.sharding))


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
    expected = jax.jit(lambda: hidden_states(alone, weights, batch))()[0, 18:] @ weights["output"]

    generator = generator_for(trainer_for(family, *sizes(mesh), devices=devices), weights)
    caches, first = generator.start(IDS[:19].tolist(), 5)
    later = [generator.feed(caches, IDS[None, at : at + 1], at) for at in range(19, 24)]
    assert_close(np.array([first, *later]), expected, 1e-5)

    kind, program, layer = generator.layers[-1]
    assert program._cache_size() == 2  # one for the prompt's chunks, and one for a token
    lowered = program.lower(layer, caches[-1], *one_token(generator, kind))
    assert "all_gather" not in lowered.as_text()  # weights are gathered by hand or not at all
    held = sum(each.addressable_shards[0].data.nbytes for each in jax.tree.leaves(caches[-1]))
    assert lowered.compile().memory_analysis().alias_size_in_bytes == held


def test_on_a_gpu_weights_are_cast_once_and_not_for_each_token():
    trainer = trainer_for("llama", "train.dtype=bfloat16")
    trainer.compute = replace(trainer.compute, platform="gpu", kernels=portable_kernels("gpu"))
    generator = generator_for(trainer, random_weights(trainer)[0])
    kind, program, layer = generator.layers[0]
    traced = program.trace(layer, generator.new_cache(kind.attention, 256), *one_token(generator, kind))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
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
