"""Which version of each kernel a platform gets."""

from functools import partial
from typing import NamedTuple

from jax import Array

from llmtrain.models.kernels.all_to_all import padded_all_to_all, ragged_all_to_all
from llmtrain.models.kernels.grouped_experts import grouped_experts
from llmtrain.models.kernels.interface import AttentionMask, Kernels
from llmtrain.models.kernels.matmul import cpu_matmul, matmul
from llmtrain.models.kernels.portable.attention import attention
from llmtrain.models.kernels.portable.experts import tiled_experts


class Tiles(NamedTuple):
    """How many tokens each portable kernel handles at a time."""

    least_attention: int
    most_attention: int
    loss: int
    experts: int
    experts_together: int  # how many experts share one batched product


CPU_TILES = Tiles(128, 512, loss=512, experts=192, experts_together=4)  # near the size of the processor's cache
ACCELERATOR_TILES = Tiles(1024, 1024, loss=4096, experts=1024, experts_together=1)  # enough work to hide a launch


def portable_kernels(platform: str) -> Kernels:
    tiles = CPU_TILES if platform == "cpu" else ACCELERATOR_TILES

    def attend(q: Array, k: Array, v: Array, mask: AttentionMask, scale: float, run_length: int) -> Array:
        # Half of each block on the diagonal is masked, so short rows get small blocks.
        block = min(max(k.shape[1] // 4, tiles.least_attention), tiles.most_attention, run_length)
        return attention(q, k, v, mask.first_key, mask.last_key, scale, block, platform)

    return Kernels(
        matmul=cpu_matmul if platform == "cpu" else matmul,
        attention=attend,
        experts=partial(tiled_experts, tile=tiles.experts, together=tiles.experts_together, platform=platform),
        all_to_all=padded_all_to_all,
        loss_chunk=tiles.loss,
    )


def fused_kernels(platform: str) -> Kernels:
    return _tpu_kernels() if platform == "tpu" else _gpu_kernels()


def _gpu_kernels() -> Kernels:
    """The all-to-all stays padded, because XLA's ragged one has crashed, given NaN gradients and crawled on GPUs."""
    from llmtrain.models.kernels.gpu import attention, grouped_matmul

    def attend(q: Array, k: Array, v: Array, mask: AttentionMask, scale: float, run_length: int) -> Array:
        tuning = attention.tuning_for(key_size=q.shape[3])
        return attention.attention(q, k, v, mask.first_key, mask.last_key, scale, tuning)

    multiply = partial(grouped_matmul.grouped_matmul, blocks=grouped_matmul.BLOCKS)
    return portable_kernels("gpu")._replace(attention=attend, experts=partial(grouped_experts, grouped_matmul=multiply))


def _tpu_kernels() -> Kernels:
    from llmtrain.models.kernels import tpu

    portable = portable_kernels("tpu")

    def attend(q: Array, k: Array, v: Array, mask: AttentionMask, scale: float, run_length: int) -> Array:
        # Splash attention knows only a causal mask over whole rows, with an id for each document.
        if run_length < k.shape[1] or not mask.is_whole_documents:
            return portable.attention(q, k, v, mask, scale, run_length)
        return tpu.attention(q, k, v, mask.document_start, scale)

    experts = partial(grouped_experts, grouped_matmul=tpu.grouped_matmul)
    return portable._replace(attention=attend, experts=experts, all_to_all=ragged_all_to_all)
