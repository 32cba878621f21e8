"""Grouped-query attention (Llama) and multi-head latent attention (DeepSeek)."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array

from llmtrain.models.compute import Compute
from llmtrain.models.kernels.attention import attention
from llmtrain.models.layers import Linear, RMSNorm
from llmtrain.models.rope import Positions, softmax_scale
from llmtrain.models.weights import Weights
from llmtrain.presets.schema import MlaConfig, ModelConfig

# Queries and keys share one name for their heads, so that a device holds the keys that its queries need.
HEADS = ("activation_batch", None, "activation_heads", None)


def _attend(q: Array, k: Array, v: Array, positions: Positions, scale: float, compute: Compute) -> Array:
    kernel = partial(attention, scale=scale, block=compute.tiles.attention, platform=compute.platform)
    out = compute.on_shards(kernel, HEADS, (q, HEADS), (k, HEADS), (v, HEADS), (positions.in_document, HEADS[:2]))
    return out.reshape(*out.shape[:2], -1)


def _split_heads(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, -1)


class GroupedQueryAttention(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.heads, self.kv_heads = config.heads, config.key_heads
        self.scale = softmax_scale(config.head_size, config.rope)
        width, size = config.width, config.head_size
        self.query = Linear(weights, (width, self.heads * size), ("embed", "q_heads"))
        self.key = Linear(weights, (width, self.kv_heads * size), ("embed", "kv_heads"))
        self.value = Linear(weights, (width, self.kv_heads * size), ("embed", "kv_heads"))
        self.out = Linear(weights, (self.heads * size, width), ("heads", "embed"))

    def __call__(self, x: Array, positions: Positions, compute: Compute) -> Array:
        q = positions.rotate(_split_heads(self.query(x, compute), self.heads))
        k = positions.rotate(_split_heads(self.key(x, compute), self.kv_heads))
        v = _split_heads(self.value(x, compute), self.kv_heads)
        return self.out(_attend(q, k, v, positions, self.scale, compute), compute)


class LatentAttention(nnx.Module):
    """Queries, keys and values pass through low-rank bottlenecks; all heads share the rotary part of the key."""

    def __init__(self, weights: Weights, config: ModelConfig, mla: MlaConfig) -> None:
        self.heads, self.head_size, self.kv_rank = config.heads, config.head_size, mla.kv_rank
        key_size = self.head_size + mla.rope_dim
        self.scale = softmax_scale(key_size, config.rope)
        self.query_down = Linear(weights, (config.width, mla.q_rank), ("embed", "q_lora"))
        self.query_norm = RMSNorm(weights, mla.q_rank, config.norm_eps)
        self.query_up = Linear(weights, (mla.q_rank, self.heads * key_size), ("q_lora", "q_heads"))
        self.kv_down = Linear(weights, (config.width, mla.kv_rank + mla.rope_dim), ("embed", "kv_lora"))
        self.kv_norm = RMSNorm(weights, mla.kv_rank, config.norm_eps)
        kv_size = self.heads * (self.head_size + mla.value_dim)
        self.kv_up = Linear(weights, (mla.kv_rank, kv_size), ("kv_lora", "kv_heads"))
        self.out = Linear(weights, (self.heads * mla.value_dim, config.width), ("heads", "embed"))

    def __call__(self, x: Array, positions: Positions, compute: Compute) -> Array:
        q = self.query_up(self.query_norm(self.query_down(x, compute)), compute)
        q_plain, q_rotary = jnp.split(_split_heads(q, self.heads), [self.head_size], axis=-1)
        latent, k_rotary = jnp.split(self.kv_down(x, compute), [self.kv_rank], axis=-1)
        kv = self.kv_up(self.kv_norm(latent), compute)
        k_plain, v = jnp.split(_split_heads(kv, self.heads), [self.head_size], axis=-1)
        k_rotary = jnp.broadcast_to(positions.rotate(k_rotary[:, :, None]), q_rotary.shape)
        q = jnp.concatenate([q_plain, positions.rotate(q_rotary)], axis=-1)
        k = jnp.concatenate([k_plain, k_rotary], axis=-1)
        return self.out(_attend(q, k, v, positions, self.scale, compute), compute)
