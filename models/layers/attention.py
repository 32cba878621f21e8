"""Grouped-query attention (Llama, Qwen3) and multi-head latent attention (DeepSeek)."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array

from llmtrain.models.layers.linear import Linear, RMSNorm
from llmtrain.models.layers.rope import Positions, softmax_scale
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.context import gather_in_order, zigzag_order
from llmtrain.models.parallel.sharding import HEADS, held_key_heads
from llmtrain.models.weights import ParamFactory
from llmtrain.presets.layout import Layout
from llmtrain.presets.schema import MlaConfig, ModelConfig

# (q, k, v, positions, scale, compute) to [batch, length, heads * value size]
Attend = Callable[[Array, Array, Array, Positions, float, Compute], Array]


def repeat_for_shards(x: Array, layout: Layout) -> Array:
    copies = held_key_heads(x.shape[2], layout) // x.shape[2]
    return jnp.repeat(x, copies, axis=2) if copies > 1 else x


def attend_in_row(q: Array, k: Array, v: Array, positions: Positions, scale: float, compute: Compute) -> Array:
    layout = compute.layout
    batch, context, _, _ = spec = layout.spec(HEADS)
    k, v = repeat_for_shards(k, layout), repeat_for_shards(v, layout)
    length, shards = q.shape[1], layout.get_mesh_axes_size(context)
    run = length // (2 * shards) if context else length

    def kernel(q: Array, k: Array, v: Array, in_document: Array, in_row: Array) -> Array:
        k, v = gather_in_order(k, context), gather_in_order(v, context)
        return compute.kernels.attention(q, k, v, in_row - in_document, in_row, scale, run)

    in_row = jnp.broadcast_to(zigzag_order(length, shards), q.shape[:2])
    indices = ((x, (batch, context)) for x in (positions.in_document, in_row))
    out = compute.on_shards(kernel, spec, (q, spec), (k, spec), (v, spec), *indices)
    return out.reshape(*out.shape[:2], -1)


def _split_heads(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, -1)


class GroupedQueryAttention(nnx.Module):
    def __init__(self, weights: ParamFactory, config: ModelConfig) -> None:
        self.heads, self.kv_heads = config.heads, config.key_heads
        self.scale = softmax_scale(config.head_size, config.rope)
        width, size = config.width, config.head_size
        self.query = Linear(weights, (width, self.heads * size), ("embed_attn", "q_heads"))
        self.key = Linear(weights, (width, self.kv_heads * size), ("embed_attn", "kv_heads"))
        self.value = Linear(weights, (width, self.kv_heads * size), ("embed_attn", "kv_heads"))
        self.out = Linear(weights, (self.heads * size, width), ("heads", "embed_attn"))
        self.query_norm = RMSNorm(weights, size, config.norm_eps) if config.qk_norm else None
        self.key_norm = RMSNorm(weights, size, config.norm_eps) if config.qk_norm else None

    def __call__(self, x: Array, positions: Positions, compute: Compute, attend: Attend) -> Array:
        tokens = compute.layout.spec(HEADS)[:2]
        q = _split_heads(self.query(x, compute, tokens), self.heads)
        k = _split_heads(self.key(x, compute, tokens), self.kv_heads)
        v = _split_heads(self.value(x, compute, tokens), self.kv_heads)
        if self.query_norm and self.key_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        q, k = positions.rotate(q), positions.rotate(k)
        return self.out(attend(q, k, v, positions, self.scale, compute), compute, tokens)


class LatentAttention(nnx.Module):
    """Queries, keys and values pass through low-rank bottlenecks; all heads share the rotary part of the key."""

    def __init__(self, weights: ParamFactory, config: ModelConfig, mla: MlaConfig) -> None:
        self.heads, self.head_size, self.kv_rank = config.heads, config.head_size, mla.kv_rank
        self.scale = softmax_scale(config.key_size, config.rope)
        self.query_down = Linear(weights, (config.width, mla.q_rank), ("embed_attn", None))
        self.query_norm = RMSNorm(weights, mla.q_rank, config.norm_eps)
        self.query_up = Linear(weights, (mla.q_rank, self.heads * config.key_size), ("q_lora", "q_heads"))
        self.kv_down = Linear(weights, (config.width, mla.kv_rank + mla.rope_dim), ("embed_attn", None))
        self.kv_norm = RMSNorm(weights, mla.kv_rank, config.norm_eps)
        kv_size = self.heads * (self.head_size + mla.value_dim)
        self.kv_up = Linear(weights, (mla.kv_rank, kv_size), ("kv_lora", "kv_heads"))
        self.out = Linear(weights, (self.heads * mla.value_dim, config.width), ("heads", "embed_attn"))

    def __call__(self, x: Array, positions: Positions, compute: Compute, attend: Attend) -> Array:
        tokens = compute.layout.spec(HEADS)[:2]
        q = self.query_up(self.query_norm(self.query_down(x, compute, tokens)), compute, tokens)
        q_plain, q_rotary = jnp.split(_split_heads(q, self.heads), [self.head_size], axis=-1)
        latent, k_rotary = jnp.split(self.kv_down(x, compute, tokens), [self.kv_rank], axis=-1)
        kv = self.kv_up(self.kv_norm(latent), compute, tokens)
        k_plain, v = jnp.split(_split_heads(kv, self.heads), [self.head_size], axis=-1)
        k_rotary = jnp.broadcast_to(positions.rotate(k_rotary[:, :, None]), q_rotary.shape)
        q = jnp.concatenate([q_plain, positions.rotate(q_rotary)], axis=-1)
        k = jnp.concatenate([k_plain, k_rotary], axis=-1)
        return self.out(attend(q, k, v, positions, self.scale, compute), compute, tokens)
