"""The oracle: the same models written the plain way, sharing no code with the product."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def attention(q, k, v, positions, scale, window=None):
    repeat = q.shape[2] // k.shape[2]
    k, v = jnp.repeat(k, repeat, 2), jnp.repeat(v, repeat, 2)
    document = jnp.cumsum(positions == 0, 1)
    mask = (document[:, :, None] == document[:, None, :]) & jnp.tri(q.shape[1], dtype=bool)
    if window:
        mask &= ~jnp.tri(q.shape[1], k=-window, dtype=bool)
    scores = jnp.where(mask[:, None], jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def cross_entropy_sum(hidden, output, targets, scored):
    log_probabilities = jax.nn.log_softmax(hidden @ output)
    return -(jnp.take_along_axis(log_probabilities, targets[..., None], -1)[..., 0] * scored).sum()


def routed_experts(x, experts, gates, gate_up, down):
    """Every token goes through every expert; most results are multiplied by zero."""
    hidden = jnp.einsum("...d,edgf->...egf", x, gate_up)
    outputs = jnp.einsum("...ef,efd->...ed", jax.nn.silu(hidden[..., 0, :]) * hidden[..., 1, :], down)
    return (outputs * (jax.nn.one_hot(experts, len(down)) * gates[..., None]).sum(-2)[..., None]).sum(-2)


def choose_experts(biased, moe):
    def rank(values):
        return jnp.argsort(jnp.argsort(-values, -1), -1)

    by_group = biased.reshape(*biased.shape[:-1], moe.groups, -1)
    allowed = rank(jnp.sort(by_group, -1)[..., -2:].sum(-1)) < moe.top_groups
    biased = jnp.where(jnp.repeat(allowed, moe.experts // moe.groups, -1), biased, -1e9)
    return jnp.argsort(-biased, -1)[..., : moe.top_k]


def frequencies_and_scales(size, rope):
    """The pairs' frequencies, the factor on cos and sin, and the factor on the softmax scale."""
    frequencies = [rope.theta ** (-2 * pair / size) for pair in range(size // 2)]
    if not (yarn := rope.yarn):
        return np.array(frequencies), 1, 1
    low, high = (
        size * math.log(yarn.original_length / (turns * 2 * math.pi)) / (2 * math.log(rope.theta))
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    stretched = np.interp(
        range(size // 2), [max(math.floor(low), 0), min(math.ceil(high), size - 1)], [1, 1 / yarn.factor]
    )
    rotary, overall = (0.1 * scale * math.log(yarn.factor) + 1 for scale in (yarn.mscale, yarn.mscale_all_dim))
    return frequencies * stretched, rotary / overall, overall**2


def rotate(x, positions, rope):
    half = x.shape[-1] // 2
    frequencies, amplitude, _ = frequencies_and_scales(x.shape[-1], rope)
    turned = (x[..., :half] + 1j * x[..., half:]) * amplitude * jnp.exp(1j * positions[..., None, None] * frequencies)
    return jnp.concatenate([turned.real, turned.imag], -1)


def norm(x, scale, config):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps) * scale


def mlp(x, w, name):
    return (jax.nn.silu(x @ w[f"{name}.gate.weight"]) * (x @ w[f"{name}.up.weight"])) @ w[f"{name}.down.weight"]


def attention_layer(x, w, positions, config, window=None):
    def heads(values, count):
        return values.reshape(*values.shape[:2], count, -1)

    if mla := config.mla:
        size = config.head_size
        q = norm(x @ w["attention.query_down.weight"], w["attention.query_norm.scale"], config)
        q = heads(q @ w["attention.query_up.weight"], config.heads)
        q = jnp.concatenate([q[..., :size], rotate(q[..., size:], positions, config.rope)], -1)
        compressed = x @ w["attention.kv_down.weight"]
        kv = norm(compressed[..., : mla.kv_rank], w["attention.kv_norm.scale"], config)
        kv = heads(kv @ w["attention.kv_up.weight"], config.heads)
        shared = rotate(compressed[:, :, None, mla.kv_rank :], positions, config.rope)
        k, v = jnp.concatenate([kv[..., :size], jnp.repeat(shared, config.heads, 2)], -1), kv[..., size:]
    else:
        q = rotate(heads(x @ w["attention.query.weight"], config.heads), positions, config.rope)
        k = rotate(heads(x @ w["attention.key.weight"], config.key_heads), positions, config.rope)
        v = heads(x @ w["attention.value.weight"], config.key_heads)
    scale = frequencies_and_scales(config.rotary_size, config.rope)[2] * q.shape[-1] ** -0.5
    return attention(q, k, v, positions, scale, window).reshape(*x.shape[:2], -1) @ w["attention.out.weight"]


def moe_layer(x, w, real, moe):
    """The output, each expert's load, and equations 17 to 20 of the DeepSeek-V3 report weighted by tokens."""
    scores = getattr(jax.nn, moe.scoring)(x @ w["mlp.router.weight"])
    experts = choose_experts(scores + w.get("mlp.router.bias", 0), moe)
    gates = jnp.take_along_axis(scores, experts, -1)
    out = routed_experts(
        x, experts, gates / gates.sum(-1, keepdims=True) * moe.routed_scale, w["mlp.gate_up"], w["mlp.down"]
    )
    counts = (jax.nn.one_hot(experts, moe.experts).sum(2) * real[..., None]).sum(1)
    tokens = real.sum(1)
    f = moe.experts / moe.top_k * counts / jnp.maximum(tokens, 1)[:, None]
    p = (scores / scores.sum(-1, keepdims=True) * real[..., None]).sum(1) / jnp.maximum(tokens, 1)[:, None]
    balance = moe.balance_weight * ((f * p).sum(-1) * tokens).sum()
    return out + (mlp(x, w, "mlp.shared") if moe.shared_experts else 0), counts.sum(0), balance


def forward(weights, batch, config, order=None):
    """The logits, the mean balance loss, and the expert loads of each MoE layer.

    `order` lists each layer as its stack, its index there and its sliding window.
    """
    x, loads, balance = weights["embedding"][batch.inputs], [], 0.0
    dense = config.moe.dense_layers if config.moe else config.layers
    usual = [("dense_layers", n, None) if n < dense else ("moe_layers", n - dense, None) for n in range(config.layers)]
    for stack, index, window in order or usual:
        w = {name.removeprefix(f"{stack}."): value[index] for name, value in weights.items() if name.startswith(stack)}
        x = x + attention_layer(norm(x, w["attention_norm.scale"], config), w, batch.positions, config, window)
        normed = norm(x, w["mlp_norm.scale"], config)
        if stack == "dense_layers":
            x = x + mlp(normed, w, "mlp")
        else:
            out, load, layer_balance = moe_layer(normed, w, batch.real, config.moe)
            x, loads, balance = x + out, [*loads, load], balance + layer_balance
    output = weights["embedding"].T if config.tie_embeddings else weights["output"]
    return norm(x, weights["final_norm.scale"], config) @ output, balance / batch.real.sum(), jnp.array(loads)


def mean_cross_entropy(logits, batch):
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), batch.targets[..., None], -1)[..., 0]
    return -(picked * batch.scored).sum() / batch.scored.sum()


def losses(weights, batch, config):
    """Mean cross-entropy, mean balance loss, and the expert loads of each MoE layer."""
    logits, balance, loads = forward(weights, batch, config)
    return mean_cross_entropy(logits, batch), balance, loads
