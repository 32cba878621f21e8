"""A matrix product on a mesh."""

from flax import nnx
from jax import Array

from llmtrain.models.kernels.remat import keep_product
from llmtrain.models.parallel.compute import Compute
from llmtrain.models.parallel.sharding import activation_spec
from llmtrain.models.weights import Output, ParamFactory, Role, Weight
from llmtrain.presets.layout import LogicalAxes, Spec
from llmtrain.presets.rules import without


class Linear(nnx.Module):
    """The arguments are fields of its `Weight`."""

    def __init__(
        self,
        params: ParamFactory,
        shape: tuple[int, int],
        logical: LogicalAxes,
        activation: LogicalAxes,
        output: Output = Output.KEPT,
        shares_input: bool = False,
    ) -> None:
        weight = Weight(shape, logical, Role.MATRIX, activation, output=output, shares_input=shares_input)
        self.weight = params.normal(weight)

    def __call__(self, x: Array, compute: Compute) -> Array:
        return apply_weight(x, self.weight, compute)


def apply_weight(x: Array, weight: nnx.Variable, compute: Compute) -> Array:
    """From [batch, length, inputs] to [batch, length, outputs]."""
    batch, length, *_ = activation_spec(weight.description.activation, compute.layout, x.shape[1])
    return project(x, weight[...], weight.description.logical[-2:], (batch, length), compute)


def project(x: Array, matrix: Array, logical: LogicalAxes, tokens: Spec, compute: Compute) -> Array:
    """[batch, length, m] times an [m, n] matrix with these `logical` axes. `tokens` is the spec of batch and length.

    A mesh axis that divides the tokens is FSDP, and the matrix is gathered over it. Any other axis of the matrix is
    tensor parallelism, and stays split. Doing this by hand keeps the collectives predictable. Partitioned
    automatically, some meshes of four axes give wrong results.
    """
    batch, length = tokens
    input_axes, output_axes = (without(axes, batch + length) for axes in compute.layout.spec(logical))

    def on_device(x: Array, matrix: Array) -> Array:
        return compute.sum_over(compute.kernels.matmul(x, matrix), input_axes)

    operand = compute.weight(matrix, logical, (input_axes, output_axes), x.dtype.name)
    out = compute.on_shards(on_device, (batch, length, output_axes), (x, (batch, length, input_axes)), operand)
    return keep_product(out)
