"""Text to token ids, with each document marked once at its start and once at its end."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from llmtrain.data.readers.base import Row
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import HubError, ModelFiles, json_bytes
from llmtrain.presets.paths import local_path

BESIDE_A_TOKENIZER = ("special_tokens_map.json", "chat_template.jinja", "generation_config.json", "config.json")


class Tokenizer(ABC):
    vocab_size: int
    bos: int
    eos: int
    fingerprint: str
    marks_ids = True

    @cached_property
    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The tokenizer as the files of a Hugging Face model."""

    @property
    def stops(self) -> list[int]:
        """The ids that end generation."""
        return [self.eos]

    def prompt(self, text: str) -> list[int]:
        return [self.bos, *self.encode([text])[0].tolist()]

    def stream(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """The text of `ids` as they arrive, in whole characters. A token's text may depend on the one before."""
        context, new = prompt, []
        for each in ids:
            new.append(each)
            if not (text := self._spell(context + new)).endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(self._spell(context)) :]
                context, new = new, []
        yield self._spell(context + new)[len(self._spell(context)) :]

    def _spell(self, ids: list[int]) -> str:
        return self.decode(np.array(ids, int), foreign=False)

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

    @cached_property
    def files(self) -> dict[str, bytes]:
        """A byte-level BPE without merges. That format spells the bytes that do not print as the letters from U+100."""
        unprintable = [*range(33), *range(127, 161), 173]
        vocabulary = {chr(256 + unprintable.index(byte) if byte in unprintable else byte): byte for byte in range(256)}
        marks = {"<|bos|>": self.bos, "<|eos|>": self.eos}
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        first = [{"SpecialToken": {"id": "<|bos|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        tokenizer = {
            "version": "1.0",
            "added_tokens": [{"id": number, "content": mark, **flags} for mark, number in marks.items()],
            "pre_tokenizer": as_bytes,
            "post_processor": {
                "type": "TemplateProcessing",
                "single": first,
                "pair": [*first, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": {"<|bos|>": {"id": "<|bos|>", "ids": [self.bos], "tokens": ["<|bos|>"]}},
            },
            "decoder": as_bytes,
            "model": {"type": "BPE", "vocab": vocabulary | marks, "merges": []},
        }
        named = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
        return {"tokenizer.json": json_bytes(tokenizer), "tokenizer_config.json": json_bytes(named)}


class HuggingFaceTokenizer(Tokenizer):
    """`source` is a model on the hub, a folder that holds tokenizer.json, or that file."""

    def __init__(self, source: ModelFiles) -> None:
        import tokenizers

        self.source, self.name = source, source.name
        is_file = "://" not in self.name and local_path(self.name).is_file()
        path = local_path(self.name) if is_file else source.path("tokenizer.json")
        if path is None:
            raise UserError(f"data.tokenizer: {self.name} has no tokenizer.json. Save one there with save_pretrained.")
        self.content = path.read_bytes()
        try:
            self.backend = tokenizers.Tokenizer.from_str(self.content.decode("utf-8-sig")).compile()
        except Exception as error:  # the library raises plain Exception
            raise UserError(f"data.tokenizer: {path} is not a tokenizer.json file: {error}") from None
        self.vocab_size = max(self.backend.get_vocab().values()) + 1
        self.bos, self.eos = self._find_marks()
        self.fingerprint = f"checksum {zlib.crc32(self.content):08x}, bos {self.bos}, eos {self.eos}"

    def encode(self, texts: list[str]) -> Sequence[np.ndarray]:
        # A tokenizer.json may ask for truncation or padding; either would corrupt packed documents.
        encodings = self.backend.encode_batch(texts, add_special_tokens=False, padding=None, truncation=None)
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def decode(self, ids: np.ndarray, foreign: bool) -> str:
        return self.backend.decode(ids.tolist())

    def _spell(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def prompt(self, text: str) -> list[int]:
        """As in transformers, it starts with a mark only if the tokenizer adds one. It never gets an end mark."""
        plain = self.encode([text])[0].tolist()
        adds_bos = self.backend.encode_batch(["a"], padding=None, truncation=None)[0].ids[:1] == [self.bos]
        return [self.bos, *plain] if not plain or (adds_bos and plain[0] != self.bos) else plain

    @property
    def stops(self) -> list[int]:
        listed = None
        with suppress(HubError):
            listed = self.source.read_json("generation_config.json").get("eos_token_id")
        listed = listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys([self.eos, *(each for each in listed if isinstance(each, int))]))

    @cached_property
    def files(self) -> dict[str, bytes]:
        named = {"eos_token": self.backend.id_to_token(self.eos)} | self.source.read_json("tokenizer_config.json")
        files = {"tokenizer.json": self.content, "tokenizer_config.json": json_bytes(named)}
        for filename in BESIDE_A_TOKENIZER:
            with suppress(HubError):  # offline, the cache may hold only what tokenizing needs
                if path := self.source.path(filename):
                    files[filename] = path.read_bytes()
        return files

    def _find_marks(self) -> tuple[int, int]:
        """Named in tokenizer_config.json, else added by the tokenizer itself, else numbered in config.json."""
        plain = list(self.encode(["a"])[0])
        added = self.backend.encode_batch(["a"], padding=None, truncation=None)[0].ids
        named = self.source.read_json("tokenizer_config.json")

        def find(mark: str, end: int) -> int | None:
            token = named.get(f"{mark}_token")
            if token := token.get("content") if isinstance(token, dict) else token:
                return self.backend.token_to_id(token)
            if added and added[end] not in plain:
                return added[end]
            number = self.source.read_json("config.json").get(f"{mark}_token_id")
            return number[0] if isinstance(number, list) else number

        bos, eos = find("bos", 0), find("eos", -1)
        if eos is None or not all(0 <= mark < self.vocab_size for mark in (bos or 0, eos)):
            raise UserError(
                f"data.tokenizer: {self.name} has no end-of-text token in its vocabulary. "
                'Name one as "eos_token" in a tokenizer_config.json beside tokenizer.json.'
            )
        return eos if bos is None else bos, eos


def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(ModelFiles(name))
