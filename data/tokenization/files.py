"""Reads a Hugging Face tokenizer's files, and says how to convert a tokenizer in another format."""

import json
import re
from contextlib import suppress
from typing import Any

from llmtrain.presets.errors import UserError
from llmtrain.presets.hub import AnyPath, HubError, ModelFiles, json_bytes
from llmtrain.presets.paths import local_path

Json = dict[str, Any]

DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
OLD_SETTINGS = ("special_tokens_map.json", "added_tokens.json")
FILENAMES = (DEFINITION, SETTINGS, *OLD_SETTINGS, "chat_template.jinja", "generation_config.json", "config.json")
OTHER_FORMATS = ("tokenizer.model", "spiece.model", "tiktoken.model", "vocab.json")

NAMES_A_WRONG_CLASS = "allenai/dolma2-tokenizer"  # transformers knows it by name, and takes its tokenizer.json as it is


class TokenizerFiles:
    """`source` is a model on the hub, a folder that holds tokenizer.json, or that file. Each file is read once."""

    def __init__(self, source: ModelFiles) -> None:
        self.source, self.name = source, source.name
        is_file = "://" not in self.name and local_path(self.name).is_file()
        self.path = local_path(self.name) if is_file else _find_definition(source)
        self.content: bytes = self.path.read_bytes()
        self._contents: dict[str, bytes | None] = {DEFINITION: self.content}
        if self.name.lower() == NAMES_A_WRONG_CLASS:
            settings = self.read_json(SETTINGS) | {"tokenizer_class": "PreTrainedTokenizerFast"}
            self._contents[SETTINGS] = json_bytes(settings)

    def definition_text(self) -> str:
        # The library refuses to split on the empty string, but the empty regular expression means the same.
        return re.sub(r'\{\s*"String"\s*:\s*""\s*\}', '{"Regex": ""}', self.content.decode("utf-8-sig"))

    def definition(self) -> Json:
        try:
            definition = json.loads(self.definition_text())
        except (ValueError, RecursionError) as error:
            raise self.unusable(str(error)) from None
        if not isinstance(definition, dict) or not isinstance(definition.get("model"), dict):
            raise self.unusable('it has no "model"')
        return definition

    def unusable(self, cause: str) -> UserError:
        if advice := _conversion_advice(self.path):
            return UserError(f"data.tokenizer: {advice}")
        return UserError(f"data.tokenizer: {self.path} is not a tokenizer.json file: {cause}. Save or copy it again.")

    def malformed(self, filename: str, cause: str) -> UserError:
        return UserError(f"data.tokenizer: {filename} of {self.name} {cause}. Correct that file.")

    def read(self, filename: str) -> bytes | None:
        if filename not in self._contents:
            try:
                path = self.source.path(filename)
            except HubError:  # offline, the cache may lack the files that most tokenizers do without
                if filename == SETTINGS:
                    raise
                path = None
            self._contents[filename] = path.read_bytes() if path else None
        return self._contents[filename]

    def read_json(self, filename: str) -> Json:
        """The file's JSON object, which is empty if there is no such file."""
        content = self.read(filename)
        try:
            value = {} if content is None else json.loads(content)
        except (ValueError, RecursionError) as error:
            raise self.malformed(filename, f"is not JSON: {error}") from None
        if not isinstance(value, dict):
            raise self.malformed(filename, "is not a JSON object")
        return value

    def read_ids(self, filename: str, key: str) -> list[int]:
        """A setting that is one id, a list of ids, or null."""
        value = self.read_json(filename).get(key)
        return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]

    def all(self) -> dict[str, bytes]:
        return {name: content for name in FILENAMES if (content := self.read(name)) is not None}


def _find_definition(source: ModelFiles) -> AnyPath:
    if path := source.path(DEFINITION):
        return path
    for filename in OTHER_FORMATS:
        with suppress(HubError):
            path = source.path(filename)
            advice = _conversion_advice(path) if path else None
            if advice:
                raise UserError(f"data.tokenizer: {source.name} has no tokenizer.json. {advice}")
    raise UserError(f"data.tokenizer: {source.name} has no tokenizer.json. Save one there with save_pretrained.")


def _conversion_advice(path: AnyPath) -> str | None:
    """How to convert `path` to a tokenizer.json. None unless it holds a tokenizer in another known format."""
    start, result = path.read_bytes()[:200], "converted"
    if re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", start):
        kind, packages = "a tiktoken file", "transformers tiktoken"
        code = (
            "from transformers.convert_slow_tokenizer import TikTokenConverter as C; "
            f"C({str(path)!r}, extra_special_tokens=['<|endoftext|>']).converted().save('converted.json')"
        )
        result = "converted.json. This splits words as Llama 3 does; for another way, pass C a `pattern`."
    elif re.match(rb"\n.\n", start, re.DOTALL):  # a protocol buffer that starts with its first piece
        kind, packages = "a SentencePiece model", "transformers sentencepiece protobuf"
        code = _saving_code(path, "PreTrainedTokenizerFast", str(path))
    elif path.name in ("vocab.json", "merges.txt"):
        kind, packages = "part of a tokenizer in the old format", "transformers"
        code = _saving_code(path, "GPT2Tokenizer", str(path.parent))
    else:
        return None
    return (
        f"{path} is {kind}. Convert it in another environment:\n"
        f'  pip install {packages}\n  python -c "{code}"\nThen set data.tokenizer={result}'
    )


def _saving_code(path: AnyPath, loader: str, source: str) -> str:
    if (path.parent / SETTINGS).exists() and path.name in OTHER_FORMATS:  # they name the class and added tokens
        loader, source = "AutoTokenizer", str(path.parent)
    return f"from transformers import {loader} as T; T.from_pretrained({source!r}).save_pretrained('converted')"
