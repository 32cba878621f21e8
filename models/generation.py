"""Continues one sequence, with a cache of keys and values.

Each layer has arrays of its own and is one call of a compiled program. So a token copies no weight and no cache,
and compiling takes as long for any number of layers or tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from llmtrain.models.decoder import OUTPUT_AXES, Decoder, Layer
from llmtrain.models.kernels.matmul import contract
from llmtrain.models.layers.attention import repeat_for_shards
from llmtrain.models.layers.linear import project
from llmtrain.models.layers.rope import Positions, embed_positions
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.sharding import EXPERT_WEIGHT, HEADS, RESIDUAL, held_key_heads
from llmtrain.models.weights import named_variables, with_values
from llmtrain.presets.errors import UserError
from llmtrain.presets.layout import Layout, Spec
from llmtrain.presets.rules import BATCHES, Rule
from llmtrain.presets.schema import ModelConfig

PROMPT_CHUNK = 256

Arrays = dict[str, Array]
ReadWeight = Callable[[str, jax.ShapeDtypeStruct], Array]


class Sampling(NamedTuple):
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def choose(self, logits: Array, step: Array | int) -> Array:
        if not self.temperature:
            return logits.argmax()
        logits, ids = (logits - logits.max()) / max(self.temperature, 1e-30), jnp.arange(len(logits))
        if self.top_k or self.top_p:
            logits, ids = lax.top_k(logits, min(self.top_k or len(ids), len(ids)))
        if self.top_p:
            shares = jax.nn.softmax(logits)
            logits = jnp.where(shares.cumsum() - shares < self.top_p, logits, -jnp.inf)
        return ids[jax.random.categorical(jax.random.fold_in(jax.random.key(self.seed), step), logits)]


@jax.tree_util.register_dataclass
@dataclass
class LayerCache:
    keys: Array  # [1, heads, capacity, size]
    values: Array

    def attend(self, q: Array, k: Array, v: Array, positions: Positions, scale: float, compute: Compute) -> Array:
        """Adds the new keys and values, in place. Whatever lies beyond a query's own position is masked."""

        def kernel(q: Array, k: Array, v: Array, at: Array, keys: Array, values: Array) -> tuple[Array, ...]:
            keys, values = (
                lax.dynamic_update_slice_in_dim(held, new.swapaxes(1, 2).astype(held.dtype), at[0], 2)
                for held, new in ((keys, k), (values, v))
            )
            grouped = q.reshape(len(at), keys.shape[1], -1, q.shape[-1]).astype(keys.dtype)
            scores = contract("qhgd,hkd->hgqk", grouped, keys[0]) * scale
            shares = jax.nn.softmax(jnp.where(jnp.arange(keys.shape[2]) <= at[:, None], scores, -jnp.inf))
            out = contract("hgqk,hkd->qhgd", shares.astype(values.dtype), values[0])
            return out.reshape(1, len(at), -1).astype(q.dtype), keys, values

        spec, held = compute.layout.spec(HEADS), _cache_spec(compute.layout)
        new = ((x, spec) for x in (q, repeat_for_shards(k, compute.layout), repeat_for_shards(v, compute.layout)))
        out, self.keys, self.values = compute.on_shards(
            kernel, [spec[:3], held, held], *new, (positions.in_document[0], ()), (self.keys, held), (self.values, held)
        )
        return out


def _cache_spec(layout: Layout) -> Spec:
    return (), layout.spec(HEADS)[2]


def one_token_layout(layout: Layout, model: ModelConfig) -> Layout:
    """One token cannot be divided, so every axis that shards a weight acts as tensor parallelism and none is gathered.

    Stages split the width of every layer, and the experts' FSDP axes their hidden size, where those divide.
    """

    def fitted(rule: Rule) -> Rule:
        if rule.name in BATCHES or "length" in rule.name:
            return rule._replace(axes=())
        wider = rule.axes + layout.stage_axes
        fits = rule.name.startswith("embed") and model.width % layout.get_mesh_axes_size(wider) == 0
        return rule._replace(axes=wider) if fits else rule

    flat = replace(layout, rules=tuple(map(fitted, layout.inside_a_stage().rules)))
    _, embed, hidden = flat.spec(EXPERT_WEIGHT)
    if not model.moe or model.moe.width % flat.get_mesh_axes_size(hidden + embed):
        return flat
    return replace(
        flat, rules=(Rule(EXPERT_WEIGHT[1], (), -1), Rule(EXPERT_WEIGHT[2], hidden + embed, -1), *flat.rules)
    )


class Generator:
    def __init__(self, model: Decoder, compute: Compute, read: ReadWeight) -> None:
        self.model, self.config = model, model.config
        # For a product with one token, XLA:CPU would widen each bfloat16 weight every time.
        dtype = "float32" if compute.platform == "cpu" else compute.dtype
        self.compute = replace(
            compute, layout=one_token_layout(compute.layout, self.config), schedule=None, dtype=dtype
        )
        self._enter, self._leave = jax.jit(self._embed), jax.jit(self._logits)
        self.outer = {
            name: self._load(name, variable, read)[0]
            for name, variable in named_variables(model).items()
            if not name.startswith(tuple(self.config.stacks))
        }
        if self.config.tie_embeddings:
            self.outer["output"] = jax.block_until_ready(self.outer["embedding"].T)
        self.layers: list[tuple[Callable[..., Any], Arrays]] = []
        for name in self.config.stacks:
            stack = getattr(model, name)
            program = jax.jit(partial(self._layer, stack), donate_argnums=1)
            parts = {part: self._load(f"{name}.{part}", each, read) for part, each in named_variables(stack).items()}
            self.layers += [
                (program, dict(zip(parts, arrays, strict=True))) for arrays in zip(*parts.values(), strict=True)
            ]

    def generate(self, prompt: Sequence[int], count: int, sampling: Sampling, vocab_size: int) -> Iterator[int]:
        """`count` more tokens, with ids below `vocab_size`."""
        choose = jax.jit(lambda logits, step: sampling.choose(logits[:vocab_size], step).reshape(1, 1))
        caches, logits = self.start(prompt, count)
        token = choose(logits, 0)
        for step in range(1, count):  # each step is queued before the one before is read, so the device never waits
            previous, token = token, choose(self.feed(caches, token, len(prompt) + step - 1), step)
            yield int(np.asarray(previous)[0, 0])
        yield int(np.asarray(token)[0, 0])

    def start(self, prompt: Sequence[int], count: int) -> tuple[list[LayerCache], Array]:
        """Caches that hold the prompt and have room for `count` more tokens, and the logits of the next."""
        if max(prompt) >= len(self.outer["embedding"]):  # JAX would not raise
            raise UserError(
                f"The prompt has the id {max(prompt)}, outside the model's vocabulary. Check data.tokenizer."
            )
        chunk = min(PROMPT_CHUNK, 1 << (len(prompt) - 1).bit_length())
        caches = self._new_caches(-(-(len(prompt) + count) // PROMPT_CHUNK) * PROMPT_CHUNK)
        padded = np.pad(np.array([prompt], np.int32), [(0, 0), (0, -len(prompt) % chunk)])
        for first in range(0, len(prompt), chunk):
            logits = self.feed(caches, padded[:, first : first + chunk], first, min(chunk, len(prompt) - first))
        return caches, logits

    def feed(self, caches: list[LayerCache], tokens: Any, first: int, real: int = 1) -> Array:
        """Puts [1, length] tokens at position `first`, and returns the logits after the `real` ones among them."""
        x, positions, mask = self._enter(self.outer["embedding"], tokens, first, real)
        for index, (program, weights) in enumerate(self.layers):
            x, caches[index] = program(weights, caches[index], x, positions, mask)
        return self._leave(self.outer, x, mask)

    def _load(self, name: str, variable: Any, read: ReadWeight) -> list[Array]:
        """An array for each layer, already in the precision that its product takes."""
        spec = self.compute.layout.spec(variable.logical)
        whole = read(name, jax.ShapeDtypeStruct(variable.shape, jnp.float32, sharding=self.compute.sharding(spec)))
        dtype = "float32" if "norm" in variable.logical or ".router." in name else self.compute.dtype
        if name.startswith(tuple(self.config.stacks)):
            return [
                jax.block_until_ready(_one_layer(whole, layer, dtype, self.compute.sharding(spec[1:])))
                for layer in range(len(whole))
            ]
        return [jax.block_until_ready(whole.astype(dtype))]

    def _new_caches(self, capacity: int) -> list[LayerCache]:
        config, layout = self.config, self.compute.layout
        heads, sizes = held_key_heads(config.key_heads, layout), (config.key_size, config.value_size)
        zeros = partial(jnp.zeros, dtype=self.compute.dtype, device=self.compute.sharding(_cache_spec(layout)))
        return [LayerCache(*(zeros((1, heads, capacity, each)) for each in sizes)) for _ in self.layers]

    def _embed(self, embedding: Array, tokens: Array, first: Array, real: Array) -> tuple[Array, Positions, Array]:
        steps = jnp.arange(tokens.shape[1])[None]
        positions = embed_positions(first + steps, self.config.rotary_size, self.config.rope)
        return self.compute.shard(embedding[tokens], RESIDUAL), positions, steps < real

    def _layer(
        self, stack: Layer, weights: Arrays, cache: LayerCache, x: Array, positions: Positions, real: Array
    ) -> tuple[Array, LayerCache]:
        return with_values(stack, weights)(x, positions, real, self.compute, cache.attend)[0], cache

    def _logits(self, outer: Arrays, x: Array, real: Array) -> Array:
        norm = with_values(self.model.final_norm, {"scale": outer["final_norm.scale"]})
        last = norm(lax.dynamic_slice_in_dim(x, real.sum() - 1, 1, axis=1))
        logits = project(last, nnx.Param(outer["output"], logical=OUTPUT_AXES), self.compute, ((), ()))
        return self.compute.constrain(logits[0, 0].astype(jnp.float32), ())


@partial(jax.jit, static_argnums=(2, 3))
def _one_layer(stacked: Array, layer: Array, dtype: str, sharding: Any) -> Array:
    return lax.with_sharding_constraint(stacked[layer].astype(dtype), sharding)
