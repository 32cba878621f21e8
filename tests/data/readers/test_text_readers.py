import gzip
import json
import re
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import documents, read, reader, rows, skipping

from llmtrain.data.readers import json_file, jsonl, lines, text
from llmtrain.presets.errors import UserError

TEXTS = [f'r\u00f6w {index} "\\ \u2028\x85\u6587\U0001f600' for index in range(20)]
RECORDS = [{"id": index, "text": each, "tags": [{"a": 1.5}]} for index, each in enumerate(TEXTS)]
PIECES = ["word", "a", ".", " ", "  ", "\t", "\n", "\r", "\r\n", "\ufeff", "\x0b", "\u00f6", "\u6587", "\U0001f600"]
any_text = st.lists(st.sampled_from(PIECES), max_size=60).map("".join)


@settings(max_examples=150)
@given(any_text, st.integers(1, 50), st.integers(1, 9))
def test_lines_end_in_any_way_and_blank_ones_are_no_rows(content, size, block):
    expected = [line.removeprefix("\ufeff") for line in re.split("\r\n|\r|\n", content)]
    with patch.object(lines, "BLOCK", block):
        assert read("a.txt", content, size, text_rows="line") == [line for line in expected if line.strip(" \t")]


@settings(max_examples=150)
@given(any_text, st.integers(1, 50), st.integers(1, 12), st.integers(1, 30))
def test_running_text_is_one_document_however_it_is_cut(content, size, reach, fragment):
    whole = re.sub("\r\n?", "\n", content.removeprefix("\ufeff"))
    with patch.multiple(text, REACH=reach, FRAGMENT=fragment, LEAST_OVERLAP=2, MOST_OVERLAP=5):
        assert read("a.md", content, size) == ([whole] if whole.strip() else [])
        assert read("a.md.gz", gzip.compress(content.encode()), size) == ([whole] if whole.strip() else [])
        assert documents(text.fragments(content)) == [content]


def test_running_text_is_cut_between_words_with_a_whole_word_repeated():
    content = f"PILOT:\r\nThe tide  is low,\r\nso we wait at {'x' * 90} here\r\n\r\n" * 20 + "end"
    with patch.object(text, "FRAGMENT", 100), patch.object(text, "REACH", 200):
        for some in rows(reader("a.txt", content), 7), list(text.fragments(content)):
            assert len(some) > 10
            for row in some[1:]:
                assert re.fullmatch(r"\S |\w[\r\n]", row.value[row.overlap - 1 : row.overlap + 1])
                assert row.value[0] in " \nP"


def test_running_text_that_is_not_utf8_is_named_with_its_line():
    content = b"one two\r\n" * 30 + b"caf\xe9\n" + b"one two\n" * 30
    for name, stored in {"a.txt": content, "a.txt.gz": gzip.compress(content)}.items():
        for size in (20, 1000):
            with pytest.raises(UserError, match="line 31 is not valid UTF-8"):
                read(name, stored, size)


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSON"])
@pytest.mark.parametrize(
    ("start", "between"), [("\ufeff", "\r\n"), ("\ufeff\n", "\n \n"), ("", "\r"), ("", "\n\ufeff")]
)
def test_jsonl_as_people_save_it(name, start, between):
    assert read(name, start + between.join(map(json.dumps, RECORDS)) + between, size=100) == TEXTS


@pytest.mark.parametrize("buffer", [1, 7, 1000])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        json.dumps(TEXTS),
        "\ufeff\r\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
        json.dumps(RECORDS[:5]) + "\n[]\n" + json.dumps(RECORDS[5:]),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
    ids=["one line", "strings", "windows", "joined", "indented objects"],
)
def test_json_arrays(content, buffer):
    with patch.object(json_file, "READ_CHARACTERS", buffer):
        assert read("a.json", content, size=40) == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_lone_surrogate_becomes_the_replacement_character(name):
    records = [{"text": "a\ud83d \\ud83d \U0001f600 \ude00"}, {"text": "b", "title": "\ud83d"}]
    content = json.dumps(records) if name == "a.json" else "\n".join(map(json.dumps, records))
    assert read(name, content) == ["a\ufffd \\ud83d \U0001f600 \ufffd", "b"]


def test_reading_goes_on_past_bad_rows():
    content = b'{"text": "a"}\r\n\r\n{"text": \r\n{"text": "\xff"}\r\n{"body": "b"}\r\n{"text": 1}\r\n{"text": "c"}'
    assert skipping("a.jsonl", content) == ["a", "line 3", "line 4", "line 5", "line 6", "c"]
    assert skipping("a.json", '[{"text": "a"}, 12345, {}, {"text": "c"}]') == ["a", "row 1", "row 2", "c"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", b'{"text": 3}', "holds int"),
        ("a.jsonl", b'{"text": [1, 2.5]}', "not a token id"),
        ("a.jsonl", b'{"text": [1, null]}', "a null among"),
        ("a.jsonl", b'{"text": [{"role": "user"}]}', "a list of dicts"),
        ("a.jsonl", b'{"text": [99999999999999999999]}', "not a token id"),
        ("a.jsonl", b'[{"text": "a"}]', r"not a JSON object.* end the name in \.json"),
        ("a.jsonl", b'{\n "text": "a"\n}', r"end the name in \.json"),
        ("a.jsonl", b"[" * 1_000_000, "recursion limit"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "line 1 is not valid UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "a.jsonl.gz, .* cannot be read: Truncated"),
        ("a.json", b"[" * 1_000_000, "nested too deeply"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "row 2 is cut off"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"},\n]', "row 2 is not JSON .*line 3"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "row 1 is not JSON .*',' or ']', on line 2"),
        ("a.json", b'[{"text": "caf\xe9"}]', "is not valid UTF-8"),
        ("a.json", json.dumps({"version": 1, "data": RECORDS}).encode(), "rows under 'data'"),
        ("a.json", json.dumps({"data": RECORDS * 1000}, indent=1).encode(), "rows under 'data'"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}', 'orient="records"'),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_bad_json_is_named_with_its_place(name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_a_long_line_comes_in_fragments(ensure_ascii):
    long = '\U0001f600 She said "\u00f6\\u1234".\n' + "The ferry leaves at noon. " * 80_000 + "\U0001f600" * 9000
    record = {"html": "x" * 100_000, "text": long, "id": 1}
    file = reader("a.jsonl", f'{json.dumps(record, ensure_ascii=ensure_ascii)}\n{{"text": "b"}}\n')
    with patch.object(jsonl, "LONG_LINE", 1000), patch.multiple(text, FRAGMENT=10_000, REACH=100):
        assert documents(rows(file, 1 << 19)) == [long, "b"]
        assert file.columns() == ["html", "text", "id"]
        assert max(len(row.value) for row in rows(file)) < 11_000
    with patch.object(lines, "LONG_LINE", 1000), patch.multiple(text, FRAGMENT=10_000, REACH=100):
        file = reader("a.txt", long.replace("\n", " "), text_rows="line")
        assert documents(rows(file)) == [long.replace("\n", " ")]
