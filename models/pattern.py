"""Which layers a model has, in which order, and what each kind of layer costs and caches. It needs no JAX.

The decoder, the pipeline, generation, the count of FLOPs and the planner all read these descriptions.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from llmtrain.presets.schema import MlaConfig, ModelConfig, MoeConfig, RopeConfig

if TYPE_CHECKING:
    from jax import Array


@dataclass(frozen=True)
class AttentionKind:
    """A token's entry in the cache is `kv_heads` keys of `key_size`, and as many values of `value_size`."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    rotary_size: int  # the part of a key that RoPE rotates
    rope: RopeConfig
    qk_norm: bool
    mla: MlaConfig | None

    def first_visible_key(self, query: "Array", document_start: "Array") -> "Array":
        """A query sees the keys from this one up to its own. Every kernel and the cache take their mask from here.

        All are indices into a row. Returning `document_start` itself tells kernels that queries see whole documents.
        """
        return document_start

    def flops_per_token(self, length: int) -> float:
        """The forward pass's two products, for a row that is one document. Masked scores do not count."""
        mean_visible_keys = (length + 1) / 2
        return 2 * self.heads * (self.key_size + self.value_size) * mean_visible_keys


@dataclass(frozen=True)
class LayerKind:
    """Layers that are alike. Each of their weights is one array, with a leading dimension of layers."""

    name: str  # its weights' names begin with this, in checkpoints too
    layers: range  # their numbers in the model
    attention: AttentionKind
    moe: MoeConfig | None  # None for a dense MLP


@dataclass(frozen=True)
class Stack:
    """A *block* is one layer of each kind in `pattern`, in that order. A stack is a run of blocks.

    One block is compiled, and a scan or the pipeline repeats it.
    """

    name: str
    pattern: tuple[LayerKind, ...]

    def __post_init__(self) -> None:
        assert len({len(kind.layers) for kind in self.pattern}) == 1, "every block has one layer of each kind"

    @property
    def blocks(self) -> int:
        return len(self.pattern[0].layers)

    def layers_of(self, block: int) -> list[int]:
        return [kind.layers[block] for kind in self.pattern]


def stacks_of(model: ModelConfig) -> list[Stack]:
    """The model's layers from first to last: the dense ones, then those with experts."""
    attention = AttentionKind(
        heads=model.heads,
        kv_heads=model.key_heads,
        key_size=model.head_size + (model.mla.rope_dim if model.mla else 0),
        value_size=model.mla.value_dim if model.mla else model.head_size,
        rotary_size=model.rotary_size,
        rope=model.rope,
        qk_norm=model.qk_norm,
        mla=model.mla,
    )
    kinds = [
        LayerKind("dense_layers", range(model.dense_layers), attention, moe=None),
        LayerKind("moe_layers", range(model.dense_layers, model.layers), attention, model.moe),
    ]
    return [Stack(kind.name, pattern=(kind,)) for kind in kinds if kind.layers]


def layer_kinds(model: ModelConfig) -> list[LayerKind]:
    return [kind for stack in stacks_of(model) for kind in stack.pattern]


def pipelined_stack(model: ModelConfig) -> Stack:
    """Only the longest stack is pipelined. Another, such as DeepSeek's 3 dense layers, could not fill the stages."""
    return max(reversed(stacks_of(model)), key=lambda stack: stack.blocks)  # of two as long, the later one
