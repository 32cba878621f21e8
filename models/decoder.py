"""The decoder: an embedding, a stack of dense layers, a stack of expert layers, and the loss."""

from flax import nnx
from jax import Array, lax

from llmtrain.models.attention import GroupedQueryAttention, LatentAttention
from llmtrain.models.compute import Compute
from llmtrain.models.kernels.loss import cross_entropy_sum
from llmtrain.models.kernels.remat import rematerialize
from llmtrain.models.layers import RESIDUAL, GatedMlp, RMSNorm
from llmtrain.models.moe import MixtureOfExperts
from llmtrain.models.rope import Positions, embed_positions
from llmtrain.models.router import RouterStats
from llmtrain.models.weights import Weights
from llmtrain.presets.schema import ModelConfig, MoeConfig

LOSS_TOKENS = ("activation_embed_and_logits_batch", "activation_length")


class Layer(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, moe: MoeConfig | None) -> None:
        width = config.width
        self.attention_norm = RMSNorm(weights, width, config.norm_eps)
        self.attention = (
            LatentAttention(weights, config, config.mla) if config.mla else GroupedQueryAttention(weights, config)
        )
        self.mlp_norm = RMSNorm(weights, width, config.norm_eps)
        self.mlp = MixtureOfExperts(weights, width, moe) if moe else GatedMlp(weights, width, config.mlp_width)

    def __call__(
        self, x: Array, positions: Positions, real: Array, compute: Compute
    ) -> tuple[Array, RouterStats | None]:
        x = compute.constrain(x + self.attention(self.attention_norm(x), positions, compute), RESIDUAL)
        if isinstance(self.mlp, MixtureOfExperts):
            update, stats = self.mlp(self.mlp_norm(x), real, compute)
        else:
            update, stats = self.mlp(self.mlp_norm(x), compute), None
        return compute.constrain(x + update, RESIDUAL), stats


def _run_stack(
    stack: Layer, x: Array, positions: Positions, real: Array, compute: Compute
) -> tuple[Array, RouterStats | None]:
    """Applies a Layer whose weights have a leading dimension of layers."""
    graph, stacked = nnx.split(stack)

    def run_layer(x: Array, weights: nnx.State) -> tuple[Array, RouterStats | None]:
        return nnx.merge(graph, weights)(x, positions, real, compute)

    scanned = compute.scan_layers
    return lax.scan(rematerialize(run_layer, compute.remat, scanned), x, stacked, unroll=not scanned)


class Decoder(nnx.Module):
    """Building one allocates nothing; `weights.with_values` gives it arrays."""

    def __init__(self, config: ModelConfig) -> None:
        assert config.vocab_size, "the plan takes the vocabulary from the tokenizer"
        self.config = config
        weights = Weights(config.init_std)
        dense, sparse = config.layers - config.moe_layers, config.moe_layers
        self.embedding = weights.normal((config.vocab_size, config.width), ("vocab", "embed"))
        self.dense_layers = Layer(Weights(config.init_std, dense), config, None) if dense else None
        self.moe_layers = Layer(Weights(config.init_std, sparse), config, config.moe) if sparse else None
        self.final_norm = RMSNorm(weights, config.width, config.norm_eps)
        self.output = (
            None if config.tie_embeddings else weights.normal((config.width, config.vocab_size), ("embed", "vocab"))
        )

    def __call__(
        self, tokens: Array, in_document: Array, real: Array, compute: Compute
    ) -> tuple[Array, RouterStats | None]:
        """The last hidden states, and the routers' statistics stacked by layer. Inputs are [batch, length]."""
        x = compute.constrain(compute.cast(self.embedding[...][tokens]), RESIDUAL)
        positions = embed_positions(in_document, self.config.rotary_size, self.config.rope)
        stats = None
        for stack in (self.dense_layers, self.moe_layers):
            if stack is not None:
                x, stats = _run_stack(stack, x, positions, real, compute)
        return self.final_norm(x), stats

    def loss_sum(self, hidden: Array, targets: Array, real: Array, compute: Compute) -> Array:
        """Cross-entropy summed over the real tokens."""

        def shard_loss(hidden: Array, output: Array, targets: Array, real: Array) -> Array:
            return cross_entropy_sum(hidden, output, targets, real, compute.tiles.loss, compute.platform)[None, None]

        output = compute.cast(self.embedding[...].T if self.output is None else self.output[...])
        inputs = (hidden, (*LOSS_TOKENS, None)), (output, (None, None)), (targets, LOSS_TOKENS), (real, LOSS_TOKENS)
        return compute.on_shards(shard_loss, LOSS_TOKENS, *inputs).sum()
