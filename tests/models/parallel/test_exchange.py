import jax
import jax.numpy as jnp
import naive
import numpy as np
import pytest
from helpers import assert_close, normal, value_and_grads
from jax.sharding import Mesh, PartitionSpec

from llmtrain.models.kernels.all_to_all import padded_all_to_all, ragged_all_to_all
from llmtrain.models.kernels.choice import portable_kernels
from llmtrain.models.parallel.exchange import Exchange

TOKENS, EXPERTS = 64, 8
ROUTES = {
    "balanced": np.arange(2 * TOKENS).reshape(-1, 2) % EXPERTS,
    "random": np.argsort(np.random.default_rng(0).random((TOKENS, EXPERTS)))[:, :2],
    "all-to-one-device": np.tile([6, 7], (TOKENS, 1)),
    "all-to-one-expert": np.tile([3, EXPERTS], (TOKENS, 1)),
    "one-skewed-sender": np.where(np.arange(TOKENS)[:, None] < 16, [0, 1], [2, 5]),
    "mostly-padding": np.where(np.arange(TOKENS)[:, None] == 40, [0, 4], EXPERTS),
}


def as_documented(rows, out, starts, sent, landings, received, axis_name):
    """XLA:CPU has none, so this follows its documentation. Counts that disagree give NaN."""
    me, place = jax.lax.axis_index(axis_name), jnp.arange(len(out))
    for source, theirs in enumerate(zip(*jax.lax.all_gather((rows, starts, sent, landings), axis_name), strict=True)):
        start, count, landing = (x[me] for x in theirs[1:])
        lands = (landing <= place) & (place < landing + count)
        out = jnp.where(lands[:, None], theirs[0][place - landing + start], out)
        out = jnp.where(received[source] == count, out, jnp.nan)
    return out


def on_four_devices(local, send_rows):
    split = PartitionSpec("e")
    kernel = Exchange(local, send_rows, ("e",))
    return jax.shard_map(kernel, mesh=Mesh(jax.devices()[:4], "e"), in_specs=split, out_specs=split, check_vma=False)


@pytest.mark.parametrize("experts", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("send_rows", [padded_all_to_all, ragged_all_to_all])
def test_no_token_is_dropped_and_no_buffer_grows_under_skew(experts, send_rows, monkeypatch):
    monkeypatch.setattr(jax.lax, "ragged_all_to_all", as_documented)
    buffer_rows = set()

    def local(rows, *rest):
        buffer_rows.add(len(rows))
        return portable_kernels("cpu").experts(rows, *rest)

    inputs = normal((TOKENS, 8), experts.shape, (EXPERTS, 8, 2, 6), (EXPERTS, 6, 8))
    actual = value_and_grads(lambda x, *rest: on_four_devices(local, send_rows)(x, experts, *rest), *inputs)
    assert_close(actual, value_and_grads(lambda x, *rest: naive.routed_experts(x, experts, *rest), *inputs), 1e-5)
    assert buffer_rows == {40}  # a balanced load is 32 rows, and the worst 128
