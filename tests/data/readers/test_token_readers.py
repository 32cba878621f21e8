from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from formats import write, write_datatrove, write_llmc
from hypothesis import given
from hypothesis import strategies as st
from reading import read, reader

from llmtrain.data.readers import flat, indexed
from llmtrain.presets.errors import UserError

IDS = [11, 12, 13, 50256, 21, 22, 50256, 31, 32, 33, 34, 50256]
some_ids = st.lists(st.integers(100, 60_000), max_size=30)


@given(some_ids.filter(len), st.integers(1, 80), st.integers(1, 9))
def test_a_flat_stream_is_one_document_however_it_is_cut(ids, size, fragment):
    np.save("real.npy", np.array(ids, ">i4"))
    with patch.object(flat, "FRAGMENT_IDS", fragment):
        for name in "real.npy", write_llmc("gpt2.bin", ids), write_llmc("llama.bin", ids, llama=True):
            assert read(name, size=size, token_dtype="uint8") == [ids]
        for name, dtype in {"nanogpt.bin": "uint16", "dolma.npy": "uint32", "a.ds": "int64"}.items():
            assert read(name, np.array(ids, dtype).tobytes(), size, token_dtype=dtype) == [ids]


@given(st.lists(some_ids, max_size=9), st.integers(1, 80), st.integers(1, 9))
def test_indexed_documents_are_whole_however_they_are_cut(documents, size, few):
    write_datatrove("wide.ds", documents, "<u4")
    with patch.object(flat, "FRAGMENT_IDS", few), patch.object(indexed, "DOCUMENTS_PER_READ", few):
        for name in write("a.bin", documents), write("a.ds", documents), "wide.ds":
            assert read(name, size=size) == documents


def test_a_matrix_has_a_document_in_each_row():
    np.save("a.npy", matrix := np.arange(12).reshape(4, 3))
    assert read("a.npy", size=50) == matrix.tolist()
    assert reader("a.npy").place(reader("a.npy").extents(50)[1], 1) == "row 3"


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_a_file_that_does_not_state_its_type_asks_for_it(dtype):
    with pytest.raises(UserError, match=rf"token_dtype={dtype} looks right.* 11 12 13 50256 .*Megatron.* \.idx"):
        read("train.bin", np.array(IDS, dtype).tobytes())
    assert read("train.bin", token_dtype=dtype) == [IDS]


@pytest.mark.parametrize(
    ("stored", "stated"), [("uint32", "uint16"), ("uint16", "uint32"), ("int64", "int32"), ("uint32", "int64")]
)
def test_a_type_that_is_plainly_wrong_is_refused(stored, stated):
    ids = np.random.default_rng(0).integers(50_000 if stored == "uint16" else 128_000, size=100)
    with pytest.raises(UserError, match=f"does not hold {stated} ids.* data.token_dtype={stored} looks right"):
        read("a.bin", ids.astype(stored).tobytes(), token_dtype=stated)


def test_a_tiny_vocabulary_is_not_taken_for_a_wrong_type():
    assert read("a.bin", np.array([3, 0, 2, 1] * 9, "uint16").tobytes(), token_dtype="uint16") == [[3, 0, 2, 1] * 9]


def test_files_of_the_wrong_size_are_refused():
    with pytest.raises(UserError, match="23 bytes, which is no whole number of uint16 ids"):
        read("a.bin", np.array(IDS, "uint16").tobytes()[:-1], token_dtype="uint16")
    np.save("a.npy", IDS)
    for name in write_llmc("a.bin", IDS), "a.npy":
        with pytest.raises(UserError, match="but its header says"):
            read(name, Path(name).read_bytes()[:-8])
    for name in write("b.bin", [IDS] * 3), write("b.ds", [IDS] * 3):
        with pytest.raises(UserError, match="its index ends row 2 at"):
            read(name, Path(name).read_bytes()[:-2])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(3), "holds float64"),
        (np.array([[1], None], object), "holds object"),
        (np.ones((2, 2, 2), int), "one or two axes"),
        (np.ones((2, 3), int).T, "column by column"),
    ],
)
def test_arrays_of_other_kinds_are_refused(array, message):
    np.save("a.npy", array)
    with pytest.raises(UserError, match=message):
        read("a.npy")


def test_an_index_is_a_companion():
    for name, index in {"a.bin": "a.idx", "a.ds": "a.ds.index"}.items():
        assert [file.basename for file in reader(write(name, [IDS])).companions()] == [index]
    assert reader(write_llmc("b.bin", IDS)).companions() == []
