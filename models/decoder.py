"""The decoder, in three parts: the embedding, the blocks of layers, and the head that gives logits or a loss."""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from llmtrain.models.kernels.grouped_experts import take_or_zero
from llmtrain.models.kernels.remat import rematerialize
from llmtrain.models.layers.layer import Layer
from llmtrain.models.layers.linear import project
from llmtrain.models.layers.norm import RMSNorm
from llmtrain.models.layers.rope import embed_positions
from llmtrain.models.layers.router import RouterStats
from llmtrain.models.parallel.compute import Compute, Tree
from llmtrain.models.parallel.pipeline import BlockInput, run_pipeline
from llmtrain.models.parallel.sharding import LOGITS, RESIDUAL
from llmtrain.models.pattern import LayerKind, Stack, pipelined_stack, stacks_of
from llmtrain.models.weights import ParamFactory, Role, Weight
from llmtrain.presets.rules import MeshAxes
from llmtrain.presets.schema import ModelConfig

EMBEDDING_AXES = ("vocab", "embed_vocab")
OUTPUT_AXES = ("embed_vocab", "vocab")

# For each kind of layer that has experts, by its name. The arrays' first dimension is layers. In a
# pipeline it is the places that the stages have for layers, of which some may be empty.
Routers = dict[str, RouterStats]


class LossKernel(Protocol):
    def __call__(self, hidden: Array, output: Array, targets: Array, scored: Array, vocab_axes: MeshAxes, /) -> Tree:
        """This device's term of a sum over all tokens, or a tree of such scalars. See `cross_entropy_sum`."""


class Decoder(nnx.Module):
    """The weights. Building one allocates nothing, and `weights.with_values` gives it arrays."""

    def __init__(self, config: ModelConfig) -> None:
        assert config.vocab_size, "the plan takes the vocabulary from the tokenizer"
        self.config, vocabulary, width = config, config.vocab_size, config.width
        params = ParamFactory(config.init_std)
        self.embedding = params.normal(Weight((vocabulary, width), EMBEDDING_AXES, Role.EMBEDDING, activation=LOGITS))
        for stack in stacks_of(config):
            layers_axis = "layers" if stack == pipelined_stack(config) else None
            for kind in stack.pattern:
                assert not hasattr(self, kind.name), "each kind of layer needs a name of its own"
                setattr(self, kind.name, Layer(ParamFactory(config.init_std, kind, layers_axis), config, kind))
        self.final_norm = RMSNorm(params, width, config.norm_eps)
        output = Weight((width, vocabulary), OUTPUT_AXES, Role.OUTPUT, activation=LOGITS)
        self.output = None if config.tie_embeddings else params.normal(output)

    def layers(self, kind: LayerKind) -> Layer:
        """All layers of a kind, as one whose weights have a leading dimension of layers."""
        return getattr(self, kind.name)


@dataclass(frozen=True)
class Model:
    """A decoder with values, on a mesh. This is what an objective gets."""

    decoder: Decoder
    compute: Compute

    def embed(self, tokens: Array) -> Array:
        """From ids, [batch, length], to [batch, length, width]."""
        compute, embedding = self.compute.outside_the_pipeline(), self.decoder.embedding[...]
        batch_axes, length_axes, vocab_axes = compute.layout.spec(LOGITS)

        def on_device(table: Array, held_ids: Array, tokens: Array) -> Array:
            first_held_id = held_ids[0]  # where this device's part of the vocabulary starts
            # In float32, because the backward pass adds up the gradients of every use of a token.
            rows = take_or_zero(table.astype(jnp.float32), tokens - first_held_id)
            return compute.sum_over(compute.cast(rows), vocab_axes)

        x = compute.on_shards(
            on_device,
            (batch_axes, length_axes),
            compute.weight(embedding, EMBEDDING_AXES, (vocab_axes, ())),
            (jnp.arange(len(embedding)), (vocab_axes,)),
            (tokens, (batch_axes, length_axes)),
        )
        return compute.shard(x, RESIDUAL)

    def blocks(self, x: Array, positions: Array, real: Array) -> tuple[Array, Routers]:
        """Takes [batch, length, width] through all layers and the final norm.

        `positions` and `real` are [batch, length]: each token's index in its document, and false for padding.
        """
        schedule, outside = self.compute.schedule, self.compute.outside_the_pipeline()
        routers: Routers = {}
        for stack in stacks_of(self.decoder.config):
            attentions = [kind.attention for kind in stack.pattern]
            positions_by_kind = [embed_positions(positions, each.rotary_size, each.rope) for each in attentions]
            compute = self.compute if schedule and schedule.stack == stack.name else outside
            x, stats = self._run_stack(stack, BlockInput(x, positions_by_kind, real), compute)
            routers |= stats
        return self.decoder.final_norm(outside.shard(x, RESIDUAL)), routers

    def head(self, loss_kernel: LossKernel, hidden: Array, targets: Array, scored: Array) -> Tree:
        """Runs a kernel that fuses the output layer with a loss, and sums its results over the devices.

        `hidden` is [batch, length, width]. `targets` and `scored` are [batch, length].
        """
        compute = self.compute.outside_the_pipeline()
        batch_axes, length_axes, vocab_axes = compute.layout.spec(LOGITS)
        tokens = batch_axes, length_axes

        def on_device(hidden: Array, targets: Array, scored: Array, output: Array, held_ids: Array) -> Tree:
            first_held_id = held_ids[0]
            sums = loss_kernel(hidden, compute.cast(output), targets - first_held_id, scored, vocab_axes)
            # One entry for each shard of the batch, the length and the vocabulary. They are summed below.
            return jax.tree.map(lambda scalar: scalar[None, None, None], sums)

        hidden, output = self._output_layer(hidden)
        by_device = compute.on_shards(
            on_device,
            (batch_axes, length_axes, vocab_axes),
            (hidden, tokens),
            (targets, tokens),
            (scored, tokens),
            compute.weight(output, OUTPUT_AXES, ((), vocab_axes)),
            (jnp.arange(output.shape[1]), (vocab_axes,)),
        )
        return jax.tree.map(jnp.sum, by_device)

    def logits(self, hidden: Array) -> Array:
        """All of them at once, as [batch, length, vocabulary] in float32. `head` needs far less memory."""
        compute = self.compute.outside_the_pipeline()
        batch_axes, length_axes, _ = compute.layout.spec(LOGITS)
        hidden, output = self._output_layer(hidden)
        logits = project(hidden, output, OUTPUT_AXES, (batch_axes, length_axes), compute)
        return compute.shard(logits.astype(jnp.float32), LOGITS)

    def _output_layer(self, hidden: Array) -> tuple[Array, Array]:
        """`hidden` again, and the output layer as [width, vocabulary].

        With the barrier, the backward pass scatters this weight's gradient first. Without it, XLA holds the gradient
        whole through every layer.
        """
        if self.decoder.output is not None:
            return lax.optimization_barrier((hidden, self.decoder.output[...]))
        hidden, embedding = lax.optimization_barrier((hidden, self.decoder.embedding[...]))
        return hidden, embedding.T

    def _run_stack(self, stack: Stack, inputs: BlockInput, compute: Compute) -> tuple[Array, Routers]:
        graph, stacked_weights = nnx.split([self.decoder.layers(kind) for kind in stack.pattern])

        def run_block(weights: nnx.State, inputs: BlockInput, compute: Compute) -> tuple[Array, Routers]:
            x, routers = inputs.x, {}
            for kind, layer, positions in zip(stack.pattern, nnx.merge(graph, weights), inputs.positions, strict=True):
                x, stats = layer(x, positions, inputs.real, compute)
                if stats:
                    routers[kind.name] = stats
            return x, routers

        def scan_body(x: Array, weights: nnx.State) -> tuple[Array, Routers]:
            return run_block(weights, inputs._replace(x=x), compute)

        if compute.schedule:
            return run_pipeline(run_block, stacked_weights, inputs, compute.schedule, compute)
        body = rematerialize(scan_body, compute.remat, compute.scan_layers)
        return lax.scan(body, compute.shard(inputs.x, RESIDUAL), stacked_weights, unroll=not compute.scan_layers)
