"""The kernels that a model calls, and which version of each a platform gets."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jax import Array

from llmtrain.models.kernels.all_to_all import all_to_all, ragged_all_to_all
from llmtrain.models.kernels.grouped_experts import GroupedMatmul, routed_experts
from llmtrain.models.kernels.portable.attention import attention
from llmtrain.models.kernels.portable.experts import tiled_experts
from llmtrain.models.kernels.portable.loss import cross_entropy_sum


class Tiles(NamedTuple):
    """How many tokens each portable kernel handles at a time."""

    attention: tuple[int, int]  # the least and the most
    loss: int
    experts: int
    experts_together: int


CPU_TILES = Tiles(attention=(128, 512), loss=512, experts=192, experts_together=4)  # near the cache's size
ACCELERATOR_TILES = Tiles((1024, 1024), loss=4096, experts=1024, experts_together=1)  # enough to hide a launch


class Kernels(NamedTuple):
    attention: Callable[..., Array]  # (q, k, v, first_key, last_key, scale, run)
    experts: Callable[..., Array]  # (x, experts, gates, gate_up, down)
    loss: Callable[..., Array]  # (hidden, output, targets, scored, vocab_axes)
    swap: Callable[..., Array] = all_to_all  # (rows, sent, received, axes)
    notes: tuple[str, ...] = ()  # for the user, on any that is not the usual one


def portable_kernels(platform: str) -> Kernels:
    tiles = CPU_TILES if platform == "cpu" else ACCELERATOR_TILES

    def attend(q: Array, k: Array, v: Array, first_key: Array, last_key: Array, scale: float, run: int) -> Array:
        """The queries come in runs of `run` consecutive tokens."""
        least, most = tiles.attention
        block = min(max(k.shape[1] // 4, least), most, run)  # half of each block on the diagonal is wasted
        return attention(q, k, v, first_key, last_key, scale, block, platform)

    return Kernels(
        attend,
        partial(tiled_experts, tile=tiles.experts, together=tiles.experts_together, platform=platform),
        partial(cross_entropy_sum, chunk=tiles.loss, platform=platform),
    )


def fused_kernels(platform: str) -> Kernels:
    """The portable loss stays: it is three large products, which the accelerators' own libraries run at full speed."""
    portable = portable_kernels(platform)
    multiply: GroupedMatmul
    swap: Callable[..., Array]
    if platform == "tpu":
        from llmtrain.models.kernels import tpu

        def attend(q: Array, k: Array, v: Array, first_key: Array, last_key: Array, scale: float, run: int) -> Array:
            if run < k.shape[1]:
                return portable.attention(q, k, v, first_key, last_key, scale, run)
            return tpu.attention(q, k, v, first_key, scale)

        multiply, swap = tpu.grouped_matmul, ragged_all_to_all
    else:
        from llmtrain.models.kernels.gpu import attention, grouped_matmul

        def attend(q: Array, k: Array, v: Array, first_key: Array, last_key: Array, scale: float, run: int) -> Array:
            return attention.attention(q, k, v, first_key, last_key, scale, attention.tuning_for(q.shape[3]))

        multiply = partial(grouped_matmul.grouped_matmul, blocks=grouped_matmul.BLOCKS)
        swap = all_to_all  # XLA's ragged all-to-all has crashed, given NaN gradients and crawled on GPUs
    experts = partial(routed_experts, grouped_matmul=multiply)
    return Kernels(attend, experts, portable.loss, swap)
