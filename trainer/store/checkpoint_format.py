"""A checkpoint's files, in Orbax's layout: Zarr arrays in one OCDBT store for each host, and an index over them all.

Orbax reads the arrays onto the devices. They are written with TensorStore, as Orbax does it, because Orbax's own save
cannot repeat one host's failed write, waits for ever on a host that has failed, and takes its path for a glob pattern.
"""

import asyncio
import json
import math
import posixpath
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from jax import Array, lax
from jax.sharding import Sharding

from llmtrain.trainer.store.checkpoint_files import CONTEXT, delete_folder, files_in, results, retried_in_store, url_of

Index = tuple[slice, ...]

POSITION = "data"  # the data position's name among the checksums
WHOLE_MARK = "commit_success.txt"
HOST_STORE = "ocdbt.process_"
MAX_CHUNK_BYTES = 2**28
MIN_SLICE_BYTES = 2**20
READ_BYTES = 2**32  # of host memory, for the arrays that are read at once
WRITING = {
    "config": {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8, "manifest_kind": "single"},
    "assume_config": True,
    "target_data_file_size": MAX_CHUNK_BYTES,
}


@jax.jit
def _sum_words(arrays: dict[str, Array]) -> dict[str, Array]:
    """A checksum of each array, because TensorStore does not notice changed bytes.

    The checksum is the same on any mesh, since integers add in any order.
    """
    words = {name: lax.bitcast_convert_type(array, jnp.uint32) for name, array in arrays.items()}
    return {name: (each ^ (each >> 15)).sum() for name, each in words.items()}


def checksums(arrays: dict[str, Array]) -> dict[str, int]:
    return {name: int(total) for name, total in jax.device_get(_sum_words(arrays)).items()}


def position_checksum(position: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(position, sort_keys=True).encode())


def _open_store(base: str | dict[str, Any], context: ts.Context, **options: Any) -> ts.KvStore:
    spec = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index", **options}
    return ts.KvStore.open(spec, context=context).result()


class HostPart(NamedTuple):
    """What one host writes of one array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    piece_shape: tuple[int, ...]  # the same on all hosts
    pieces: list[tuple[Index, Array | np.ndarray]]  # on the devices at first, and in host memory after `copy_to_host`


def copy_to_host(arrays: dict[str, Array]) -> dict[str, HostPart]:
    parts = {name: _start_copy(array, turn) for turn, (name, array) in enumerate(arrays.items())}
    return {
        name: part._replace(pieces=[(index, np.asarray(piece)) for index, piece in part.pieces])
        for name, part in parts.items()
    }


def _start_copy(array: Array, turn: int) -> HostPart:
    """Starts copying the pieces that this host writes.

    The replicas of a large shard each take a slice of it. Any other shard goes to the one replica that `turn` picks.
    """
    shape = list(array.sharding.shard_shape(array.shape))
    replicas = array.sharding.num_devices * math.prod(shape) // array.size
    axis = None
    if replicas > 1 and math.prod(shape) * array.dtype.itemsize >= replicas * MIN_SLICE_BYTES:
        axis = next((axis for axis, size in enumerate(shape) if size % replicas == 0), None)
    if axis is not None:
        shape[axis] //= replicas
    pieces = []
    for shard in array.addressable_shards:
        piece, starts = shard.data, [span.start or 0 for span in shard.index]
        if axis is not None:
            offset = shard.replica_id * shape[axis]
            piece = lax.dynamic_slice_in_dim(piece, offset, shape[axis], axis)
            starts[axis] += offset
        elif shard.replica_id != turn % replicas:
            continue
        if shard.device.platform == "gpu":  # a GPU copies to pinned memory several times faster
            piece = jax.device_put(piece, piece.sharding.with_memory_kind("pinned_host"))
        else:
            piece.copy_to_host_async()
        pieces.append((tuple(slice(at, at + size) for at, size in zip(starts, shape, strict=True)), piece))
    return HostPart(array.shape, array.dtype, tuple(shape), pieces)


def _chunk_shape(part: HostPart) -> list[int]:
    """A chunk's shape divides a piece's, so that no two hosts write to one chunk."""
    chunk = list(part.piece_shape)
    for axis, size in enumerate(chunk):
        most = MAX_CHUNK_BYTES // (part.dtype.itemsize * math.prod(chunk[axis + 1 :]))
        chunk[axis] = next(length for length in range(max(1, min(size, most)), 0, -1) if size % length == 0)
    return chunk


def write_parts(checkpoint: Path, host: int, parts: dict[str, HostPart]) -> None:
    """Writes one host's store, whatever an earlier attempt left there, and reads back the end of each chunk."""
    folder = checkpoint / "state" / f"{HOST_STORE}{host}"
    # Nothing reads a draft, so its files need no rename, which is slow on a mounted bucket.
    context = ts.Context(CONTEXT | {"file_io_locking": {"mode": "non_atomic"}})
    delete_folder(folder)
    store, transaction = _open_store(url_of(folder), context, **WRITING), ts.Transaction(atomic=True)
    writes: list[Any] = []
    for name, part in parts.items():
        # Compression would save a fourteenth of the bytes, for more CPU time than all the rest of a save.
        metadata = {"shape": part.shape, "chunks": _chunk_shape(part), "compressor": None}
        array = ts.open(
            {"driver": "zarr", "metadata": metadata, "store_data_equal_to_fill_value": True},
            kvstore=store / f"{name}/",
            dtype=part.dtype,
            open=True,
            assume_metadata=True,
            context=context,
            transaction=transaction,
        ).result()
        if host == 0:  # with `create`, a write whose reply was lost would fail as ALREADY_EXISTS
            described = json.dumps(array.spec().to_json()["metadata"])
            writes.append(store.with_transaction(transaction).write(f"{name}/.zarray", described))
        writes += [array[at].write(piece, can_reference_source_data_indefinitely=True) for at, piece in part.pieces]
    results(writes)
    transaction.commit_sync()
    _read_back(folder, parts)


def _read_back(folder: Path, parts: dict[str, HostPart]) -> None:
    """Reads the last byte of each chunk, in a new context so that no cache can answer."""
    store = _open_store(url_of(folder), ts.Context(CONTEXT))
    sizes = {name: math.prod(_chunk_shape(part)) * part.dtype.itemsize for name, part in parts.items()}
    chunks = _chunks(store)
    results([store.read(key, byte_range=slice(sizes[name] - 1, sizes[name])) for key, name in chunks.items()])


def _chunks(store: ts.KvStore) -> dict[str, str]:
    """From each chunk's key to its array's name."""
    keys = (key.decode() for key in store.list().result())
    return {key: posixpath.dirname(key) for key in keys if not key.endswith("/.zarray")}


def _merge(merged: ts.KvStore, stores: list[ts.KvStore]) -> None:
    """Makes an index that points into the hosts' stores. No chunk is copied."""
    transaction = ts.Transaction(atomic=True)
    results([store.experimental_copy_range_to(merged.with_transaction(transaction)) for store in stores])
    transaction.commit_sync()


def write_index(checkpoint: Path, hosts: int, sums: dict[str, int], position: dict[str, Any]) -> None:
    """Writes the index and the small files, once every host has written its store."""
    state, context = url_of(checkpoint / "state"), ts.Context(CONTEXT)
    stores = [_open_store(f"{state}{HOST_STORE}{host}/", context) for host in range(hosts)]
    _merge(_open_store(state, context, **WRITING), stores)
    array = {"value_type": "np.ndarray", "skip_deserialize": False}
    tree = {str((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": array} for name in sums}
    handlers = {
        "state": "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler",
        "data": "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler",
    }
    layout = {"use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    contents = {
        "data/metadata": position,
        "checksums/metadata": sums | {POSITION: position_checksum(position)},
        # Only Orbax reads the rest.
        "state/_METADATA": {"tree_metadata": tree, **layout},
        "_CHECKPOINT_METADATA": {"item_handlers": handlers | {"checksums": handlers["data"]}},
        **{f"{item}/{WHOLE_MARK}": {} for item in ("state", "data", "checksums")},
    }
    files = files_in(checkpoint)
    results([files.write(name, json.dumps(content)) for name, content in contents.items()])


class StoredCheckpoint:
    """Reads a checkpoint, and never writes to it. Damage raises a ValueError."""

    def __init__(self, path: Path) -> None:
        self._files, self._context = files_in(path), ts.Context(CONTEXT)
        self.checksums: dict[str, int] = self._read_json("checksums/metadata")
        self.names = [name for name in self.checksums if name != POSITION]
        state = url_of(path / "state")
        if self._files.read("state/manifest.ocdbt").result().state == "value":
            self._store = _open_store(state, self._context)
            return
        # Under a path with glob characters, format 1 wrote no index, so one is made in memory.
        host_stores = [each.name for each in (path / "state").iterdir() if each.name.startswith(HOST_STORE)]
        base = {"driver": "kvstack", "layers": [{"base": state}, {"base": "memory://d/", "prefix": "d/"}]}
        self._store = _open_store(base, self._context, manifest="memory://manifest/", **WRITING)
        _merge(self._store, [_open_store(base | {"path": f"{name}/"}, self._context) for name in host_stores])

    def _read_json(self, name: str) -> dict[str, Any]:
        found = self._files.read(name).result()
        if found.state != "value":
            raise ValueError(f"{name} is missing")
        try:
            return {**json.loads(found.value)}
        except (ValueError, TypeError):
            raise ValueError(f"{name} is not a JSON object") from None

    def position(self) -> dict[str, Any]:
        position = self._read_json("data/metadata")
        if self.checksums.get(POSITION) != position_checksum(position):
            raise ValueError("the data position is damaged, as its checksum has changed")
        return position

    def open(self, names: list[str]) -> dict[str, ts.TensorStore]:
        spec = {"driver": "zarr", "fill_missing_data_reads": False}
        opening = [ts.open(spec, kvstore=self._store / f"{name}/", read=True, context=self._context) for name in names]
        return dict(zip(names, results(opening), strict=True))

    def check_complete(self) -> None:
        """Reads the index and the small files, and no chunk."""
        self.position()
        found = Counter(_chunks(self._store).values())
        for name, array in self.open(self.names).items():
            chunk: Any = array.chunk_layout.read_chunk.shape or ()  # TensorStore's type allows None for a size
            chunks = array.size // math.prod(chunk)
            if found[name] != chunks:
                raise ValueError(f"{name} has {found[name]} of its {chunks} chunks")


def read_arrays(stored: dict[str, ts.TensorStore], wanted: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
    """Each array gets the sharding that `wanted` gives it, or else goes on one device. A host reads only its shards."""
    shardings = {name: like.sharding or jax.device_put(0).sharding for name, like in wanted.items()}
    groups: list[dict[str, ts.TensorStore]] = [{}]
    room = READ_BYTES
    for name, sharding in shardings.items():
        array = stored[name]
        elements = min(array.size, math.prod(sharding.shard_shape(array.shape)) * len(sharding.addressable_devices))
        size = elements * array.dtype.numpy_dtype.itemsize
        if size > room:
            groups.append({})
            room = READ_BYTES
        groups[-1][name] = array
        room -= size
    arrays: dict[str, Array] = {}
    for group in groups:
        arrays |= retried_in_store(partial(_read_together, group, shardings))
    return arrays


def _read_together(stored: dict[str, ts.TensorStore], shardings: dict[str, Sharding]) -> dict[str, Array]:
    from orbax.checkpoint.serialization import async_deserialize  # slow to import, and a new run reads nothing

    async def read_all() -> list[Any]:
        reads = (async_deserialize(shardings[name], array.spec(retain_context=True)) for name, array in stored.items())
        return await asyncio.gather(*reads, return_exceptions=True)

    with ThreadPoolExecutor(1) as pool:  # the calling thread may have an event loop of its own
        outcomes = pool.submit(asyncio.run, read_all()).result()
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome.__cause__ or outcome  # Orbax wraps TensorStore's error in a plain Exception
    return jax.block_until_ready({name: array for name, (array, _) in zip(stored, outcomes, strict=True)})
