"""The decoder: an embedding, a stack of dense layers, a stack of expert layers, and the loss."""

from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from llmtrain.models.kernels.grouped_experts import take_or_zero
from llmtrain.models.kernels.remat import rematerialize
from llmtrain.models.layers.attention import Attend, GroupedQueryAttention, LatentAttention, attend_in_row
from llmtrain.models.layers.linear import GatedMlp, RMSNorm
from llmtrain.models.layers.moe import MixtureOfExperts
from llmtrain.models.layers.rope import Positions, embed_positions
from llmtrain.models.layers.router import RouterStats
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.context import zigzag_order
from llmtrain.models.parallel.pipeline import run_pipeline
from llmtrain.models.parallel.schedule import staged_stack
from llmtrain.models.parallel.sharding import HEADS, LOGITS, MLP_HIDDEN, RESIDUAL, context_axes
from llmtrain.models.weights import ParamFactory
from llmtrain.presets.schema import ModelConfig, MoeConfig

OUTPUT_AXES = ("embed_vocab", "vocab")

Output = tuple[Array, RouterStats | None]


class Layer(nnx.Module):
    def __init__(self, weights: ParamFactory, config: ModelConfig, moe: MoeConfig | None) -> None:
        width = config.width
        self.attention_norm = RMSNorm(weights, width, config.norm_eps)
        self.attention = (
            LatentAttention(weights, config, config.mla) if config.mla else GroupedQueryAttention(weights, config)
        )
        self.mlp_norm = RMSNorm(weights, width, config.norm_eps)
        self.mlp = MixtureOfExperts(weights, width, moe) if moe else GatedMlp(weights, width, config.mlp_width)

    def __call__(
        self, x: Array, positions: Positions, real: Array, compute: Compute, attend: Attend = attend_in_row
    ) -> Output:
        x = compute.shard(x + self.attention(self.attention_norm(x), positions, compute, attend), RESIDUAL)
        if isinstance(self.mlp, MixtureOfExperts):
            update, stats = self.mlp(self.mlp_norm(x), real, compute)
        else:
            update, stats = self.mlp(self.mlp_norm(x), compute, compute.layout.spec(MLP_HIDDEN)), None
        return compute.shard(x + update, RESIDUAL), stats


def _run_stack(stack: Layer, x: Array, positions: Positions, real: Array, compute: Compute) -> Output:
    """Applies a Layer whose weights have a leading dimension of layers, through the pipeline if there is one."""
    graph, stacked = nnx.split(stack)

    def run_layer(weights: nnx.State, x: Array, positions: Positions, real: Array, compute: Compute) -> Output:
        return nnx.merge(graph, weights)(x, positions, real, compute)

    if compute.schedule:
        return run_pipeline(run_layer, stacked, x, positions, real, compute.schedule, compute)
    body = rematerialize(
        lambda x, weights: run_layer(weights, x, positions, real, compute), compute.remat, compute.scan_layers
    )
    return lax.scan(body, compute.shard(x, RESIDUAL), stacked, unroll=not compute.scan_layers)


def _unstaged(compute: Compute) -> Compute:
    return replace(compute, layout=compute.layout.outside_the_pipeline(), schedule=None)


def _dealt(x: Array, compute: Compute) -> Array:
    if not (axes := context_axes(compute.layout)):
        return x
    order = zigzag_order(x.shape[1], compute.layout.get_mesh_axes_size(axes))
    batch = _unstaged(compute).layout.spec(HEADS)[0]
    return compute.on_shards(
        lambda rows, mine: rows[:, mine], (batch, axes), (x, (batch,)), (jnp.asarray(order), (axes,))
    )


def _look_up(embedding: nnx.Param, tokens: Array, compute: Compute) -> Array:
    batch, length, vocab = compute.layout.spec(LOGITS)

    def kernel(table: Array, ids: Array, tokens: Array) -> Array:
        # In float32, because the backward pass adds up the gradients of every use of a token.
        rows = take_or_zero(table.astype(jnp.float32), tokens - ids[0])
        return compute.sum_over(compute.cast(rows), vocab)

    by_id = compute.weight(embedding[...], embedding.logical, (vocab, ())), (jnp.arange(embedding.shape[0]), (vocab,))
    return compute.on_shards(kernel, (batch, length), *by_id, (tokens, (batch, length)))


class Decoder(nnx.Module):
    """Building one allocates nothing; `weights.with_values` gives it arrays."""

    def __init__(self, config: ModelConfig) -> None:
        assert config.vocab_size, "the plan takes the vocabulary from the tokenizer"
        self.config = config

        def stack(name: str, moe: MoeConfig | None) -> Layer | None:
            logical = "layers" if name == staged_stack(config) else None
            layers = config.stacks.get(name)
            return Layer(ParamFactory(config.init_std, layers, logical), config, moe) if layers else None

        weights, shape = ParamFactory(config.init_std), (config.vocab_size, config.width)
        self.embedding = weights.normal(shape, OUTPUT_AXES[::-1])
        self.dense_layers = stack("dense_layers", None)
        self.moe_layers = stack("moe_layers", config.moe)
        self.final_norm = RMSNorm(weights, config.width, config.norm_eps)
        self.output = None if config.tie_embeddings else weights.normal(shape[::-1], OUTPUT_AXES)

    def __call__(self, tokens: Array, in_document: Array, real: Array, compute: Compute) -> Output:
        """The last hidden states, and the routers' statistics by layer.

        Inputs are [batch, length], in the order of `zigzag_order`.
        """
        outer = _unstaged(compute)
        x = outer.shard(_look_up(self.embedding, tokens, outer), RESIDUAL)
        positions = embed_positions(in_document, self.config.rotary_size, self.config.rope)
        stats = None
        for name in self.config.stacks:
            staged = compute.schedule and compute.schedule.stack == name
            x, stats = _run_stack(getattr(self, name), x, positions, real, compute if staged else outer)
        return self.final_norm(outer.shard(x, RESIDUAL)), stats

    def loss_sum(
        self, tokens: Array, targets: Array, in_document: Array, real: Array, scored: Array, compute: Compute
    ) -> Output:
        """Cross-entropy summed over the `scored` targets, and the routers' statistics over the `real` tokens."""
        tokens, targets, in_document, real, scored = (
            _dealt(x, compute) for x in (tokens, targets, in_document, real, scored)
        )
        hidden, stats = self(tokens, in_document, real, compute)
        batch, length, vocab = logits = _unstaged(compute).layout.spec(LOGITS)

        def kernel(hidden: Array, targets: Array, scored: Array, output: Array, ids: Array) -> Array:
            loss = compute.kernels.loss(hidden, compute.cast(output), targets - ids[0], scored, vocab_axes=vocab)
            return loss[None, None, None]

        # The backward pass then scatters this weight's gradient first, and does not hold it whole through every layer.
        hidden, output = lax.optimization_barrier(
            (hidden, (self.embedding if self.output is None else self.output)[...])
        )
        output = output.T if self.output is None else output
        by_token = ((x, (batch, length)) for x in (hidden, targets, scored))
        by_id = compute.weight(output, OUTPUT_AXES, ((), vocab)), (jnp.arange(output.shape[1]), (vocab,))
        return compute.on_shards(kernel, logits, *by_token, *by_id).sum(), stats
