import json
from collections import Counter
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmtrain.data.corpus import Corpus
from llmtrain.data.loader import training_batches
from llmtrain.data.readers import MemoryReader
from llmtrain.data.tokenizer import ByteTokenizer
from llmtrain.presets.validate import validate


class SmallBlocks(Corpus):
    block_rows = 3


def loader(texts, batch_size, length, epochs=None, rows=None, tokenizer=None, seed=0):
    settings = {"train": {"batch_size": batch_size, "seq_len": length}, "data": {"epochs": epochs}}
    config = validate(settings | {"run": {"seed": seed}})
    corpus = texts and SmallBlocks((MemoryReader("a", texts[:4]), MemoryReader("b", []), MemoryReader("c", texts[4:])))
    return closing(training_batches(config, corpus, tokenizer or ByteTokenizer(), rows or range(batch_size)))


def take(count, *arguments, **options):
    with loader(*arguments, **options) as batches:
        return list(islice(batches, count))


def documents_by_lane(batches):
    """Rebuilds the texts from the real targets of each row."""
    targets, real = (np.concatenate([getattr(batch, name) for batch in batches], 1) for name in ("targets", "real"))
    lanes = ["".join(map(chr, row[mask])) for row, mask in zip(targets, real, strict=True)]
    return [lane.split(chr(257))[:-1] for lane in lanes]


def test_documents_around_the_row_length_lose_no_token():
    texts = [letter * size for letter, size in zip("abcdefg", [14, 15, 16, 17, 55, 1, 0], strict=True)]
    batches = take(None, texts, 1, 16, epochs=1)
    assert sorted(documents_by_lane(batches)[0]) == sorted(texts)
    assert all(batch.real.all() for batch in batches[:-1])


some_texts = st.lists(st.text("\0ab", max_size=30), min_size=1, max_size=25)


@given(some_texts, st.integers(1, 6), st.integers(1, 12), st.integers(1, 3))
def test_every_row_is_trained_once_an_epoch_on_its_own_next_tokens(texts, batch_size, length, epochs):
    batches = take(None, texts, batch_size, length, epochs)
    assert Counter(text for lane in documents_by_lane(batches) for text in lane) == Counter(texts * epochs)
    for inputs, targets, positions, real in batches:
        continues = real[:, 1:] & (positions[:, 1:] > 0)
        assert (inputs[:, 1:] == targets[:, :-1])[continues].all()
        assert (np.diff(positions) == 1)[continues].all()
        assert (continues == (targets[:, :-1] != 257))[real[:, 1:]].all()
        assert (positions[:, 0] == 0).all() and (positions[inputs == 256] == 0).all()


def test_padding_is_told_by_length_when_the_marks_are_id_zero():
    class ZeroMarks(ByteTokenizer):
        bos = eos = 0

    (batch,) = take(None, ["a\0b"], 1, 6, epochs=1, tokenizer=ZeroMarks())
    assert batch.inputs.tolist() == [[0, 97, 0, 98, 0, 0]]
    assert batch.targets.tolist() == [[97, 0, 98, 0, 0, 0]]
    assert batch.positions.tolist() == [[0, 1, 2, 3, 0, 0]]
    assert batch.real.tolist() == [[True] * 4 + [False] * 2]


@given(some_texts | st.none(), st.sampled_from([None, 1, 2]), st.integers(0, 9), st.integers(0, 9))
def test_resuming_twice_gives_the_batches_of_an_unbroken_run(texts, epochs, first, second):
    resumed, state = [], None
    for count in (first, second, 20 - first - second):
        with loader(texts, 3, 7, epochs) as batches:
            if state:
                batches.set_state(json.loads(state))
            resumed += islice(batches, count)
            state = json.dumps(batches.get_state())
    np.testing.assert_array_equal(resumed, take(20, texts, 3, 7, epochs))


@given(some_texts | st.none())
def test_batches_do_not_depend_on_how_rows_are_split_among_hosts(texts):
    hosts = [take(8, texts, 4, 5, rows=rows) for rows in ([0, 1], [2], [3])]
    np.testing.assert_array_equal(np.concatenate(hosts, axis=2), take(8, texts, 4, 5))


def test_each_epoch_and_seed_has_its_own_order():
    texts = [f"{index:02}" for index in range(30)]
    once, thrice, reseeded = (
        documents_by_lane(take(None, texts, 1, 9, epochs, seed=seed))[0] for epochs, seed in ((1, 0), (3, 0), (1, 1))
    )
    assert thrice[:30] == once
    assert len({tuple(order) for order in (texts, once, thrice[30:60], thrice[60:], reseeded)}) == 5


def test_a_file_sorted_by_topic_is_mixed_from_the_first_batch_and_weighted_evenly():
    texts = ["a"] * 10 + ["b" * 20] * 10
    batches = take(600, texts, 2, 8)
    assert {ord("a"), ord("b")} <= set(batches[0].targets.ravel())
    seen = Counter(text for lane in documents_by_lane(batches) for text in lane)
    assert seen["a"] == pytest.approx(seen["b" * 20], rel=0.1)


def test_fewer_rows_than_lanes_fill_a_batch_with_different_text():
    (batch,) = take(1, [" ".join(map(str, range(2000)))], 8, 16)
    assert batch.real.all()
    assert len({row.tobytes() for row in batch.inputs}) == 8


def test_a_stored_position_keeps_its_meaning():
    """Checkpoints hold positions, so a change to the order of rows needs a new format version."""
    with loader([f"<{index}>" for index in range(20)], 2, 12) as batches:
        batches.set_state({"0": [1, 2, 1, 2], "1": [0, 0, 0, 0]})
        lanes = documents_by_lane(list(islice(batches, 2)))
    assert lanes == [["5>", "<14>", "<19>", "<9>", "<8>"], ["<10>", "<12>", "<11>", "<18>"]]
