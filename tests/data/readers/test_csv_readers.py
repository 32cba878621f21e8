import csv
import io

import pytest
from reading import read, reader, skipping

from llmtrain.presets.errors import UserError

TEXTS = ["plain", 'a, b; c | d\t"e"', "two\n\nparagraphs", " caf\u00e9 ", "007"]


def saved(delimiter=",", ending="\n", quoting=csv.QUOTE_MINIMAL):
    out = io.StringIO()
    table = [("id", "text", "label"), *((index, text, "x") for index, text in enumerate(TEXTS))]
    csv.writer(out, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(table)
    return out.getvalue().replace("\n", ending)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize(
    "content",
    [
        *(saved(delimiter, quoting=quoting) for delimiter in ",;\t|" for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)),
        "\ufeff" + saved(ending="\r\n"),
        saved(ending="\r").rstrip(),
        "\ufeffsep=;\r\n" + saved(";"),
        "sep=:\n" + saved(":"),
        "Ferry notes\n" + saved(),
        "Notes, text and labels, May\n\n" + saved(),
        "Ferry notes,,\n,,\n" + saved() + ",,\n\n \n",
        "# one, two, three, four\n" + saved(),
        saved().replace("id,text,label", "id , text ,label"),
        saved().replace("x\n2", "x\n\ufeffid,text,label\n2"),
        saved().replace("x\n", "x,,\n").replace("label", "label,,"),
    ],
)
def test_files_as_people_save_them_equal_a_clean_one(name, content):
    assert read(name, content) == TEXTS
    assert reader(name).columns() == reader(name, column="body").columns() == ["id", "text", "label"]


def test_a_space_after_each_comma_is_not_text():
    assert read("a.csv", 'id, text\n1, "a, b"\n2, c\n') == ["a, b", "c"]


@pytest.mark.parametrize(
    "texts",
    [['"Stop," she said.', '"Go"'], ['"It opens', "plain", 'and closes"'], ['a 5" nail', '"Go"'], ['"never closed']],
)
def test_tsv_may_hold_bare_quotes(texts):
    assert read("a.tsv", "id\ttext\n0\tfirst\n" + "".join(f"x\t{text}\n" for text in texts)) == ["first", *texts]


def test_one_column():
    assert read("a.csv", 'text\na; b\n"c, d"\ntext\n') == ["a; b", "c, d", "text"]
    assert read("a.tsv", 'text\na, b\n"c\nd"\n') == ["a, b", "c\nd"]
    with pytest.raises(UserError, match=r"line 2 has 2 fields, but the header has 1.* data.delimiter"):
        read("a.csv", "text\na, b\n")
    assert read("a.csv", delimiter="tab") == read("a.csv", delimiter="\\t") == ["a, b"]


def test_a_field_may_be_huge_or_empty():
    assert read("a.csv", f'id,text\n1,"{"a," * 200_000}"\n2,\n') == ["a," * 200_000, ""]


def test_reading_goes_on_past_bad_rows():
    content = b'id,text\n1,"a\nb"\n2,c, d\n\n3\n4,caf\xe9\n5,e\n'
    assert skipping("a.csv", content) == ["a\nb", "line 4", "line 6", "line 7", "e"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n1,Hello, world\n", "line 2 has 3 fields, but the header has 2"),
        ("id,text,,\n1,Hello, world,\n", "line 2 has 4 fields, but the header has 2"),
        ("id,text\n1,two\nlines\n", "line 3 has 1 field,"),
        ('id,text\n1,a\n2,"open\n3,b\n', "line 3 opens a quote that is never closed"),
        ('id,text\n1,"open\n2,"b"\n', "line 2 has a quoted field that is not closed"),
        ('id,text\n1,"open\n2,b\n3,a nail of 5"\n', "line 2 opens a quote that takes in the next 2 rows"),
        ('id,text\n1,"say \\"hi\\" twice"\n', 'write it as ""'),
        ('id\ttext\n1\t"a ""b"""\n2\t"open\n3\tc\n', "line 3 opens a quote that is never closed"),
        ("id;Text\n1;a\n", r"has no column 'text'.* Did you mean Text\?"),
        ("id,kind,body\n1,text,hello\n", "line 1 looks like the header"),
        ("1,The ferry leaves.\n2,Bring a coat.\n", "has no header"),
        ("id:text\n1:a\n", "Set data.delimiter"),
        ("text,text\na,b\n", "several columns named"),
        ("id,text\n1,a\n".encode("utf-16"), "is not valid UTF-8"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause(content, message):
    with pytest.raises(UserError, match=message):
        read("a.csv", content)


def test_a_delimiter_is_one_character():
    assert read("a.csv", "id:text\n1:a, b\n", delimiter=":") == ["a, b"]
    with pytest.raises(UserError, match="cannot be 'comma'"):
        read("a.csv", delimiter="comma")


def test_token_ids_in_cells_are_not_taken_for_text():
    with pytest.raises(UserError, match="holds lists of token ids"):
        read("a.csv", 'text,mask\n"[5, 6, 7]",x\n"[  5   6 ...\n 100]",x\n')
    assert read("b.csv", 'text\n[1]\n"See [1]"\n') == ["[1]", "See [1]"]
