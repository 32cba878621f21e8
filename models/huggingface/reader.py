"""Reads a Hugging Face model's safetensors into a mesh, one device's shard of one weight at a time."""

import json
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from llmtrain.models.huggingface.config import fp8_blocks
from llmtrain.models.huggingface.names import OUTER, TensorPlace, tensor_places
from llmtrain.models.weights import Weights
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import ModelFiles
from llmtrain.presets.schema import ModelConfig

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16, "F8_E4M3": jnp.float8_e4m3fn}
SCALES = "_scale_inv"
BAND = 128  # rows that are transposed together, few enough to stay in the processor's cache


class Stored(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Reader:
    def __init__(self, source: str, model: ModelConfig, weights: Weights) -> None:
        """Checks that the files hold the `weights` and nothing else. A file is downloaded when first needed."""
        self.files, self.model = ModelFiles(source), model
        fields = self.files.read_json("config.json")
        self.blocks = fp8_blocks(fields)
        interleaved = bool(fields.get("rope_interleave", True))
        self.places = {name: list(tensor_places(model, name, each, interleaved)) for name, each in weights.items()}
        self._headers: dict[str, dict[str, Stored]] = {}
        self.file_of = self._list_tensors()
        prediction_layers = fields.get("num_nextn_predict_layers", fields.get("num_mtp_layers", 1))
        self._check_names(prediction_layers if model.mla and isinstance(prediction_layers, int) else 0)

    def read(self, wanted: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
        """`wanted` gives each weight's shape, type and sharding."""
        with ThreadPoolExecutor() as pool:
            return {name: self._read_weight(name, like, pool) for name, like in wanted.items()}

    def _read_weight(self, name: str, like: jax.ShapeDtypeStruct, pool: ThreadPoolExecutor) -> Array:
        holders = defaultdict(list)  # from a region of the weight, as a range for each dimension, to its devices
        for device, index in like.sharding.addressable_devices_indices_map(like.shape).items():
            region = tuple(range(size)[part] for size, part in zip(like.shape, index, strict=True))
            holders[region].append(device)
        shards = []
        for region, devices in holders.items():
            shard = np.empty([len(span) for span in region], like.dtype)
            held = [place for place in self.places[name] if _overlaps(place, region)]
            for place in held:
                self._check_shape(place, like.shape)
            for job in [pool.submit(self._copy, place, region, shard) for place in held]:
                job.result()
            shards += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, shards)

    def _copy(self, place: TensorPlace, region: tuple[range, ...], shard: np.ndarray) -> None:
        """Copies the part of a tensor that lies in `region` into the `shard`, which holds just that region."""
        index: list[int | slice] = []
        spans = []
        for position, span in zip(place.position, region, strict=True):
            if isinstance(position, slice):  # a dimension of the tensor
                index.append(position)
                spans.append(span)
            else:  # a layer or an expert
                index.append(position - span.start)
        target = shard[tuple(index)]
        if place.transposed:
            target, spans = target.T, spans[::-1]
        row_span = spans[0]
        columns = spans[1] if len(spans) > 1 else None

        tensor = self._map(place.name)
        if columns is not None:
            tensor = tensor[:, columns.start : columns.stop]
        scales = self._map(place.name + SCALES) if tensor.itemsize == 1 else None  # for FP8
        rows = np.array(row_span) if place.rows is None else place.rows[row_span.start : row_span.stop]
        for first in range(0, len(rows), BAND):
            band = rows[first : first + BAND]
            values = tensor[band].astype(np.float32, copy=False)
            if scales is not None and self.blocks:
                block_rows, block_columns = self.blocks
                values *= scales[band // block_rows][:, np.array(columns) // block_columns]
            target[first : first + BAND] = values

    def _map(self, name: str) -> np.ndarray:
        """Memory-maps a tensor. This is done by hand, because safetensors cannot give NumPy an FP8 tensor."""
        path, offset, dtype, shape = self._stored(name)
        return np.asarray(np.memmap(path, DTYPES[dtype], "r", offset, shape))

    def _stored(self, name: str) -> Stored:
        stored = self._header(self.file_of[name]).get(name) if name in self.file_of else None
        if not stored:
            raise self._missing(name)
        if stored.dtype not in DTYPES:
            raise UserError(f"{name} in {stored.path} is {stored.dtype}. These types can be read: {', '.join(DTYPES)}.")
        return stored

    def _missing(self, name: str) -> UserError:
        return UserError(f"{self.files.name} lacks the tensor {name}. Download or save the model again.")

    def _header(self, filename: str) -> dict[str, Stored]:
        from safetensors import SafetensorError, safe_open  # late, as a run from random weights needs none

        if filename not in self._headers:
            if not (path := self.files.path(filename)):
                raise UserError(f"{self.files.name} lacks the file {filename}. Download or save the model again.")
            try:
                with safe_open(path, "numpy"), path.open("rb") as file:  # the library checks the whole header
                    length = int.from_bytes(file.read(8), "little")
                    header = json.loads(file.read(length))
            except SafetensorError as error:
                raise UserError(f"{path} is not a whole safetensors file ({error}). Download it again.") from None
            header.pop("__metadata__", None)
            self._headers[filename] = {
                name: Stored(path, 8 + length + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
                for name, entry in header.items()
            }
        return self._headers[filename]

    def _list_tensors(self) -> dict[str, str]:
        shards = shard_index(self.files)
        return dict.fromkeys(self._header(SINGLE_FILE), SINGLE_FILE) if shards is None else shards

    def _check_names(self, prediction_layers: int) -> None:
        needed = {place.name for each in self.places.values() for place in each}
        if missing := needed - self.file_of.keys():
            raise self._missing(min(missing))
        skipped = range(self.model.layers, self.model.layers + prediction_layers)
        for name in sorted(self.file_of.keys() - needed):
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            if name.endswith("rotary_emb.inv_freq") or (layer and int(layer[1]) in skipped):
                continue
            scaled = name.removesuffix(SCALES)
            if scaled in needed and self._stored(scaled).dtype == "F8_E4M3":
                continue  # the scales of an FP8 tensor
            if name == OUTER["output"] and np.array_equal(self._map(name), self._map(OUTER["embedding"])):
                continue  # a tied embedding, saved twice
            if 0 not in self._stored(name).shape:
                raise UserError(f"{self.files.name} has the tensor {name}, for which its config.json leaves no place.")

    def _check_shape(self, place: TensorPlace, shape: tuple[int, ...]) -> None:
        sizes = tuple(size for at, size in zip(place.position, shape, strict=True) if isinstance(at, slice))
        expected = {place.name: sizes[::-1] if place.transposed else sizes}
        if self._stored(place.name).dtype == "F8_E4M3":
            if not self.blocks or len(sizes) != 2:
                raise UserError(f"{place.name} is FP8, but quantization_config gives no weight_block_size for it.")
            counts = (ceil_div(size, block) for size, block in zip(expected[place.name], self.blocks, strict=True))
            expected[place.name + SCALES] = tuple(counts)
        for name, wanted in expected.items():
            stored = self._stored(name)
            if stored.shape != wanted:
                raise UserError(f"{name} in {stored.path} has the shape {stored.shape}, but config.json says {wanted}.")


def shard_index(files: ModelFiles) -> dict[str, str] | None:
    """The file of each tensor, or None if a single file holds them all."""
    if files.path(SINGLE_FILE):
        return None
    listed = files.read_json(INDEX_FILE).get("weight_map")
    if isinstance(listed, dict):
        return {name: str(filename) for name, filename in listed.items()}
    raise UserError(
        f"{files.name} has no {SINGLE_FILE} and no index of shards. Pickled weights are never read, "
        "as they can run code: save the model as safetensors."
    )


def _overlaps(place: TensorPlace, region: tuple[range, ...]) -> bool:
    return all(isinstance(at, slice) or at in span for at, span in zip(place.position, region, strict=True))
