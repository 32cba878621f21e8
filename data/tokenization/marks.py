"""Chooses the *marks*: the token ids that are put at the start and at the end of each document."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from llmtrain.data.tokenization.definition import SpecialTokens
from llmtrain.data.tokenization.files import SETTINGS, Json, TokenizerFiles
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import DataConfig

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

CHOSEN_MARKS = "llmtrain_document_marks"  # the key in an export's tokenizer_config.json, if the run set its marks

# Tokens that separate documents. The likelier ones come first, because Gemma also has </s>, as an HTML tag.
SEPARATORS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
    "<eos>",
    "<EOS_TOKEN>",
    "</s>",
    "<|eos|>",
    "<EOS>",
    "[EOS]",
)
TURN_STARTS = ("<|im_start|>", "<start_of_turn>")
TURN_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|EOT|>",
    "<end_of_turn>",
    "<turn|>",
    "<|end|>",
    "<|return|>",
    "<|end_of_turn|>",
    "<|endofturn|>",
    "<|END_OF_TURN_TOKEN|>",
    "<|assistant_end|>",
    "<|role_end|>",
    "<|user|>",  # GLM
)


class Marks(NamedTuple):
    start: int | None = None
    end: int | None = None


def inserted_marks(processor: Json | None) -> Marks:
    """The ids that tokenizer.json's post-processor puts around a text. The library has already validated it."""
    match processor:
        case {"processors": steps}:
            found = [inserted_marks(step) for step in reversed(steps)]
            return Marks(_first(marks.start for marks in found), _first(marks.end for marks in found))
        case {"cls": [_, start], "sep": [_, end]}:
            return Marks(start, end)
        case {"single": [*template], "special_tokens": tokens} if template:

            def ids(item: Json) -> list[int]:
                return tokens[item["SpecialToken"]["id"]]["ids"] if "SpecialToken" in item else []

            return Marks(_first(ids(template[0])), _first(reversed(ids(template[-1]))))
    return Marks()


class MarkFinder:
    def __init__(self, files: TokenizerFiles, backend: "CompiledTokenizer", vocab_size: int) -> None:
        self.files, self.backend, self.vocab_size = files, backend, vocab_size

    def own(self, specials: SpecialTokens, inserted: Marks) -> Marks:
        """The model's own bos and eos tokens.

        Each is the one that the settings or the class name, or else the one that the tokenizer inserts, or else the id
        in config.json.
        """

        def find(role: str, inserted: int | None) -> int | None:
            token = specials.by_role.get(role)
            named = self.backend.token_to_id(token.content) if token else None
            return self._first_valid([named, inserted, *self.files.read_ids("config.json", f"{role}_id")])

        return Marks(find("bos_token", inserted.start), find("eos_token", inserted.end))

    def for_documents(self, own: Marks, inserted: Marks, data: DataConfig) -> tuple[int, int]:
        """The (start, end) marks for training. The `data` settings win, then an export's marks, then the model's."""
        start, end = self.exported() or self._without_turn_tokens(own, inserted)
        if data.start_token:
            start = self._chosen("data.start_token", data.start_token)
        if data.end_token:
            end = self._chosen("data.end_token", data.end_token)
        if end is None:
            end = _first([self._added_separator(), *map(self.backend.token_to_id, (*SEPARATORS, *TURN_ENDS))])
        if end is None:
            raise UserError(
                f"data.tokenizer: {self.files.name} names no end token in its vocabulary, and has none of the usual "
                "ones, such as <|endoftext|> or </s>. Set data.end_token to the token that ends a document, or its id."
            )
        if start is None:
            start = end
        return start, end

    def exported(self) -> Marks | None:
        """The marks that an export of this trainer recorded, if there are any."""
        ids = self.files.read_ids(SETTINGS, CHOSEN_MARKS)
        return Marks(*ids) if len(ids) == 2 and 0 <= min(ids) <= max(ids) < self.vocab_size else None

    def _without_turn_tokens(self, own: Marks, inserted: Marks) -> Marks:
        """Replaces marks that delimit chat turns. An instruct model names those, but was pretrained with others."""
        turn_ids = {self.backend.token_to_id(token) for token in (*TURN_STARTS, *TURN_ENDS)} - {None}
        if (separator := self._added_separator()) is None:
            return own
        start, end = own
        if end in turn_ids:
            end = separator
        if start in turn_ids:
            start = None if inserted.start in turn_ids else inserted.start
        return Marks(start, end)

    def _added_separator(self) -> int | None:
        added = {token.content: number for number, token in self.backend.added_tokens.items()}
        return _first(map(added.get, SEPARATORS))

    def _chosen(self, key: str, value: str) -> int:
        """The id for the setting `key`, whose `value` is an id or a token's text."""
        if value.isascii() and value.isdecimal():
            if len(value) > 10 or int(value) >= self.vocab_size:
                raise UserError(f"{key}={value} is not an id of {self.files.name}. Give one below {self.vocab_size}.")
            return int(value)
        if (number := self.backend.token_to_id(value)) is not None:
            return number
        # A byte-level vocabulary has its own spelling of such tokens as a line break.
        with suppress(ValueError):
            ids = self.backend.encode(value, add_special_tokens=False, padding=None, truncation=None).ids
            if len(ids) == 1 and self.backend.decode(ids) == value:
                return ids[0]
        raise UserError(f"{key}: {self.files.name} has no token {value!r}. Give one token's exact text, or its id.")

    def _first_valid(self, ids: list[int | None]) -> int | None:
        return _first(each for each in ids if each is not None and 0 <= each < self.vocab_size)


def _first(ids: Iterable[int | None]) -> int | None:
    return next((each for each in ids if each is not None), None)
