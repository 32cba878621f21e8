"""Rewrites tokenizer.json with what the files beside it declare, so that it gives the ids of AutoTokenizer."""

import re
from itertools import count
from typing import NamedTuple

from llmtrain.data.tokenization.classes import Pipeline, choose_class
from llmtrain.data.tokenization.files import DEFINITION, SETTINGS, Json, TokenizerFiles

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
NOT_A_TOKEN = "fill_token"  # Code Llama's placeholder, for which the model has no embedding


class AddedToken(NamedTuple):
    """A token that is matched in the raw text, before the tokenizer's model runs."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True


class SpecialTokens(NamedTuple):
    by_role: dict[str, AddedToken]
    others: list[AddedToken]

    def all(self) -> list[AddedToken]:
        return [*self.by_role.values(), *self.others]


def special_tokens(files: TokenizerFiles, saved: Json) -> SpecialTokens:
    """The tokens that the settings or the class name, in the order in which new ones get their ids."""
    defaults: Json = dict.fromkeys(ROLES)
    if isinstance(saved.get("padding"), dict):
        defaults["pad_token"] = saved["padding"].get("pad_token")
    defaults |= choose_class(files).default_tokens
    by_role = {role: _parse(files, DEFINITION, value) if value else None for role, value in defaults.items()}
    others: list[AddedToken] | None = None
    filenames = [SETTINGS, "special_tokens_map.json"] if _has_old_layout(files) else [SETTINGS]
    for filename in filenames:
        settings = files.read_json(filename)
        roles = {key: value for key, value in settings.items() if is_role(key, value)}
        if isinstance(settings.get("extra_special_tokens"), dict):
            roles |= settings.pop("extra_special_tokens")
        by_role |= {role: _parse(files, filename, value) if value else None for role, value in roles.items()}

        listed = settings.get("extra_special_tokens")
        listed = listed or settings.get("additional_special_tokens", listed)
        if not isinstance(listed, list | None):
            raise files.malformed(filename, f"has {listed!r:.60} where a list of special tokens belongs")
        # The second file adds to the first file's list only under the key extra_special_tokens.
        if listed is not None and (others is None or "extra_special_tokens" in settings):
            others = (others or []) + [_parse(files, filename, value) for value in listed]
    by_role.pop(NOT_A_TOKEN, None)
    return SpecialTokens({role: token for role, token in by_role.items() if token}, others or [])


def is_role(key: str, value: object) -> bool:
    """Whether a setting names a token. `add_bos_token`, for one, does not."""
    return key in ROLES or (key.endswith("_token") and isinstance(value, str | dict))


def rebuild(files: TokenizerFiles, saved: Json, specials: SpecialTokens) -> Json:
    """Returns the tokenizer.json that AutoTokenizer would use. `saved` is the content of the file as it was saved."""
    tokenizer_class = choose_class(files)
    saved_tokens = _saved_tokens(files, saved)
    vocabulary = _vocabulary(files, saved)
    if tokenizer_class.pipeline and "merges" in saved["model"]:
        pipeline = tokenizer_class.pipeline(files.read_json(SETTINGS))
        unknown = specials.by_role.get("unk_token") if tokenizer_class.uses_unk else None
        definition, added = _with_pipeline(saved, pipeline, unknown), {}
    else:
        definition, added = saved, {token.content: token for _, token in saved_tokens}

    always_special = {token.content for token in added.values() if token.special}
    always_special |= {token.content for token in specials.by_role.values()}
    for _, token in sorted(_declared_tokens(files, saved_tokens, specials).items()):
        added[token.content] = token._replace(special=True) if token.content in always_special else token
    added |= {token.content: token for token in specials.all() if token.content not in added}
    if tokenizer_class.resets_flags:
        added |= {token.content: AddedToken(token.content) for token in specials.all()}
    return definition | {"added_tokens": _numbered(list(added.values()), vocabulary)}


def _with_pipeline(saved: Json, pipeline: Pipeline, unknown: AddedToken | None) -> Json:
    # The library refuses to fall back to bytes that the vocabulary lacks.
    has_bytes = all(f"<0x{byte:02X}>" in saved["model"]["vocab"] for byte in range(256))
    model = {
        "type": "BPE",
        "unk_token": unknown.content if unknown else None,
        "fuse_unk": pipeline.byte_fallback,
        "byte_fallback": pipeline.byte_fallback and (has_bytes or bool(saved["model"].get("byte_fallback"))),
        "vocab": saved["model"]["vocab"],
        "merges": saved["model"]["merges"],
    }
    steps = {"normalizer": pipeline.normalizer, "pre_tokenizer": pipeline.pre_tokenizer, "decoder": pipeline.decoder}
    return saved | steps | {"model": model}


def _has_old_layout(files: TokenizerFiles) -> bool:
    """Whether special_tokens_map.json and added_tokens.json apply. In the newer layout, transformers ignores them."""
    return "added_tokens_decoder" not in files.read_json(SETTINGS)


def _saved_tokens(files: TokenizerFiles, saved: Json) -> list[tuple[int, AddedToken]]:
    entries = saved.get("added_tokens") or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise files.unusable('its "added_tokens" are not a list of objects')
    return [(_id(files, DEFINITION, entry.get("id")), _parse(files, DEFINITION, entry)) for entry in entries]


def _declared_tokens(
    files: TokenizerFiles, saved_tokens: list[tuple[int, AddedToken]], specials: SpecialTokens
) -> dict[int, AddedToken]:
    """The added tokens, by the ids that the files state. The ids only set the order: a new token gets a free id."""
    if _has_old_layout(files):
        special = {token.content for token in specials.all()}
        declared = {}
        for text, number in files.read_json("added_tokens.json").items():
            token = AddedToken(text, normalized=text not in special, special=text in special)
            declared[_id(files, "added_tokens.json", number)] = token
        return declared | dict(saved_tokens)
    entries = files.read_json(SETTINGS)["added_tokens_decoder"]
    if not isinstance(entries, dict):
        raise files.malformed(SETTINGS, 'has an "added_tokens_decoder" that is not an object')
    return {_id(files, SETTINGS, key): _parse(files, SETTINGS, entry, special=False) for key, entry in entries.items()}


def _vocabulary(files: TokenizerFiles, saved: Json) -> dict[str, int]:
    vocabulary = saved["model"].get("vocab")
    try:
        if isinstance(vocabulary, list):  # a Unigram model lists each token with its score
            return {token: number for number, (token, _) in enumerate(vocabulary)}
        if set(map(type, vocabulary.values())) <= {int}:
            return vocabulary
    except (AttributeError, TypeError, ValueError):
        pass
    raise files.unusable('its model has no "vocab" of tokens and ids')


def _numbered(tokens: list[AddedToken], vocabulary: dict[str, int]) -> list[Json]:
    free_ids, entries = count(len(vocabulary)), []
    for token in tokens:
        if token.content:
            number = vocabulary[token.content] if token.content in vocabulary else next(free_ids)
            entries.append({"id": number, **token._asdict()})
    return sorted(entries, key=lambda entry: entry["id"])


def _id(files: TokenizerFiles, filename: str, value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", str(value)):
        raise files.malformed(filename, f"has {value!r:.60} where a token's id belongs")
    return int(str(value))


def _parse(files: TokenizerFiles, filename: str, value: object, special: bool = True) -> AddedToken:
    """A token is written as its text, or as an object with its text and flags."""
    fields: Json = value if isinstance(value, dict) else {"content": value}
    if not isinstance(fields.get("content"), str):
        raise files.malformed(filename, f"has {value!r:.60} where a token's text belongs")
    special = bool(fields.get("special", special))
    flags = {flag: bool(fields.get(flag)) for flag in ("single_word", "lstrip", "rstrip")}
    return AddedToken(
        fields["content"], normalized=bool(fields.get("normalized", not special)), special=special, **flags
    )
