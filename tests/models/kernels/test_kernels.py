import math
from functools import partial

import jax
import jax.numpy as jnp
import naive
import numpy as np
import pytest
from helpers import assert_close, normal, random_batch, temporary_bytes, value_and_grads
from hypothesis import given
from hypothesis import strategies as st

from llmtrain.models.kernels.cpu import cast, exp_as
from llmtrain.models.kernels.matmul import cpu_matmul, matmul
from llmtrain.models.kernels.portable.attention import attention as attention_over_spans
from llmtrain.models.kernels.portable.experts import tiled_experts
from llmtrain.models.kernels.portable.loss import cross_entropy_sum
from llmtrain.trainer.runtime.backend import CPU_OPTIONS

# "gpu" selects the code that accelerators run; here it runs on the CPU.
BOTH_PATHS = pytest.mark.parametrize("platform", ["cpu", "gpu"])
PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])


def attention(q, k, v, positions, scale, block, platform):
    index = jnp.broadcast_to(jnp.arange(q.shape[1]), positions.shape)
    return attention_over_spans(q, k, v, index - positions, index, scale, block, platform)


def as_compiled(platform, function, *inputs):
    return value_and_grads(function, *inputs, options=CPU_OPTIONS if platform == "cpu" else None)


def in_precision(dtype, function):
    return lambda x, *rest: function(x.astype(dtype), *rest).astype("float32")


@BOTH_PATHS
@PRECISIONS
@pytest.mark.parametrize("shapes", [((2, 5, 8), (8, 12)), ((1, 1, 12), (12, 8)), ((7, 1), (1, 3))])
def test_matmul(platform, dtype, tolerance, shapes):
    ours = in_precision(dtype, cpu_matmul if platform == "cpu" else matmul)
    inputs = normal(*shapes)
    assert_close(as_compiled(platform, ours, *inputs), value_and_grads(jnp.matmul, *inputs), tolerance)


@PRECISIONS
@pytest.mark.parametrize(
    ("documents", "heads", "kv_heads", "value_dim", "block"),
    [
        ([[32], [32]], 4, 2, 8, 8),
        ([[5, 20, 12], [30]], 4, 1, 8, 8),  # a length that the block does not divide, and padding
        ([[17, 15], [16, 16]], 2, 2, 12, 8),  # early key blocks are skipped; MLA's unequal sizes
        ([[3, 4]], 1, 1, 8, 64),
        ([[1, 3]], 1, 1, 8, 1),
    ],
)
def test_attention(dtype, tolerance, documents, heads, kv_heads, value_dim, block):
    batch, length = len(documents), sum(documents[0])
    positions = random_batch(documents, length).positions
    inputs = normal((batch, length, heads, 8), (batch, length, kv_heads, 8), (batch, length, kv_heads, value_dim))

    def ours(*qkv):
        return attention(*(x.astype(dtype) for x in qkv), positions, 0.3, block, "cpu").astype("float32")

    expected = value_and_grads(partial(naive.attention, positions=positions, scale=0.3), *inputs)
    assert_close(as_compiled("cpu", ours, *inputs), expected, tolerance)


_packed_attention = jax.jit(partial(attention, scale=2.0, block=8, platform="cpu"))


@given(st.lists(st.sets(st.integers(1, 39)), min_size=2, max_size=2))
def test_attention_over_any_packing(cuts):
    positions = random_batch([np.diff([0, *sorted(row), 40]) for row in cuts], 40).positions
    q, k, v = normal((2, 40, 2, 4), (2, 40, 1, 4), (2, 40, 1, 4))
    assert_close(_packed_attention(q, k, v, positions), naive.attention(q, k, v, positions, 2.0), 1e-5)


def test_attention_memory_is_linear_in_length():
    def needs(length):
        x = jax.ShapeDtypeStruct((1, length, 1, 16), "float32")
        return temporary_bytes(lambda *qkv: attention(*qkv, jnp.arange(length)[None], 1.0, 128, "cpu"), x, x, x)

    assert needs(16384) < 4.2 * needs(4096) < 4096 * 4096


@BOTH_PATHS
@PRECISIONS
@pytest.mark.parametrize("chunk", [1, 7, 100])
def test_loss(platform, dtype, tolerance, chunk):
    batch = random_batch([[4, 7], [3], []], 11)
    inputs = normal((3, 11, 8), (8, 258))

    def ours(hidden, output):
        inputs = hidden.astype(dtype), output.astype(dtype), batch.targets, batch.real
        return cross_entropy_sum(*inputs, chunk=chunk, platform=platform).total

    expected = value_and_grads(partial(naive.cross_entropy_sum, targets=batch.targets, scored=batch.real), *inputs)
    assert_close(as_compiled(platform, ours, *inputs), expected, tolerance)
    assert_close(jax.jit(ours)(*inputs), expected[0], tolerance)


def test_loss_never_holds_all_logits():
    targets = np.zeros(8192, np.int32)
    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((8192, 16), (16, 4096)))
    needs = temporary_bytes(
        lambda *inputs: cross_entropy_sum(*inputs, targets, targets == 0, chunk=128, platform="cpu").total, *shapes
    )
    assert needs < 8192 * 4096 * 4 / 16


@BOTH_PATHS
@PRECISIONS
@pytest.mark.parametrize(
    "experts",
    [
        np.repeat([[0], [2]], 8, axis=0),  # loads of 8, 0, 8, 0, 0, ...
        np.full((40, 1), 3),
        np.argsort(np.random.default_rng(0).random((97, 16)))[:, :2],
        np.array([[1, 0], [16, 16], [15, 1], [16, 16]]),  # 16 marks padding
    ],
    ids=["gaps", "all-to-one", "top-2", "padding"],
)
def test_routed_experts(platform, dtype, tolerance, experts):
    inputs = normal((len(experts), 8), experts.shape, (16, 8, 2, 6), (16, 6, 8))
    ours = in_precision(dtype, lambda x, *rest: tiled_experts(x, experts, *rest, 8, 4, platform))
    expected = value_and_grads(lambda x, *rest: naive.routed_experts(x, experts, *rest), *inputs)
    assert_close(as_compiled(platform, ours, *inputs), expected, tolerance)


_tiled = jax.jit(partial(tiled_experts, tile=4, together=2, platform="cpu"))


@pytest.mark.parametrize("count", [5, 8], ids=["one-at-a-time", "in-pairs"])
@given(data=st.data())
def test_experts_for_any_routing(count, data):
    experts = np.reshape(data.draw(st.lists(st.integers(0, count), min_size=30, max_size=30)), (15, 2))
    x, *rest = normal((15, 3), experts.shape, (count, 3, 2, 2), (count, 2, 3))
    np.testing.assert_allclose(_tiled(x, experts, *rest), naive.routed_experts(x, experts, *rest), atol=1e-5)


def test_padding_never_reaches_the_experts_gradients():
    experts = np.array([[1, 0], [3, 1], [2, 0], [8, 8]])
    x, *rest = normal((4, 3), experts.shape, (8, 3, 2, 2), (8, 2, 3))
    clean = value_and_grads(lambda x, *rest: _tiled(x, experts, *rest), x, *rest)
    x[-1] = np.nan
    assert_close(value_and_grads(lambda x, *rest: _tiled(x, experts, *rest), x, *rest), clean, 0)


def test_expert_products_follow_the_tokens_not_the_experts(monkeypatch):
    from llmtrain.models.kernels.portable import experts as module

    multiplied, contract = [], module.contract

    def counting(equation, left, right):
        jax.debug.callback(lambda: multiplied.append(math.prod(left.shape[:-1])))
        return contract(equation, left, right)

    monkeypatch.setattr(module, "contract", counting)
    for count in (4, 64):
        multiplied.clear()
        experts = np.random.default_rng(0).integers(count, size=(2048, 1))
        x, *rest = map(jnp.asarray, normal((2048, 4), experts.shape, (count, 4, 2, 4), (count, 4, 4)))
        tiled_experts(x, experts, *rest, 128, 4, "cpu").block_until_ready()
        jax.effects_barrier()
        assert 2048 <= sum(multiplied) / 2 < 2 * 2048


def test_casting_by_integers_is_the_usual_conversion():
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    x = jnp.asarray((np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | low).view(np.float32))
    np.testing.assert_array_equal(*(y.astype("float32") for y in (cast(x, jnp.bfloat16, "cpu"), x.astype("bfloat16"))))


def test_the_quick_exponential_is_within_bfloat16s_rounding():
    x = np.linspace(-80, 1, 100_001, dtype=np.float32)
    ratio = np.asarray(exp_as(x, jnp.bfloat16, "cpu"), np.float64) / np.exp(x.astype(np.float64))
    assert np.abs(ratio - 1).max() < 1.03 * 2**-8
    assert abs(ratio.mean() - 1) < 2e-5
    assert exp_as(jnp.array([0, -1e30, -jnp.inf]), jnp.bfloat16, "cpu").tolist() == [1, 0, 0]
