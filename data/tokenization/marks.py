"""Which tokens mark the start and the end of a document."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from llmtrain.data.tokenization.definition import SpecialTokens
from llmtrain.data.tokenization.files import SETTINGS, TokenizerFiles
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import DataConfig

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

CHOSEN_MARKS = "llmtrain_document_marks"  # in an export's tokenizer_config.json, if its run chose them

# The likelier come first: Gemma, for one, has </s> too, as an HTML tag.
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


def inserted_marks(processor: Any) -> Marks:
    """What a post-processor of tokenizer.json, which the library has accepted, puts around a text."""
    match processor:
        case {"processors": steps}:
            found = [inserted_marks(step) for step in reversed(steps)]
            return Marks(_first(marks.start for marks in found), _first(marks.end for marks in found))
        case {"cls": [_, start], "sep": [_, end]}:
            return Marks(start, end)
        case {"single": [*pieces], "special_tokens": tokens} if pieces:

            def ids(piece: Any) -> list[int]:
                return tokens[piece["SpecialToken"]["id"]]["ids"] if "SpecialToken" in piece else []

            return Marks(_first(ids(pieces[0])), _first(reversed(ids(pieces[-1]))))
    return Marks()


class MarkFinder:
    def __init__(self, files: TokenizerFiles, backend: "CompiledTokenizer", vocab_size: int) -> None:
        self.files, self.backend, self.vocab_size = files, backend, vocab_size

    def own(self, specials: SpecialTokens, inserted: Marks) -> Marks:
        """Named by the settings or the class, else inserted by the tokenizer itself, else numbered in config.json."""

        def find(role: str, inserted: int | None) -> int | None:
            token = specials.by_role.get(role)
            named = self.backend.token_to_id(token.content) if token else None
            return self._first_valid([named, inserted, *self.files.read_ids("config.json", f"{role}_id")])

        return Marks(find("bos_token", inserted.start), find("eos_token", inserted.end))

    def for_documents(self, own: Marks, inserted: Marks, data: DataConfig) -> tuple[int, int]:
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
        return end if start is None else start, end

    def exported(self) -> Marks | None:
        ids = self.files.read_ids(SETTINGS, CHOSEN_MARKS)
        return Marks(*ids) if len(ids) == 2 and 0 <= min(ids) <= max(ids) < self.vocab_size else None

    def _without_turn_tokens(self, own: Marks, inserted: Marks) -> Marks:
        """An instruct model names the tokens of a chat's turns, but it learned documents with its base model's."""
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
