"""One decoder layer: attention, then an MLP or experts, each after a norm and added to the residual stream."""

from flax import nnx
from jax import Array

from llmtrain.models.layers.attention import Attend, GroupedQueryAttention, LatentAttention, attend_in_row
from llmtrain.models.layers.mlp import GatedMlp
from llmtrain.models.layers.moe import MixtureOfExperts
from llmtrain.models.layers.norm import RMSNorm
from llmtrain.models.layers.rope import Positions
from llmtrain.models.layers.router import RouterStats
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.sharding import RESIDUAL
from llmtrain.models.pattern import LayerKind
from llmtrain.models.weights import ParamFactory
from llmtrain.presets.schema import ModelConfig


class Layer(nnx.Module):
    def __init__(self, params: ParamFactory, config: ModelConfig, kind: LayerKind) -> None:
        width, eps = config.width, config.norm_eps
        attention = LatentAttention if kind.attention.mla else GroupedQueryAttention
        self.attention_norm = RMSNorm(params, width, eps)
        self.attention = attention(params, width, eps, kind.attention)
        self.mlp_norm = RMSNorm(params, width, eps)
        self.mlp = MixtureOfExperts(params, width, kind.moe) if kind.moe else GatedMlp(params, width, config.mlp_width)

    def __call__(
        self, x: Array, positions: Positions, real: Array, compute: Compute, attend: Attend = attend_in_row
    ) -> tuple[Array, RouterStats | None]:
        """`x` is [batch, length, width]. `real` is [batch, length], and false for padding."""
        x = compute.shard(x + self.attention(self.attention_norm(x), positions, compute, attend), RESIDUAL)
        if isinstance(self.mlp, MixtureOfExperts):
            update, stats = self.mlp(self.mlp_norm(x), real, compute)
        else:
            update, stats = self.mlp(self.mlp_norm(x), compute), None
        return compute.shard(x + update, RESIDUAL), stats
