import json
from collections import Counter
from contextlib import closing
from itertools import islice, takewhile

import numpy as np
import pytest
from formats import FORMATS, write
from helpers import plan_for
from hypothesis import given
from hypothesis import strategies as st

from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.loader import training_batches
from llmtrain.data.readers.base import MemoryReader
from llmtrain.data.tokenizer import ByteTokenizer
from llmtrain.presets.errors import UserError
from llmtrain.presets.validate import validate


@pytest.fixture(autouse=True, scope="module")
def blocks_of_three_rows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Source, "block_rows", 3)
        yield


def source(texts, weight=1.0):
    return Source((MemoryReader("a", texts[:4]), MemoryReader("b", []), MemoryReader("c", texts[4:])), weight)


def loader(data, batch_size, length, epochs=None, rows=None, tokenizer=None, seed=0):
    """`data` is a corpus, a list of texts, or None for random tokens."""
    settings = {"train": {"batch_size": batch_size, "seq_len": length}, "data": {"epochs": epochs}}
    config = validate(settings | {"run": {"seed": seed}})
    corpus = Corpus((source(data),)) if isinstance(data, list) else data
    return closing(training_batches(config, corpus, tokenizer or ByteTokenizer(), rows or range(batch_size)))


def take(count, *arguments, **options):
    """`count` batches, or all of them up to the first that is only padding."""
    with loader(*arguments, **options) as batches:
        return list(islice(batches, count) if count else takewhile(lambda batch: batch.real.any(), batches))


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


mixtures = st.tuples(some_texts, some_texts).map(lambda pair: Corpus((source(pair[0], 3), source(pair[1]))))


def through_hosts(data, batch_size, length, epochs, legs):
    """The global batches of a run that is saved and resumed after each (hosts, steps) leg."""
    steps, state = [], None
    for hosts, count in legs:
        parts, saved = [], {}
        for rows in np.split(np.arange(batch_size), hosts):
            with loader(data, batch_size, length, epochs, rows.tolist()) as batches:
                if state:
                    batches.set_state(json.loads(state))
                parts.append(list(islice(batches, count)))
                saved |= batches.get_state()
        steps += [np.concatenate(step, axis=1) for step in zip(*parts, strict=True)]
        state = json.dumps(saved)
    return steps


@given(some_texts | mixtures | st.none(), st.sampled_from([None, 1, 2]), st.integers(0, 9), st.integers(0, 9))
def test_resuming_twice_on_other_hosts_gives_the_batches_of_an_unbroken_run(data, epochs, first, second):
    resumed = through_hosts(data, 4, 7, epochs, [(4, first), (2, second), (4, 20 - first - second)])
    np.testing.assert_array_equal(resumed, take(20, data, 4, 7, epochs))


@pytest.mark.parametrize("name", FORMATS)
def test_one_file_on_16_hosts_resumes_exactly_in_every_format(name):
    texts = [f"row {index} " * (1 + index % 9) for index in range(130)]
    corpus = plan_for(f"data.path={write(name, texts)}").corpus
    resumed = through_hosts(corpus, 16, 20, 2, [(16, 3), (2, 14), (4, 43)])
    unbroken = take(60, corpus, 16, 20, 2)
    np.testing.assert_array_equal(resumed, unbroken)
    assert not unbroken[-1].real.any()
    assert sum(batch.real.sum() for batch in unbroken) == 2 * sum(
        len(text) + (-1 if ".bin" in name else 1) for text in texts
    )


def test_a_resume_reads_only_from_its_position(monkeypatch):
    texts = [f"{index:04}" for index in range(3000)]
    with loader(texts, 1, 5) as batches:
        list(islice(batches, 2500))
        state = batches.get_state()
    read, values = [], MemoryReader.values
    monkeypatch.setattr(MemoryReader, "values", lambda self, a, b: read.append(b - a) or values(self, a, b))
    with loader(texts, 1, 5) as batches:
        batches.set_state(state)
        next(batches)
    assert 0 < sum(read) <= 12


def test_a_host_whose_data_ends_first_gives_padding_until_all_have_ended():
    texts = ["a", "b" * 39]
    first, second = ([batch.real.sum() for batch in take(5, texts, 2, 10, 1, rows=[row])] for row in (0, 1))
    assert (first, second) == ([2, 0, 0, 0, 0], [10, 10, 10, 10, 0])


@pytest.mark.parametrize("batch_size", [1, 8, 13])
def test_a_mixture_keeps_its_weights_in_tokens_whatever_the_rows_lengths(batch_size):
    corpus = Corpus((source(["a" * 3] * 50, 0.7), source(["b" * 90] * 5, 0.2), source(["c" * 20] * 9, 0.1)))
    rows = np.array([batch.targets.min(1) for batch in take(200, corpus, batch_size, 8)])
    for letter, weight in zip(b"abc", (0.7, 0.2, 0.1), strict=True):
        assert (rows == letter).mean(0) == pytest.approx(weight, abs=0.02)
        assert (np.abs((rows == letter).sum(1) - weight * batch_size) < 1.01).all()


def test_a_mixture_with_epochs_reads_all_of_every_source():
    short, long = ["a" * 5] * 3, [f"b{index}" for index in range(40)]
    batches = take(None, Corpus((source(short, 9), source(long))), 2, 4, epochs=2)
    targets = np.concatenate([batch.targets[batch.real] for batch in batches])
    assert Counter(targets.tolist()) == Counter([*"".join(short + long).encode(), *[257] * 43] * 2)


def test_a_null_among_token_ids_adds_no_foreign_marks():
    corpus = plan_for(f"data.path={write('a.parquet', [None] * 40 + [[1, 2, 3]])}", "model.vocab_size=8").corpus
    assert [batch.targets.tolist() for batch in take(None, corpus, 1, 2, epochs=1)] == [[[2, 3]]]


def test_data_with_nothing_to_predict_is_refused():
    with pytest.raises(UserError, match="has two tokens"):
        take(1, plan_for(f"data.path={write('a.jsonl', [[1], [2], []])}").corpus, 2, 4)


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
