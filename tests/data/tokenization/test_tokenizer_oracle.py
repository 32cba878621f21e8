"""Our ids and marks against those of AutoTokenizer, for the same folder."""

import json
import random
from pathlib import Path

import pytest

from llmtrain.data.tokenization.classes import CLASSES, DEFAULT_BY_MODEL_TYPE, FORCED_BY_MODEL_TYPE, SPACE
from llmtrain.data.tokenization.tokenizer import ByteTokenizer, load_tokenizer
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import DataConfig

SPECIALS = ["<unk>", "<s>", "</s>", "<|endoftext|>"]
EXTRAS = ["<think>", "<pad>", "<mask>", "<|im_end|>", "ab", "<eos>"]
TEXTS = [
    "",
    "ab</s>",
    " a b  12 ab a1 b's\n\n  1",
    "cafe\u0301a \u00e9 \u4e2d \U0001f99c\t",
    *(f"{token}a {token} b{token}{token}  ab" for token in SPECIALS + EXTRAS),
]
PIECE_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
PIPELINE_CLASSES = [name for name, kind in CLASSES.items() if kind.pipeline]


def token(content, **flags):
    return {"content": content, "single_word": False, "lstrip": False, "rstrip": False, "normalized": False} | flags


def bpe(alphabet, merges, **options):
    pieces = dict.fromkeys([*SPECIALS, *alphabet, *("".join(pair) for pair in merges)])
    return {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(pieces)}, "merges": merges, **options}


def piece_tokenizer(byte_pieces=256):
    """As early Llama files are: the special tokens are normalized, so they match only after a space."""
    spaces = [
        {"type": "Prepend", "prepend": SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    ]
    alphabet = [*f"{SPACE}ab12</s>", *(f"<0x{byte:02X}>" for byte in range(byte_pieces))]
    return {
        "added_tokens": [token(text, id=n, normalized=True, special=True) for n, text in enumerate(SPECIALS)],
        "normalizer": {"type": "Sequence", "normalizers": spaces},
        "model": bpe(alphabet, [[SPACE, "a"], ["a", "b"], ["1", "2"]], unk_token="<unk>", fuse_unk=True),
    }


def byte_level_tokenizer():
    """Its merges cross the places where one class or another splits words."""
    saved = json.loads(ByteTokenizer().files["tokenizer.json"])
    merges = ["a \u0120", "\u0120 \u0120", "\u0120 1", "1 2", "a 1", "a b", "\u0120 a", "e \u00cc", "\u010a \u010a"]
    return {
        "added_tokens": [token(text, id=n, special=True) for n, text in enumerate(SPECIALS)],
        "pre_tokenizer": saved["pre_tokenizer"],
        "decoder": saved["decoder"],
        "model": bpe(list(saved["model"]["vocab"])[:256], [merge.split() for merge in merges]),
    }


def write(folder, **files):
    Path(folder).mkdir()
    for name, content in files.items():
        Path(folder, f"{name}.json").write_text(json.dumps(content))
    return Path(folder)


def save(folder, files):
    write(folder)
    for name, content in files.items():
        Path(folder, name).write_bytes(content)
    return Path(folder)


def load(folder, **settings):
    return load_tokenizer(DataConfig(tokenizer=str(folder), **settings))


def ids_of(tokenizer):
    return [ids.tolist() for ids in tokenizer.encode(TEXTS)]


def assert_same(oracle, folder):
    """Also for a run's copy and for an export."""
    ours, theirs = load(folder), oracle("tokenize", folder, TEXTS)
    assert ids_of(ours) == theirs["ids"] and ours.vocab_size == theirs["vocab_size"]
    assert [ours.decode(ids, foreign=False) for ids in ours.encode(TEXTS)] == theirs["texts"]
    assert theirs["bos"] in (None, ours.own.start) and theirs["eos"] in (None, ours.own.end)
    assert load(save(f"{folder}-copy", ours.files)).fingerprint == ours.fingerprint

    export = save(f"{folder}-export", ours.standalone_files() | {"config.json": b'{"model_type": "qwen3"}'})
    exported = oracle("tokenize", export, TEXTS)
    assert exported["ids"] == theirs["ids"] and theirs["eos"] in (None, exported["eos"])
    assert load(export).fingerprint == ours.fingerprint


@pytest.mark.parametrize("name", PIPELINE_CLASSES)
@pytest.mark.parametrize("settings", [{}, {"add_prefix_space": True, "legacy": True}, {"add_prefix_space": False}])
def test_a_class_brings_its_own_pipeline_and_tokens(oracle, name, settings):
    saved = piece_tokenizer() if name in PIECE_CLASSES else byte_level_tokenizer()
    if name == "CodeLlamaTokenizer":
        settings = settings | {"fill_token": None}
    folder = write("model", tokenizer=saved, tokenizer_config={"tokenizer_class": name, **settings})
    if settings.get("add_prefix_space") and name.startswith(("Qwen", "Cohere")):  # it would go before each word
        with pytest.raises(UserError, match=r"add_prefix_space.*data\.plain_tokenizer=true"):
            load(folder)
    else:
        assert_same(oracle, folder)


@pytest.mark.parametrize("name", ["LlamaTokenizer", "GemmaTokenizer"])
def test_a_spelled_end_token_in_an_early_llama_file_without_byte_pieces(oracle, name):
    assert_same(oracle, write("model", tokenizer=piece_tokenizer(0), tokenizer_config={"tokenizer_class": name}))
    assert load("model").encode(["ab</s>"])[0][-1] == SPECIALS.index("</s>")


@pytest.mark.parametrize("named", [None, "PreTrainedTokenizerFast", "GPT2TokenizerFast", "LlamaTokenizerFast"])
def test_the_model_type_has_its_say_in_the_class(oracle, named):
    tables = [*FORCED_BY_MODEL_TYPE.values(), *DEFAULT_BY_MODEL_TYPE.values()]
    for model_type in {"llama", "mixtral", "deepseek_v3", *(types.split()[-1] for types in tables)} - {"t5"}:
        settings = {"eos_token": "</s>"} | ({"tokenizer_class": named} if named else {})
        files = {"tokenizer": byte_level_tokenizer(), "tokenizer_config": settings}
        folder = write(model_type, config={"model_type": model_type}, **files)
        assert ids_of(load(folder)) == oracle("tokenize", folder, TEXTS)["ids"], model_type


def random_files(rng):
    name = rng.choice(["PreTrainedTokenizerFast"] * 2 + ["LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer"])
    saved = piece_tokenizer() if name == "LlamaTokenizer" else byte_level_tokenizer()
    first_free = len(saved["model"]["vocab"])

    def flagged(text, **fields):
        return token(text, **{flag: rng.random() < 0.3 for flag in ("lstrip", "rstrip", "normalized")}, **fields)

    def named_tokens(**object_fields):
        named = {}
        for role in rng.sample(["bos_token", "eos_token", "pad_token", "mask_token"], rng.randrange(4)):
            text = rng.choice(SPECIALS + EXTRAS)
            named[role] = rng.choice([text, flagged(text, **object_fields)])
        for key in rng.sample(["additional_special_tokens", "extra_special_tokens"], rng.randrange(2)):
            named[key] = rng.sample(EXTRAS, rng.randrange(3))
        return named

    settings = {"tokenizer_class": name, "split_special_tokens": rng.random() < 0.1}
    settings |= named_tokens(__type="AddedToken", special=True)
    if rng.random() < 0.3:
        settings |= rng.choice([{"image_token": "<think>"}, {"extra_special_tokens": {"image_token": "<think>"}}])
    if rng.random() < 0.5:
        declared = dict(enumerate(SPECIALS)) | dict(enumerate(rng.sample(EXTRAS, 3), first_free + rng.randrange(2)))
        settings["added_tokens_decoder"] = {
            n: flagged(text, special=rng.random() < 0.5) for n, text in declared.items()
        }
    added = {text: first_free + n for n, text in enumerate(rng.sample(EXTRAS, rng.randrange(3)))}
    return {
        "tokenizer": saved,
        "tokenizer_config": settings,
        "special_tokens_map": named_tokens(),
        "added_tokens": added,
    }


@pytest.mark.parametrize("seed", range(60))
def test_tokens_declared_in_any_file_with_any_flags(oracle, seed):
    assert_same(oracle, write("model", **random_files(random.Random(seed))))


def test_a_character_tokenizer(oracle):
    saved = {
        "added_tokens": [],
        "pre_tokenizer": {"type": "Split", "pattern": {"String": ""}, "behavior": "Isolated", "invert": False},
        "decoder": {"type": "Fuse"},
        "model": {"type": "WordLevel", "vocab": bpe("ab \n", [])["vocab"], "unk_token": "<unk>"},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    assert_same(oracle, write("model", tokenizer=saved, tokenizer_config=settings))
    assert load("model").encode(["ab a\n"])[0].tolist() == [4, 5, 6, 4, 7]


@pytest.mark.parametrize("plain", [False, True])
def test_an_instruct_models_export_keeps_its_template_and_end_of_turn(oracle, plain):
    saved = byte_level_tokenizer()
    end_of_turn = len(saved["model"]["vocab"])
    saved["added_tokens"].append(token("<|im_end|>", id=end_of_turn, special=True))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "pad_token": "<pad>"}
    settings |= {"chat_template": "{{ messages }}", "additional_special_tokens": ["<think>"]}
    ours = load(write("model", tokenizer=saved, tokenizer_config=settings), plain_tokenizer=plain)
    theirs = oracle("tokenize", save("export", ours.standalone_files()), TEXTS)
    assert theirs["ids"] == ids_of(ours) and ours.stops == [SPECIALS.index("<|endoftext|>"), end_of_turn]
    assert (theirs["eos"], theirs["chat_template"]) == (end_of_turn, "{{ messages }}")
