"""Text to token ids, with each document marked once at its start and once at its end."""

import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llmtrain.data.readers.base import Row
from llmtrain.presets.errors import UserError
from llmtrain.presets.paths import local_path


class Tokenizer(ABC):
    vocab_size: int
    bos: int
    eos: int
    fingerprint: str
    marks_ids = True

    @abstractmethod
    def encode(self, texts: list[str]) -> Sequence[np.ndarray]:
        """Ids without any added marks."""

    @abstractmethod
    def decode(self, ids: np.ndarray, foreign: bool) -> str:
        """`foreign` ids were read from a file, not made by this tokenizer."""

    def documents(self, rows: Sequence[Row], vocab_size: int | None, holds_ids: bool) -> list[np.ndarray]:
        """Each row's ids, marked. An id outside the model's vocabulary is refused, because JAX would not raise."""
        if holds_ids:  # a null is then an empty list, not an empty text
            rows = [row._replace(value=np.empty(0, int)) if row.value is None else row for row in rows]
        encoded = iter(self.encode([row.value or "" for row in rows if not isinstance(row.value, np.ndarray)]))
        limit, documents = vocab_size or 2**31, []
        for file, number, value in rows:
            given = isinstance(value, np.ndarray)
            ids = value if isinstance(value, np.ndarray) else next(encoded)
            document = self.mark(ids) if self.marks_ids or not given else ids
            if (
                (given or limit < self.vocab_size)
                and len(document)
                and not 0 <= document.min() <= document.max() < limit
            ):
                raise UserError(
                    f"{file}, row {number} holds the id {document.min() if document.min() < 0 else document.max()}, "
                    f"outside the vocabulary of {limit}. Set data.tokenizer or model.vocab_size to fit the data."
                )
            documents.append(document.astype(np.int32))
        return documents

    def mark(self, ids: np.ndarray) -> np.ndarray:
        """[bos, *ids, eos]. A row that holds its own marks does not get them twice."""
        ids = ids[1:] if len(ids) and ids[0] == self.bos else ids
        ids = ids[:-1] if len(ids) and ids[-1] == self.eos else ids
        document = np.empty(len(ids) + 2, np.int64)  # wide, so that no bad id wraps round into a good one
        document[0], document[1:-1], document[-1] = self.bos, ids, self.eos
        return document


class ByteTokenizer(Tokenizer):
    vocab_size, bos, eos, fingerprint = 258, 256, 257, "bytes"
    marks_ids = False  # as the default, it knows nothing of the vocabulary that a file's ids are from

    def encode(self, texts: list[str]) -> Sequence[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: np.ndarray, foreign: bool) -> str:
        return " ".join(map(str, ids)) if foreign else bytes(ids[ids < 256].tolist()).decode(errors="replace")


class HuggingFaceTokenizer(Tokenizer):
    """`name` is a model on the hub, a folder that holds tokenizer.json, or that file."""

    def __init__(self, name: str) -> None:
        import tokenizers

        self.name = name = str(local_path(name))
        path = Path(name) if Path(name).is_file() else self._fetch("tokenizer.json")
        if path is None:
            raise UserError(f"data.tokenizer: {name} has no tokenizer.json. Save one there with save_pretrained.")
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path)).compile()
        except Exception as error:  # the library raises plain Exception
            raise UserError(f"data.tokenizer: {path} is not a tokenizer.json file: {error}") from None
        self.vocab_size = max(self.backend.get_vocab().values()) + 1
        self.bos, self.eos = self._find_marks()
        self.fingerprint = f"checksum {zlib.crc32(path.read_bytes()):08x}, bos {self.bos}, eos {self.eos}"

    def encode(self, texts: list[str]) -> Sequence[np.ndarray]:
        # A tokenizer.json may ask for truncation or padding; either would corrupt packed documents.
        encodings = self.backend.encode_batch(texts, add_special_tokens=False, padding=None, truncation=None)
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def decode(self, ids: np.ndarray, foreign: bool) -> str:
        return self.backend.decode(ids.tolist())

    def _find_marks(self) -> tuple[int, int]:
        """Named in tokenizer_config.json, else added by the tokenizer itself, else numbered in config.json."""
        plain = list(self.encode(["a"])[0])
        added = self.backend.encode_batch(["a"], padding=None, truncation=None)[0].ids
        named = self._read_json("tokenizer_config.json")

        def find(mark: str, end: int) -> int | None:
            token = named.get(f"{mark}_token")
            if token := token.get("content") if isinstance(token, dict) else token:
                return self.backend.token_to_id(token)
            if added and added[end] not in plain:
                return added[end]
            number = self._read_json("config.json").get(f"{mark}_token_id")
            return number[0] if isinstance(number, list) else number

        bos, eos = find("bos", 0), find("eos", -1)
        if eos is None or not all(0 <= mark < self.vocab_size for mark in (bos or 0, eos)):
            raise UserError(
                f"data.tokenizer: {self.name} has no end-of-text token in its vocabulary. "
                'Name one as "eos_token" in a tokenizer_config.json beside tokenizer.json.'
            )
        return eos if bos is None else bos, eos

    def _read_json(self, filename: str) -> dict[str, Any]:
        path = self._fetch(filename)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"data.tokenizer: {path} is not a JSON object: {error}") from None

    def _fetch(self, filename: str) -> Path | None:
        local = Path(self.name)
        if local.exists():
            path = (local if local.is_dir() else local.parent) / filename
            return path if path.is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            if filename != "tokenizer.json" and _known_to_be_absent(self.name, filename):
                return None
            raise UserError(
                f"data.tokenizer: {self.name} is not 'bytes' or a path, and the Hugging Face hub did not give it "
                f"({type(error).__name__}). Check the name and the connection; a gated model needs HF_TOKEN."
            ) from None


def _known_to_be_absent(model: str, filename: str) -> bool:
    """Whether an earlier download found that the model lacks this file, which matters when offline."""
    from huggingface_hub import try_to_load_from_cache

    return not isinstance(try_to_load_from_cache(model, filename), str | None)


def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)
