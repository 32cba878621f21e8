"""Text to token ids and back."""

import hashlib
import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from llmtrain.data.tokenization.definition import is_role, rebuild, special_tokens
from llmtrain.data.tokenization.files import DEFINITION, OLD_SETTINGS, SETTINGS, Json, TokenizerFiles
from llmtrain.data.tokenization.marks import CHOSEN_MARKS, MarkFinder, inserted_marks
from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import ModelFiles, json_bytes
from llmtrain.presets.schema import DataConfig

# A model's own tokenizer class may rebuild the tokenizer in another way. This one takes tokenizer.json as it is.
PLAIN_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
# An export leaves these out: tokenizer.json already holds their effect, or they are written anew.
STALE_SETTINGS = (
    "added_tokens_decoder",
    "additional_special_tokens",
    "auto_map",
    "extra_special_tokens",
    "fix_mistral_regex",
    "model_specific_special_tokens",
    CHOSEN_MARKS,
)


class Tokenizer(ABC):
    vocab_size: int
    bos: int  # starts a document
    eos: int  # ends a document, which need not be what ends a turn of a chat
    fingerprint: str  # changes whenever ids or marks could
    marks_ids = True  # whether data.mark_ids may put this tokenizer's marks around rows of ids

    @cached_property
    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The tokenizer as the files of a Hugging Face model."""

    def standalone_files(self) -> dict[str, bytes]:
        """Files whose tokenizer.json gives our ids by itself, without a tokenizer class that rebuilds it."""
        return self.files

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
            text = self._decode_generated(context + new)
            if not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(self._decode_generated(context)) :]
                context, new = new, []
        yield self._decode_generated(context + new)[len(self._decode_generated(context)) :]

    def _decode_generated(self, ids: list[int]) -> str:
        return self.decode(np.array(ids, int), foreign=False)

    @abstractmethod
    def encode(self, texts: list[str]) -> Sequence[np.ndarray]:
        """Returns an array of [ids] for each text, without marks."""

    @abstractmethod
    def decode(self, ids: np.ndarray, foreign: bool) -> str:
        """The text of `ids` [n]. `foreign` says that they were read from a file, and not made by this tokenizer."""


class ByteTokenizer(Tokenizer):
    vocab_size, bos, eos, fingerprint = 258, 256, 257, "bytes"
    marks_ids = False  # this is the default tokenizer, so a file's ids are likely to be from another vocabulary

    def encode(self, texts: list[str]) -> Sequence[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: np.ndarray, foreign: bool) -> str:
        return " ".join(map(str, ids)) if foreign else bytes(ids[ids < 256].tolist()).decode(errors="replace")

    @cached_property
    def files(self) -> dict[str, bytes]:
        """A byte-level BPE without merges. That format spells the bytes that do not print as the letters from U+100."""
        unprintable = [*range(33), *range(127, 161), 173]
        stand_ins = {byte: 256 + number for number, byte in enumerate(unprintable)}
        vocabulary = {chr(stand_ins.get(byte, byte)): byte for byte in range(256)}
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
        return {DEFINITION: json_bytes(tokenizer), SETTINGS: json_bytes(named | PLAIN_CLASS)}


class HuggingFaceTokenizer(Tokenizer):
    """Gives the ids of transformers' AutoTokenizer, or with `data.plain_tokenizer` those of tokenizer.json alone."""

    def __init__(self, source: ModelFiles, data: DataConfig) -> None:
        import tokenizers

        self.source = files = TokenizerFiles(source)
        self.is_plain = data.plain_tokenizer
        self.splits_specials = not self.is_plain and bool(files.read_json(SETTINGS).get("split_special_tokens"))
        saved = files.definition()
        self.specials = special_tokens(files, saved)
        if self.is_plain:
            text, checksum = files.definition_text(), f"{zlib.crc32(files.content):08x}"
        else:
            text = json.dumps(rebuild(files, saved, self.specials), sort_keys=True, check_circular=False)
            checksum = hashlib.sha256(f"{self.splits_specials} {text}".encode()).hexdigest()[:16]
        try:
            self.backend = tokenizers.Tokenizer.from_str(text).compile()
            self.vocab_size = max(self.backend.get_vocab().values()) + 1
        except Exception as error:  # the library raises plain Exception
            raise UserError(
                f"data.tokenizer: the tokenizers library cannot load {files.path}: {error}. Correct that file. If the "
                "cause is in a file beside it, data.plain_tokenizer=true leaves those out."
            ) from None

        self.inserted = inserted_marks(saved.get("post_processor"))
        marks = MarkFinder(files, self.backend, self.vocab_size)
        self.own = marks.own(self.specials, self.inserted)
        self.bos, self.eos = marks.for_documents(self.own, self.inserted, data)
        self.has_chosen_marks = bool(data.start_token or data.end_token or marks.exported())
        self.fingerprint = f"checksum {checksum}, bos {self.bos}, eos {self.eos}"

    def encode(self, texts: list[str]) -> Sequence[np.ndarray]:
        try:
            # A tokenizer.json may ask for truncation or padding; either would corrupt packed documents.
            encodings = self.backend.encode_batch(
                texts,
                add_special_tokens=False,
                encode_special_tokens=self.splits_specials,
                padding=None,
                truncation=None,
            )
        except ValueError as error:
            raise UserError(f"data.tokenizer: {self.source.name} cannot encode the text: {error}") from None
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]

    def decode(self, ids: np.ndarray, foreign: bool) -> str:
        return self.backend.decode(ids.tolist())

    def _decode_generated(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def prompt(self, text: str) -> list[int]:
        """As in transformers, a prompt gets a start mark only if the tokenizer adds one, and never an end mark."""
        ids, start = self.encode([text])[0].tolist(), self.inserted.start
        if not ids:
            return [self.bos]
        return ids if start in (None, ids[0]) else [start, *ids]

    @property
    def stops(self) -> list[int]:
        own = [] if self.own.end is None else [self.own.end]
        return list(dict.fromkeys([self.eos, *own, *self.source.read_ids("generation_config.json", "eos_token_id")]))

    @cached_property
    def files(self) -> dict[str, bytes]:
        return self.source.all()

    def standalone_files(self) -> dict[str, bytes]:
        files = {name: content for name, content in self.files.items() if name not in OLD_SETTINGS}
        if not self.is_plain:
            definition = rebuild(self.source, self.source.definition(), self.specials)
            files[DEFINITION] = json.dumps(definition, ensure_ascii=False).encode()
        return files | {SETTINGS: json_bytes(self._standalone_settings())}

    def _standalone_settings(self) -> Json:
        """The settings to export. They name only tokens that tokenizer.json adds, as transformers would add others."""
        settings = {
            key: value
            for key, value in self.source.read_json(SETTINGS).items()
            if key not in STALE_SETTINGS and not is_role(key, value)
        }
        added = {token.content: token for token in self.backend.added_tokens.values()}
        if (end := self.backend.id_to_token(self.eos)) in added and added[end].special:
            settings["eos_token"] = end
        for role, token in self.specials.by_role.items():
            if token.content in added or (role == "eos_token" and self.own.end is not None):
                settings[role if role.endswith("_token") else f"{role}_token"] = token.content
        if others := [token.content for token in self.specials.others if token.content in added]:
            settings["additional_special_tokens"] = others
        if self.is_plain:
            settings.pop("split_special_tokens", None)
        if self.has_chosen_marks:
            settings[CHOSEN_MARKS] = [self.bos, self.eos]
        return settings | PLAIN_CLASS


def load_tokenizer(data: DataConfig) -> Tokenizer:
    if data.tokenizer and data.tokenizer != "bytes":
        return HuggingFaceTokenizer(ModelFiles(data.tokenizer), data)
    if data.start_token or data.end_token:
        raise UserError(
            "The bytes tokenizer has fixed marks. Leave out data.start_token and data.end_token, or set data.tokenizer."
        )
    return ByteTokenizer()
