"""Grouped-query attention (Llama, Qwen3) and multi-head latent attention (DeepSeek)."""

from typing import Protocol

import jax.numpy as jnp
from flax import nnx
from jax import Array

from llmtrain.models.kernels.interface import AttentionMask
from llmtrain.models.layers.linear import Linear
from llmtrain.models.layers.norm import RMSNorm
from llmtrain.models.layers.rope import Positions, softmax_scale
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.context import gather_in_order, zigzag_order
from llmtrain.models.parallel.sharding import HEADS, held_kv_heads
from llmtrain.models.pattern import AttentionKind
from llmtrain.models.weights import Output, ParamFactory
from llmtrain.presets.layout import Layout


class Attend(Protocol):
    """Training attends within the row, and generation to its cache."""

    def __call__(
        self, q: Array, k: Array, v: Array, positions: Positions, kind: AttentionKind, compute: Compute
    ) -> Array:
        """From arrays of [batch, length, heads, size] to [batch, length, heads * value size]."""


def causal_mask(kind: AttentionKind, index_in_row: Array, index_in_document: Array) -> AttentionMask:
    document_start = index_in_row - index_in_document
    return AttentionMask(kind.first_visible_key(index_in_row, document_start), index_in_row, document_start)


def repeat_for_shards(x: Array, layout: Layout) -> Array:
    """Repeats the heads of keys or values, [batch, length, kv_heads, size], until every shard of the heads has one."""
    kv_heads = x.shape[2]
    copies = held_kv_heads(kv_heads, layout) // kv_heads
    return jnp.repeat(x, copies, axis=2) if copies > 1 else x


def attend_in_row(q: Array, k: Array, v: Array, positions: Positions, kind: AttentionKind, compute: Compute) -> Array:
    layout, (rows, length, _, _) = compute.layout, q.shape
    spec = layout.spec(HEADS)
    batch_axes, context_axes, _, _ = spec
    k, v = repeat_for_shards(k, layout), repeat_for_shards(v, layout)
    shards = layout.get_mesh_axes_size(context_axes)
    run_length = length // (2 * shards) if context_axes else length  # each shard holds two chunks of the row

    def on_device(q: Array, k: Array, v: Array, index_in_document: Array, index_in_row: Array) -> Array:
        k, v = gather_in_order(k, context_axes), gather_in_order(v, context_axes)
        mask = causal_mask(kind, index_in_row, index_in_document)
        return compute.kernels.attention(q, k, v, mask, softmax_scale(kind.key_size, kind.rope), run_length)

    index_in_row = jnp.broadcast_to(zigzag_order(length, shards), (rows, length))
    tokens = batch_axes, context_axes
    out = compute.on_shards(
        on_device, spec, (q, spec), (k, spec), (v, spec), (positions.in_document, tokens), (index_in_row, tokens)
    )
    return out.reshape(rows, length, -1)


def _split_heads(x: Array, heads: int) -> Array:
    batch, length, _ = x.shape
    return x.reshape(batch, length, heads, -1)


class GroupedQueryAttention(nnx.Module):
    def __init__(self, params: ParamFactory, width: int, eps: float, kind: AttentionKind) -> None:
        self.kind = kind
        queries, keys = kind.heads * kind.key_size, kind.kv_heads * kind.key_size
        self.query = Linear(params, (width, queries), ("embed_attn", "q_heads"), HEADS)
        self.key = Linear(params, (width, keys), ("embed_attn", "kv_heads"), HEADS, shares_input=True)
        self.value = Linear(params, (width, keys), ("embed_attn", "kv_heads"), HEADS, shares_input=True)
        self.out = Linear(params, (queries, width), ("heads", "embed_attn"), HEADS, Output.RESIDUAL)
        self.query_norm = RMSNorm(params, kind.key_size, eps) if kind.qk_norm else None
        self.key_norm = RMSNorm(params, kind.key_size, eps) if kind.qk_norm else None

    def __call__(self, x: Array, positions: Positions, compute: Compute, attend: Attend) -> Array:
        """From [batch, length, width] to the same."""
        q = _split_heads(self.query(x, compute), self.kind.heads)
        k = _split_heads(self.key(x, compute), self.kind.kv_heads)
        v = _split_heads(self.value(x, compute), self.kind.kv_heads)
        if self.query_norm and self.key_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        q, k = positions.rotate(q), positions.rotate(k)
        return self.out(attend(q, k, v, positions, self.kind, compute), compute)


class LatentAttention(nnx.Module):
    """Queries, keys and values pass through low-rank bottlenecks, and all heads share the rotary part of the key."""

    def __init__(self, params: ParamFactory, width: int, eps: float, kind: AttentionKind) -> None:
        assert kind.mla
        q_rank, kv_rank, heads = kind.mla.q_rank, kind.mla.kv_rank, kind.heads
        self.kind, self.kv_rank = kind, kv_rank
        self.plain_size = kind.key_size - kind.rotary_size  # the part of a key that RoPE leaves alone
        self.query_down = Linear(params, (width, q_rank), ("embed_attn", None), HEADS)
        self.query_norm = RMSNorm(params, q_rank, eps)
        self.query_up = Linear(params, (q_rank, heads * kind.key_size), ("q_lora", "q_heads"), HEADS)
        self.kv_down = Linear(params, (width, kv_rank + kind.rotary_size), ("embed_attn", None), HEADS)
        self.kv_norm = RMSNorm(params, kv_rank, eps)
        kv_size = heads * (self.plain_size + kind.value_size)
        self.kv_up = Linear(params, (kv_rank, kv_size), ("kv_lora", "kv_heads"), HEADS)
        self.out = Linear(params, (heads * kind.value_size, width), ("heads", "embed_attn"), HEADS, Output.RESIDUAL)

    def __call__(self, x: Array, positions: Positions, compute: Compute, attend: Attend) -> Array:
        """From [batch, length, width] to the same."""
        q = self.query_up(self.query_norm(self.query_down(x, compute)), compute)
        q_plain, q_rotary = jnp.split(_split_heads(q, self.kind.heads), [self.plain_size], axis=-1)
        latent, k_rotary = jnp.split(self.kv_down(x, compute), [self.kv_rank], axis=-1)
        kv = self.kv_up(self.kv_norm(latent), compute)
        k_plain, v = jnp.split(_split_heads(kv, self.kind.heads), [self.plain_size], axis=-1)
        k_rotary = jnp.broadcast_to(positions.rotate(k_rotary[:, :, None]), q_rotary.shape)
        q = jnp.concatenate([q_plain, positions.rotate(q_rotary)], axis=-1)
        k = jnp.concatenate([k_plain, k_rotary], axis=-1)
        return self.out(attend(q, k, v, positions, self.kind, compute), compute)
