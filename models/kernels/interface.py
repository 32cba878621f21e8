"""What a model asks of its kernels. Each kernel works on one device's shard, and knows nothing of the mesh's rules."""

from typing import NamedTuple, Protocol

from jax import Array

from llmtrain.presets.rules import MeshAxes


class AttentionMask(NamedTuple):
    """Each query sees the keys from its `first_key` to its `last_key`, both included.

    The arrays are [batch, queries], and hold indices into the row's keys. Each is non-decreasing along a row.
    """

    first_key: Array
    last_key: Array
    document_start: Array

    @property
    def is_whole_documents(self) -> bool:
        """Whether each query sees its document from the start, which is all that some kernels can do."""
        return self.first_key is self.document_start  # identity, since this is decided while tracing


class Matmul(Protocol):
    def __call__(self, x: Array, weight: Array, /) -> Array:
        """[..., inputs] times [inputs, outputs], in the precision of `x`."""


class AttentionKernel(Protocol):
    def __call__(self, q: Array, k: Array, v: Array, mask: AttentionMask, scale: float, run_length: int, /) -> Array:
        """Returns [batch, queries, heads, value size].

        `q` is [batch, queries, heads, key size], `k` is [batch, keys, kv_heads, key size], and `v` is
        [batch, keys, kv_heads, value size]. The queries come in runs of `run_length` consecutive tokens. There is one
        run, except under context parallelism.
        """


class ExpertsKernel(Protocol):
    def __call__(self, x: Array, experts: Array, gates: Array, gate_up: Array, down: Array, /) -> Array:
        """For each token of `x`, which is [..., width], the gated sum of its experts' outputs.

        `experts` and `gates` are [..., top_k], and an id past the last expert is padding. `gate_up` is
        [experts, width, 2, hidden], and `down` is [experts, hidden, width].
        """


class GroupedMatmul(Protocol):
    def __call__(self, rows: Array, weights: Array, /, group_sizes: Array) -> Array:
        """[rows, inputs], sorted by group, times each group's matrix of [groups, inputs, outputs].

        The rows after the last group give zeros.
        """


class AllToAll(Protocol):
    def __call__(self, rows: Array, sent: Array, received: Array, axes: MeshAxes, /) -> Array:
        """Sends an equal block of `rows` to each device along `axes`, and receives one from each.

        `sent` and `received` are [devices], and count the rows at the start of each block that must arrive.
        """


class Kernels(NamedTuple):
    matmul: Matmul
    attention: AttentionKernel
    experts: ExpertsKernel
    all_to_all: AllToAll
    loss_chunk: int  # how many tokens have logits at a time
    notes: tuple[str, ...] = ()  # for the user, on any kernel that is not the usual one
