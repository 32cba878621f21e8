import base64
import json
import zlib
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from llmtrain.data.tokenization.tokenizer import load_tokenizer
from llmtrain.presets.errors import UserError
from llmtrain.presets.schema import DataConfig

VOCABULARY = {"a": 0, "b": 1, "<s>": 2, "</s>": 3, "<unk>": 4}


def load(name, **settings):
    return load_tokenizer(DataConfig(tokenizer=name, **settings))


def save(folder, files):
    Path(folder).mkdir()
    for name, content in files.items():
        Path(folder, name).write_bytes(content)
    return folder


def write_tokenizer(folder, template="A", truncate=False, added=(), **other_files):
    def piece(name):
        return {"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": 0}}

    marks = ("<s>", "</s>")
    numbered = [*enumerate(marks, 2), *enumerate(added, len(VOCABULARY))]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
        if truncate
        else None,
        "added_tokens": [{"id": number, "content": mark, **flags} for number, mark in numbered],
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
def test_marks_come_from_any_file_and_are_not_added_by_encode(options, bos):
    tokenizer = load(write_tokenizer("tokenizer", **options))
    assert (tokenizer.bos, tokenizer.eos) == (bos, 3)
    assert [ids.tolist() for ids in tokenizer.encode(["a b a", "<s> a </s>", ""])] == [[0, 1, 0], [2, 0, 3], []]


def test_bytes_are_utf8_and_have_fixed_marks():
    assert load(None).encode(["\0\u00e9"])[0].tolist() == [0, 0xC3, 0xA9]
    with pytest.raises(UserError, match="fixed marks"):
        load("bytes", end_token="0")


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        (("<|im_start|>", "<|im_end|>"), ("<|endoftext|>", "<|endoftext|>")),
        ((None, "<|im_end|>"), ("<|endoftext|>", "<|endoftext|>")),
        (("<|begin_of_text|>", "<|eot_id|>"), ("<|begin_of_text|>", "<|end_of_text|>")),
        (("<bos>", "<end_of_turn>"), ("<bos>", "<eos>")),
        (("<s>", "<|end|>"), ("<s>", "<|endoftext|>")),
        (("<s>", "<|im_end|>"), ("<s>", "</s>")),
    ],
    ids=["smollm2", "qwen", "llama3", "gemma", "phi3", "tuned-mistral"],
)
def test_an_instruct_model_marks_documents_as_its_base_and_stops_at_both_ends(named, expected):
    added = sorted({*named, *expected} - {None, *VOCABULARY})
    ids = VOCABULARY | {text: number for number, text in enumerate(added, len(VOCABULARY))}
    settings = {"bos_token": named[0], "eos_token": named[1]}
    tokenizer = load(write_tokenizer("tokenizer", added=added, tokenizer_config=settings))
    assert (tokenizer.bos, tokenizer.eos) == (ids[expected[0]], ids[expected[1]])
    assert tokenizer.stops == [ids[expected[1]], ids[named[1]]]


def test_a_base_model_keeps_its_end_token_beside_a_better_known_one():
    assert load(write_tokenizer("base", added=["<|endoftext|>"], tokenizer_config={"eos_token": "</s>"})).eos == 3


def test_a_lone_file_ends_documents_with_a_usual_token_or_asks_for_one():
    path = Path(write_tokenizer("own", added=["<|endoftext|>"]), "tokenizer.json")
    assert (load(str(path)).bos, load(str(path)).eos) == (5, 5)
    path.write_text(path.read_text().replace("<|endoftext|>", "STOP").replace("</s>", "c"))
    with pytest.raises(UserError, match=r"names no end token.*Set data\.end_token"):
        load("own")
    assert (load("own", end_token="STOP").bos, load("own", end_token="5").eos) == (5, 5)


def test_chosen_marks_change_the_fingerprint_and_survive_an_export():
    folder = write_tokenizer("tokenizer", "<s> A </s>")
    chosen = load(folder, start_token="a", end_token="1")
    assert (chosen.bos, chosen.eos, chosen.stops) == (0, 1, [1, 3]) and load(folder, end_token="b").bos == 2
    assert load(folder).fingerprint != chosen.fingerprint == load(save("export", chosen.standalone_files())).fingerprint
    assert load(save("bytes-copy", load("bytes").files), end_token="\n").eos == ord("\n")
    for value, message in {"5": "Give one below 5", "<end>": "has no token '<end>'", "a b": "one token's"}.items():
        with pytest.raises(UserError, match=message):
            load(folder, end_token=value)


def test_a_plain_tokenizer_ignores_declared_tokens_and_keeps_the_first_releases_fingerprint():
    folder = write_tokenizer("tokenizer", added_tokens={"<think>": 5})
    plain, full = load(folder, plain_tokenizer=True, start_token="2", end_token="3"), load(folder, start_token="2")
    assert (plain.encode(["<think>"])[0].tolist(), full.encode(["<think>"])[0].tolist()) == ([4], [5])
    assert plain.fingerprint == f"checksum {zlib.crc32(Path(folder, 'tokenizer.json').read_bytes()):08x}, bos 2, eos 3"
    Path(folder, "added_tokens.json").unlink()
    assert load(folder, start_token="2").fingerprint != full.fingerprint


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer": []}, r"not a tokenizer\.json file"),
        ({"tokenizer": {"model": {"vocab": 3}}}, 'no "vocab"'),
        ({"tokenizer": {"model": {"vocab": {}}, "added_tokens": ["a"]}}, "not a list of objects"),
        ({"tokenizer": {"model": {"type": "Novel", "vocab": {"a": 0}}}}, "library cannot load"),
        ({"tokenizer_config": []}, r"tokenizer_config\.json of broken is not a JSON object"),
        ({"tokenizer_config": {"eos_token": 3}}, "has 3 where a token's text belongs"),
        ({"tokenizer_config": {"added_tokens_decoder": []}}, "is not an object"),
        ({"tokenizer_config": {"added_tokens_decoder": {"x": {"content": "a"}}}}, "has 'x' where a token's id"),
        ({"special_tokens_map": {"additional_special_tokens": "a"}}, r"special_tokens_map\.json.*where a list"),
        ({"added_tokens": {"a": None}}, r"added_tokens\.json.*where a token's id"),
    ],
)
def test_a_malformed_file_is_named(files, message):
    with pytest.raises(UserError, match=message):
        load(write_tokenizer("broken", **files))


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("tokenizer.model", base64.b64encode(b"a") + b" 0\n", "a tiktoken file.*TikTokenConverter"),
        ("tokenizer.model", b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02\xce", "a SentencePiece model.*save_pretrained"),
        ("vocab.json", b'{"a": 0, "model": 1}', "the old format.*GPT2Tokenizer"),
    ],
)
def test_another_format_gets_its_conversion_step(filename, content, message):
    for name in (save("other", {filename: content}), f"other/{filename}"):
        with pytest.raises(UserError, match=f"(?s){message}"):
            load(name)
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        load(".")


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
    tokenizer = load(write_tokenizer("tokenizer", template, tokenizer_config=marks))
    assert [tokenizer.prompt(text) for text in ("a b", "<s> a b", "")] == [expected, [2, 0, 1], [2]]


@given(st.text(), st.binary(max_size=4))
@example("é\ufffd", "🦜".encode()[:3])
def test_the_byte_tokenizers_files_encode_and_stream_like_it(tmp_path_factory, text, tail):
    own, folder = load("bytes"), tmp_path_factory.mktemp("bytes")
    for name, content in own.files.items():
        (folder / name).write_bytes(content)
    for tokenizer in (own, load(str(folder))):
        assert tokenizer.prompt(text) == [256, *text.encode()] and tokenizer.stops == [257]
        ids = text.encode() + tail  # the tail may be half a character, or no UTF-8 at all
        assert "".join(tokenizer.stream(tokenizer.prompt(text), ids)) == ids.decode(errors="replace")
    assert "".join(tokenizer.stream([97], [256, 98])) == "<|bos|>b"
