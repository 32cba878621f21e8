"""RMSNorm."""

from flax import nnx
from jax import Array

from llmtrain.models.kernels.pointwise import rms_norm
from llmtrain.models.parallel.sharding import RESIDUAL
from llmtrain.models.weights import ParamFactory, Role, Weight


class RMSNorm(nnx.Module):
    def __init__(self, params: ParamFactory, size: int, eps: float) -> None:
        self.scale = params.constant(Weight((size,), ("norm",), Role.NORM, RESIDUAL, init_mean=1.0))
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        """`x` is [..., size]."""
        return rms_norm(x, self.scale[...], self.eps)
