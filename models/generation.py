"""Continues one sequence, with a cache of keys and values.

Each layer has arrays of its own and is one call of a compiled program. So a token copies no weight and no cache,
and compiling takes as long for any number of layers or tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from llmtrain.models.decoder import OUTPUT_AXES, Decoder
from llmtrain.models.kernels.cpu import held_weight_dtype
from llmtrain.models.kernels.matmul import contract
from llmtrain.models.layers.attention import causal_mask, repeat_for_shards
from llmtrain.models.layers.linear import project
from llmtrain.models.layers.rope import Positions, embed_positions, softmax_scale
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.sharding import EXPERT_WEIGHT, HEADS, RESIDUAL, held_kv_heads
from llmtrain.models.pattern import AttentionKind, LayerKind, layer_kinds
from llmtrain.models.sampling import Sampling
from llmtrain.models.weights import Arrays, Weight, weights_of, with_values
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError
from llmtrain.presets.layout import Layout, Spec
from llmtrain.presets.rules import BATCHES, NOT_WRITTEN, Rule
from llmtrain.presets.schema import ModelConfig

PROMPT_CHUNK = 256  # the most tokens of a prompt that go through the model at a time

ReadWeight = Callable[[str, jax.ShapeDtypeStruct], Array]  # from a weight's name and sharded shape to its value


@jax.tree_util.register_dataclass
@dataclass
class LayerCache:
    keys: Array  # [1, kv_heads, capacity, key size]
    values: Array  # [1, kv_heads, capacity, value size]

    def attend(
        self, q: Array, k: Array, v: Array, positions: Positions, kind: AttentionKind, compute: Compute
    ) -> Array:
        """An `Attend` that first adds the new keys and values to the cache, in place."""

        def on_device(q: Array, k: Array, v: Array, indices: Array, keys: Array, values: Array) -> tuple[Array, ...]:
            keys = lax.dynamic_update_slice_in_dim(keys, k.swapaxes(1, 2).astype(keys.dtype), indices[0], axis=2)
            values = lax.dynamic_update_slice_in_dim(values, v.swapaxes(1, 2).astype(values.dtype), indices[0], axis=2)
            _, kv_heads, capacity, key_size = keys.shape
            # In the equations, g counts the query heads that share a key head.
            grouped = q.reshape(len(indices), kv_heads, -1, key_size).astype(keys.dtype)
            scores = contract("qhgd,hkd->hgqk", grouped, keys[0]) * softmax_scale(kind.key_size, kind.rope)
            # The cache holds one document, so a token's index in the row is its index in the document.
            mask, key = causal_mask(kind, indices[:, None], indices[:, None]), jnp.arange(capacity)
            is_visible = (mask.first_key <= key) & (key <= mask.last_key)
            probabilities = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
            out = contract("hgqk,hkd->qhgd", probabilities.astype(values.dtype), values[0])
            return out.reshape(1, len(indices), -1).astype(q.dtype), keys, values

        layout = compute.layout
        heads_spec, cache_spec = layout.spec(HEADS), _cache_spec(layout)
        out, self.keys, self.values = compute.on_shards(
            on_device,
            [heads_spec[:-1], cache_spec, cache_spec],
            (q, heads_spec),
            (repeat_for_shards(k, layout), heads_spec),
            (repeat_for_shards(v, layout), heads_spec),
            (positions.in_document[0], ()),
            (self.keys, cache_spec),
            (self.values, cache_spec),
        )
        return out


def _cache_spec(layout: Layout) -> Spec:
    _, _, head_axes, _ = layout.spec(HEADS)
    return (), head_axes


def one_token_layout(layout: Layout, model: ModelConfig) -> Layout:
    """One token cannot be divided, so every axis that shards a weight acts as tensor parallelism and none is gathered.

    The stages' axes split the width of every layer, and the experts' FSDP axes split their hidden size, if they divide.
    """

    def fitted(rule: Rule) -> Rule:
        if rule.name in BATCHES or "length" in rule.name:
            return rule._replace(axes=())
        wider = rule.axes + layout.stage_axes
        fits = rule.name.startswith("embed") and model.width % layout.get_mesh_axes_size(wider) == 0
        return rule._replace(axes=wider) if fits else rule

    flat = replace(layout, rules=tuple(map(fitted, layout.inside_a_stage().rules)))
    _, embed_name, hidden_name = EXPERT_WEIGHT
    _, embed_axes, hidden_axes = flat.spec(EXPERT_WEIGHT)
    if not model.moe or model.moe.width % flat.get_mesh_axes_size(hidden_axes + embed_axes):
        return flat
    first_rules = Rule(embed_name, (), NOT_WRITTEN), Rule(hidden_name, hidden_axes + embed_axes, NOT_WRITTEN)
    return replace(flat, rules=(*first_rules, *flat.rules))


class LoadedLayer(NamedTuple):
    kind: LayerKind
    program: jax.stages.Wrapped  # `Generator._run_layer`, compiled once for all layers of the kind
    weights: Arrays


class Generator:
    def __init__(self, decoder: Decoder, compute: Compute, read: ReadWeight) -> None:
        self.decoder, self.config = decoder, decoder.config
        layout, dtype = (
            one_token_layout(compute.layout, self.config),
            held_weight_dtype(compute.dtype, compute.platform),
        )
        self.compute = replace(compute, layout=layout, schedule=None, dtype=dtype)
        self.embed, self.head = jax.jit(self._embed), jax.jit(self._head)

        outside_layers = {name: weight for name, weight in weights_of(decoder).items() if not weight.layer}
        self.outer = {name: self._load(name, weight, read)[0] for name, weight in outside_layers.items()}
        if self.config.tie_embeddings:
            self.outer["output"] = jax.block_until_ready(self.outer["embedding"].T)
        by_number = {}
        for kind in layer_kinds(self.config):
            program = jax.jit(partial(self._run_layer, kind), donate_argnums=1)
            weights = weights_of(decoder.layers(kind))
            loaded = {name: self._load(f"{kind.name}.{name}", weight, read) for name, weight in weights.items()}
            for index, number in enumerate(kind.layers):
                by_number[number] = LoadedLayer(kind, program, {name: each[index] for name, each in loaded.items()})
        self.layers = [by_number[number] for number in range(self.config.layers)]

    def generate(self, prompt: Sequence[int], count: int, sampling: Sampling, vocab_size: int) -> Iterator[int]:
        """`count` more tokens, with ids below `vocab_size`."""
        choose = jax.jit(lambda logits, step: sampling.choose(logits[:vocab_size], step).reshape(1, 1))
        caches, logits = self.start(prompt, count)
        token = choose(logits, 0)
        for step in range(1, count):  # each step is queued before the one before is read, so the device never waits
            previous, token = token, choose(self.feed(caches, token, len(prompt) + step - 1), step)
            yield np.asarray(previous).item()
        yield np.asarray(token).item()

    def start(self, prompt: Sequence[int], count: int) -> tuple[list[LayerCache], Array]:
        """Caches that hold the prompt and have room for `count` more tokens, and the logits of the next token."""
        if max(prompt) >= len(self.outer["embedding"]):  # JAX would not raise
            raise UserError(
                f"The prompt has the id {max(prompt)}, outside the model's vocabulary. Check data.tokenizer."
            )
        next_power_of_two = 1 << (len(prompt) - 1).bit_length()
        chunk = min(PROMPT_CHUNK, next_power_of_two)
        capacity = ceil_div(len(prompt) + count, PROMPT_CHUNK) * PROMPT_CHUNK
        caches = [self.new_cache(layer.kind.attention, capacity) for layer in self.layers]
        padded = np.pad(np.array([prompt], np.int32), [(0, 0), (0, -len(prompt) % chunk)])
        for first in range(0, len(prompt), chunk):
            logits = self.feed(caches, padded[:, first : first + chunk], first, min(chunk, len(prompt) - first))
        return caches, logits

    def feed(self, caches: list[LayerCache], tokens: ArrayLike, first: int, real_tokens: int = 1) -> Array:
        """Puts [1, length] tokens at position `first`, and returns the logits after the last that is not padding."""
        x, positions, real = self.embed(self.outer["embedding"], tokens, first, real_tokens)
        for number, layer in enumerate(self.layers):
            x, caches[number] = layer.program(layer.weights, caches[number], x, positions[layer.kind.name], real)
        return self.head(self.outer, x, real)

    def new_cache(self, kind: AttentionKind, capacity: int) -> LayerCache:
        layout = self.compute.layout
        zeros = partial(jnp.zeros, dtype=self.compute.dtype, device=self.compute.sharding(_cache_spec(layout)))
        shape = 1, held_kv_heads(kind.kv_heads, layout), capacity
        return LayerCache(zeros((*shape, kind.key_size)), zeros((*shape, kind.value_size)))

    def _load(self, name: str, weight: Weight, read: ReadWeight) -> list[Array]:
        """An array for each of the weight's layers, or just one, already in the precision that its product takes."""
        spec = self.compute.layout.spec(weight.logical)
        whole = read(name, jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=self.compute.sharding(spec)))
        dtype = "float32" if weight.computes_in_float32 else self.compute.dtype
        if not weight.layer:
            return [jax.block_until_ready(whole.astype(dtype))]
        sharding = self.compute.sharding(spec[1:])
        return [jax.block_until_ready(_one_layer(whole, index, dtype, sharding)) for index in range(len(whole))]

    def _embed(
        self, embedding: Array, tokens: Array, first: Array, real_tokens: Array
    ) -> tuple[Array, dict[str, Positions], Array]:
        offsets = jnp.arange(tokens.shape[1])[None]
        positions = {
            kind.name: embed_positions(first + offsets, kind.attention.rotary_size, kind.attention.rope)
            for kind in layer_kinds(self.config)
        }
        return self.compute.shard(embedding[tokens], RESIDUAL), positions, offsets < real_tokens

    def _run_layer(
        self, kind: LayerKind, weights: Arrays, cache: LayerCache, x: Array, positions: Positions, real: Array
    ) -> tuple[Array, LayerCache]:
        x, _ = with_values(self.decoder.layers(kind), weights)(x, positions, real, self.compute, cache.attend)
        return x, cache

    def _head(self, outer: Arrays, x: Array, real: Array) -> Array:
        """The logits, [vocabulary], after the last real token."""
        norm = with_values(self.decoder.final_norm, {"scale": outer["final_norm.scale"]})
        last = norm(lax.dynamic_slice_in_dim(x, real.sum() - 1, 1, axis=1))
        logits = project(last, outer["output"], OUTPUT_AXES, ((), ()), self.compute)
        return self.compute.constrain(logits[0, 0].astype(jnp.float32), ())


@partial(jax.jit, static_argnums=(2, 3))
def _one_layer(stacked: Array, index: Array, dtype: str, sharding: jax.NamedSharding) -> Array:
    return lax.with_sharding_constraint(stacked[index].astype(dtype), sharding)
