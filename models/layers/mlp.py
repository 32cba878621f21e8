"""The SwiGLU MLP of a dense layer, which is also the shared expert of an MoE layer."""

from flax import nnx
from jax import Array

from llmtrain.models.kernels.pointwise import swiglu
from llmtrain.models.layers.linear import Linear
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.sharding import MLP_HIDDEN, activation_spec
from llmtrain.models.weights import Output, ParamFactory
from llmtrain.presets.layout import LogicalAxes


class GatedMlp(nnx.Module):
    def __init__(
        self,
        params: ParamFactory,
        width: int,
        hidden: int,
        logical: LogicalAxes = ("embed", "mlp"),
        activation: LogicalAxes = MLP_HIDDEN,
    ) -> None:
        """`logical` names the width and the hidden size in the weights. `activation` is for the hidden activation."""
        self.activation = activation
        self.gate = Linear(params, (width, hidden), logical, activation)
        self.up = Linear(params, (width, hidden), logical, activation, Output.HIDDEN, shares_input=True)
        self.down = Linear(params, (hidden, width), logical[::-1], activation, Output.DROPPED)

    def __call__(self, x: Array, compute: Compute) -> Array:
        """From [batch, length, width] to the same."""
        spec = activation_spec(self.activation, compute.layout, x.shape[1])
        gate = compute.constrain(self.gate(x, compute), spec)
        up = compute.constrain(self.up(x, compute), spec)
        return self.down(compute.cast(swiglu(gate, up)), compute)
