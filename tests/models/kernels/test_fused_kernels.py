"""The accelerators' kernels against the naive versions: on the device if there is one, else in Pallas's interpreter."""

from functools import partial

import jax
import jax.numpy as jnp
import naive
import numpy as np
import pytest
from helpers import assert_close, normal, random_batch, value_and_grads
from jax.experimental import pallas

from llmtrain.models.kernels.choice import fused_kernels
from llmtrain.models.kernels.interface import AttentionMask
from llmtrain.models.parallel.context import zigzag_order

HERE = jax.default_backend()
# The kernels are for bfloat16, but only float32 shows a small slip.
DTYPE, TOLERANCE = ("float32", 1e-5) if HERE == "cpu" else ("bfloat16", 2e-2)


@pytest.fixture(params=["gpu", "tpu"] if HERE == "cpu" else [HERE])
def kernels(request, monkeypatch):
    if HERE == "cpu":
        call = pallas.pallas_call
        monkeypatch.setattr(
            pallas, "pallas_call", lambda *args, **options: call(*args, **options | {"interpret": True})
        )
    return fused_kernels(request.param)


def to_compute_dtype(function):
    return lambda *inputs: function(*(x.astype(DTYPE) for x in inputs)).astype("float32")


def whole_documents(index_in_row, index_in_document):
    start = index_in_row - index_in_document
    return AttentionMask(start, index_in_row, start)


def exactly(function, *inputs):
    with jax.default_matmul_precision("highest"):
        return value_and_grads(function, *inputs)


def rounded(*shapes):
    return [x.astype(DTYPE).astype("float32") for x in normal(*shapes)]


@pytest.mark.parametrize(
    ("documents", "heads", "kv_heads", "key_size", "value_size", "shards"),
    [
        ([[512], [130, 300, 60]], 4, 2, 64, 64, 1),  # whole blocks, skipped blocks and padding
        ([[2] * 200, [1, 399]], 2, 2, 192, 128, 1),  # MLA's sizes, at a length that no block divides
        ([[5, 20, 12]], 3, 1, 24, 10, 1),
        ([[100, 540]], 2, 1, 32, 32, 2),  # one device's queries under context parallelism
    ],
)
def test_attention(kernels, documents, heads, kv_heads, key_size, value_size, shards):
    batch, length, scale = len(documents), sum(documents[0]), key_size**-0.5
    positions = random_batch(documents, length).positions
    mine = zigzag_order(length, shards)[: length // shards]
    last = jnp.broadcast_to(mine, (batch, len(mine)))
    run = length if shards == 1 else len(mine) // 2
    inputs = rounded(*((batch, length, *x) for x in ((heads, key_size), (kv_heads, key_size), (kv_heads, value_size))))

    def ours(q, k, v):
        return kernels.attention(q[:, mine], k, v, whole_documents(last, positions[:, mine]), scale, run)

    expected = exactly(lambda *qkv: naive.attention(*qkv, positions, scale)[:, mine], *inputs)
    assert_close(value_and_grads(to_compute_dtype(ours), *inputs), expected, TOLERANCE)


def test_a_mask_that_is_narrower_than_the_documents_is_kept(kernels):
    positions, index = random_batch([[100, 156]], 256).positions, np.arange(256)[None]
    earlier_keys, inputs = np.minimum(positions, 40), rounded(*[(1, 256, 1, 16)] * 3)
    mask = AttentionMask(index - earlier_keys, index, index - positions)
    ours = to_compute_dtype(lambda *qkv: kernels.attention(*qkv, mask, 0.25, 256))
    expected = exactly(lambda *qkv: naive.attention(*qkv, positions, 0.25, window=41), *inputs)
    assert_close(value_and_grads(ours, *inputs), expected, TOLERANCE)


def test_packed_documents_do_not_see_each_other(kernels):
    positions = random_batch([[150, 250], [2] * 200], 400).positions
    last = np.tile(np.arange(400), (2, 1))
    changed = np.stack([last[0] < 150, last[0] // 2 % 2 == 0])
    attend = jax.jit(to_compute_dtype(lambda x: kernels.attention(x, x, x, whole_documents(last, positions), 0.2, 400)))
    (x,) = normal((2, 400, 1, 16))
    before, after = attend(x), attend(x + 3 * changed[..., None, None])
    np.testing.assert_array_equal(after[~changed], before[~changed])
    assert (np.abs(after - before)[changed] > 0.1).any(-1).all()


@pytest.mark.parametrize(
    ("experts", "width", "hidden"),
    [
        (np.repeat([[0], [2]], 8, axis=0), 8, 6),
        (np.array([[3, 1]]), 32, 32),
        (np.full((300, 1), 3), 64, 32),
        (np.argsort(np.random.default_rng(0).random((333, 5)))[:, :2], 384, 256),  # 4 marks padding
    ],
    ids=["gaps", "one-token", "all-to-one", "top-2-with-padding"],
)
def test_experts(kernels, experts, width, hidden):
    inputs = rounded((len(experts), width), experts.shape, (4, width, 2, hidden), (4, hidden, width))

    def scaled(function, x, gates, gate_up, down):
        return function(x, experts, gates, gate_up / 16, down)

    actual = value_and_grads(to_compute_dtype(partial(scaled, kernels.experts)), *inputs)
    assert_close(actual, exactly(partial(scaled, naive.routed_experts), *inputs), TOLERANCE)
