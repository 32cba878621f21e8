import json
from pathlib import Path

import numpy as np
import pytest
from helpers import plan_for
from hypothesis import example, given
from hypothesis import strategies as st

from llmtrain.data.readers.base import Row
from llmtrain.data.tokenizer import load_tokenizer
from llmtrain.presets.errors import UserError

VOCABULARY = {"a": 0, "b": 1, "<s>": 2, "</s>": 3, "<unk>": 4}


def marked(tokenizer, *values):
    rows = [Row("a.jsonl", number, value) for number, value in enumerate(values)]
    return [document.tolist() for document in tokenizer.documents(rows, 258, holds_ids=False)]


def write_tokenizer(folder, template="A", truncate=False, **other_files):
    def piece(name):
        return {"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": 0}}

    marks = ("<s>", "</s>")
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
        if truncate
        else None,
        "added_tokens": [{"id": VOCABULARY[mark], "content": mark, **flags} for mark in marks],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [piece(name) for name in template.split()],
            "pair": [piece("A"), piece("B")],
            "special_tokens": {mark: {"id": mark, "ids": [VOCABULARY[mark]], "tokens": [mark]} for mark in marks},
        },
        "model": {"type": "WordLevel", "vocab": VOCABULARY, "unk_token": "<unk>"},
    }
    Path(folder).mkdir(parents=True)
    for name, content in {"tokenizer": tokenizer, **other_files}.items():
        Path(folder, f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("options", "bos"),
    [
        ({"template": "<s> A", "tokenizer_config": {"bos_token": "<s>", "eos_token": {"content": "</s>"}}}, 2),
        ({"template": "<s> A </s>"}, 2),
        ({"tokenizer_config": {"eos_token": "</s>", "bos_token": None}}, 3),
        ({"template": "</s> A", "tokenizer_config": {"bos_token": "</s>", "eos_token": "</s>"}}, 3),
        ({"config": {"bos_token_id": 2, "eos_token_id": [3, 4]}, "truncate": True}, 2),
    ],
    ids=["adds-bos", "adds-both", "adds-none", "bos-is-eos", "truncates"],
)
def test_each_document_is_marked_once(options, bos):
    tokenizer = load_tokenizer(write_tokenizer("tokenizer", **options))
    spelled_out = f"{'<s>' if bos == 2 else '</s>'} a b a </s>"
    documents = marked(tokenizer, "a b a", spelled_out, np.array([0, 1, 0]), np.array([bos, 0, 1, 0, 3]), "", None)
    assert documents == [[bos, 0, 1, 0, 3]] * 4 + [[bos, 3]] * 2


def test_bytes_are_utf8_and_zero_is_a_token():
    assert marked(load_tokenizer("bytes"), "\0\u00e9", np.array([7, 0])) == [[256, 0, 0xC3, 0xA9, 257], [7, 0]]


def test_an_id_equal_to_the_vocabulary_size_is_refused():
    assert plan_for("model.vocab_size=258").config.model.vocab_size == 258
    with pytest.raises(UserError, match=r"ids up to 257, but model\.vocab_size=257"):
        plan_for("model.vocab_size=257")
    for tokenizer in (load_tokenizer("bytes"), load_tokenizer(write_tokenizer("words", "<s> A </s>"))):
        for bad in (258, -1, 2**32):
            with pytest.raises(UserError, match=f"a.jsonl, row 1 holds the id {bad}, outside the vocabulary of 258"):
                marked(tokenizer, np.array([257]), np.array([1, bad]))


def test_unusable_tokenizers_are_refused():
    with pytest.raises(UserError, match="no end-of-text token"):
        load_tokenizer(write_tokenizer("unmarked") + "/tokenizer.json")
    with pytest.raises(UserError, match="no end-of-text token"):
        load_tokenizer(write_tokenizer("outside", config={"eos_token_id": 5}))
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        load_tokenizer(".")
    with pytest.raises(UserError, match=r"not a tokenizer\.json file"):
        load_tokenizer(write_tokenizer("broken", tokenizer=[]))


def test_a_hub_name_loads_from_the_cache_when_offline(llmtrain, tmp_path):
    model, commit = tmp_path / "hub/models--some--model", "0" * 40
    write_tokenizer(model / "snapshots" / commit, config={"eos_token_id": 3})
    for name, content in {"refs/main": commit, f".no_exist/{commit}/tokenizer_config.json": ""}.items():
        (model / name).parent.mkdir(parents=True)
        (model / name).write_text(content)
    Path("a.txt").write_text("a b a")
    result = llmtrain("inspect-data", "a.txt", "--json", "data.tokenizer=some/model", HF_HUB_CACHE="hub")
    assert json.loads(result.stdout)["estimated_tokens"] == 4
    assert "Check the name" in llmtrain("shard-plan", "data.tokenizer=some/other", code=2, HF_HUB_CACHE="hub").stderr


@pytest.mark.parametrize(
    ("template", "expected"), [("A", [0, 1]), ("<s> A", [2, 0, 1]), ("<s> A </s>", [2, 0, 1]), ("A </s>", [0, 1])]
)
def test_a_prompt_starts_as_the_tokenizer_starts_it_and_stays_open(template, expected):
    marks = {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = load_tokenizer(write_tokenizer("tokenizer", template, tokenizer_config=marks))
    assert [tokenizer.prompt(text) for text in ("a b", "<s> a b", "")] == [expected, [2, 0, 1], [2]]


@given(st.text(), st.binary(max_size=4))
@example("é\ufffd", "🦜".encode()[:3])
def test_the_byte_tokenizers_files_encode_and_stream_like_it(tmp_path_factory, text, tail):
    own, folder = load_tokenizer("bytes"), tmp_path_factory.mktemp("bytes")
    for name, content in own.files.items():
        (folder / name).write_bytes(content)
    for tokenizer in (own, load_tokenizer(str(folder))):
        assert tokenizer.prompt(text) == [256, *text.encode()] and tokenizer.stops == [257]
        ids = text.encode() + tail  # the tail may be half a character, or no UTF-8 at all
        assert "".join(tokenizer.stream(tokenizer.prompt(text), ids)) == ids.decode(errors="replace")
    assert "".join(tokenizer.stream([97], [256, 98])) == "<|bos|>b"
