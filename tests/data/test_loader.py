from collections import Counter
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest
from corpora import (
    corpus_of,
    cuts_for,
    in_miniature,
    loader,
    numbered,
    pairs_in,
    pairs_of,
    take,
    through_hosts,
)
from formats import FORMATS, write
from helpers import plan_for
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llmtrain.data import order
from llmtrain.data.lanes import Position, SourcePosition
from llmtrain.data.sharding import steps_for_epochs
from llmtrain.data.token_file import TokenFile
from llmtrain.presets.arithmetic import ceil_div

tweets = st.lists(st.integers(0, 12), min_size=1, max_size=80)
books = st.lists(st.integers(100, 900), min_size=1, max_size=4)
one_huge_document = st.tuples(st.integers(1, 4000)).map(list)
tweets_beside_books = st.tuples(tweets, books).map(lambda both: both[0] + both[1])
lengths = (
    tweets | one_huge_document | tweets_beside_books | tweets_beside_books.flatmap(st.permutations).map(list)
).filter(any)
lengths = lengths | lengths.map(sorted) | lengths.map(lambda each: sorted(each, reverse=True))
batch_sizes, row_lengths = st.sampled_from([1, 2, 3, 4, 8, 16, 50]), st.sampled_from([1, 5, 16, 64])


@pytest.fixture
def miniature():
    with in_miniature():
        yield


def documents_by_lane(batches):
    """Rebuilds the texts from the real targets of each row."""
    targets, real = (np.concatenate([getattr(batch, name) for batch in batches], 1) for name in ("targets", "real"))
    lanes = ["".join(map(chr, row[mask])) for row, mask in zip(targets, real, strict=True)]
    return [lane.split(chr(257))[:-1] for lane in lanes]


@settings(max_examples=100)
@given(lengths, batch_sizes, row_lengths)
def test_one_epochs_worth_of_batches_holds_every_token(lengths, batch_size, length):
    with in_miniature():
        documents = numbered(lengths)
        batches = take(ceil_div(sum(lengths), batch_size * length), corpus_of(documents), batch_size, length)
    assert pairs_in(batches).keys() == pairs_of(documents).keys()
    assert all(batch.real.all() for batch in batches)


@settings(max_examples=100)
@given(st.lists(lengths, min_size=1, max_size=4), batch_sizes, row_lengths, st.integers(1, 3))
@example([[9]], 16, 5, 200)
@example([[70]] * 20, 8, 16, 1)
def test_epochs_train_each_token_that_often_in_nearly_full_batches(sources, batch_size, length, epochs):
    documents = [numbered(own, first=10_000 * number) for number, own in enumerate(sources)]
    with in_miniature():
        corpus = corpus_of(*documents, weights=[number + 1 for number in range(len(sources))])
        batches = take(None, corpus, batch_size, length, epochs)
    assert pairs_in(batches) == pairs_of([each for own in documents for each in own] * epochs)
    assert len(batches) == steps_for_epochs(cuts_for(corpus, batch_size, length), epochs, length)
    assert len(batches) <= ceil_div(epochs * corpus.tokens, batch_size * length) + 1
    for inputs, targets, positions, real, scored in batches:
        continues = real[:, 1:] & (positions[:, 1:] > 0)
        assert (inputs[:, 1:] == targets[:, :-1])[continues].all()
        assert (np.diff(positions) == 1)[continues].all()
        assert (positions[:, 0] == 0).all() and (scored == real).all()


@given(lengths, batch_sizes, row_lengths, st.integers(1, 2))
def test_a_corpus_that_is_not_counted_still_trains_each_token_once_an_epoch(lengths, batch_size, length, epochs):
    documents = numbered(lengths)
    with in_miniature(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmtrain.data.index.SAMPLED_PARTS", 2)
        corpus = corpus_of(documents, counted=False)
        assert pairs_in(take(None, corpus, batch_size, length, epochs)) == pairs_of(documents * epochs)


corpora = st.none() | st.tuples(st.lists(lengths, min_size=1, max_size=2), st.booleans())


@settings(max_examples=60)
@given(corpora, st.sampled_from([None, 1, 2]), st.integers(0, 30), st.integers(0, 30))
def test_resuming_twice_on_other_hosts_gives_the_batches_of_an_unbroken_run(data, epochs, first, second):
    with in_miniature():
        corpus = data and corpus_of(*map(numbered, data[0]), counted=data[1])
        resumed = through_hosts(corpus, 4, 7, epochs, [(4, first), (2, second), (4, 64 - first - second)])
        np.testing.assert_array_equal(resumed, take(64, corpus, 4, 7, epochs))


@pytest.mark.parametrize("name", FORMATS)
def test_one_file_on_16_hosts_resumes_exactly_in_every_format(name, miniature):
    texts = [f"row {index} " * (1 + index % 9) for index in range(130)]
    corpus = plan_for(f"data.path={write(name, texts)}", "data.text_rows=line").corpus
    resumed = through_hosts(corpus, 16, 20, 2, [(16, 3), (2, 14), (4, 15)])
    unbroken = take(32, corpus, 16, 20, 2)
    np.testing.assert_array_equal(resumed, unbroken)
    assert not unbroken[-1].real.any()
    assert pairs_in(unbroken) == pairs_of([text.encode() if corpus.holds_ids else text for text in texts] * 2)


def test_a_resume_reads_only_from_its_position(monkeypatch, miniature):
    corpus = corpus_of([f"{index:04}" for index in range(3000)])
    with loader(corpus, 1, 5) as batches:
        list(islice(batches, 2500))
        state = batches.get_state()
    read, original = [], TokenFile.read
    monkeypatch.setattr(TokenFile, "read", lambda self, a, b: read.append(b - a) or original(self, a, b))
    with loader(corpus, 1, 5) as batches:
        batches.set_state(state)
        next(batches)
    assert 0 < sum(read) <= 200


def test_documents_around_the_row_length_go_on_in_the_next_batch():
    texts = [letter * size for letter, size in zip("abcdef", [14, 16, 17, 55, 1, 0], strict=True)]
    batches = take(None, corpus_of(texts), 1, 16, epochs=1)
    assert sorted(documents_by_lane(batches)[0]) == sorted(texts)
    assert all(batch.real.all() for batch in batches[:-1])


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_packed_blocks_and_long_documents_get_whole_rows(batch_size):
    (first, *batches) = take(150, corpus_of(numbered([64] * 1001)), batch_size, 64)
    assert all((batch.positions == np.arange(64)).all() for batch in (first, *batches))
    batches = take(3000 // batch_size, corpus_of(numbered([100_003, 17, 50_001])), batch_size, 64)
    assert np.mean([batch.positions[:, -1] == 63 for batch in batches]) > 0.98


def test_a_host_whose_data_ends_first_gives_padding_until_all_have_ended():
    corpus = corpus_of(["a", "b" * 22])
    first, second = ([batch.real.sum() for batch in take(3, corpus, 2, 10, 1, rows=[row])] for row in (0, 1))
    assert (first, second) == ([10, 10, 0], [5, 0, 0])


@pytest.mark.parametrize("batch_size", [1, 8, 13])
def test_a_mixture_keeps_its_weights_in_tokens_whatever_the_rows_lengths(batch_size):
    corpus = corpus_of(["a" * 3] * 50, ["b" * 90] * 5, ["c" * 20] * 9, weights=[0.7, 0.2, 0.1])
    rows = np.array([batch.targets.min(1) for batch in take(200, corpus, batch_size, 8)])
    for letter, weight in zip(b"abc", (0.7, 0.2, 0.1), strict=True):
        assert (rows == letter).mean(0) == pytest.approx(weight, abs=0.02)
        assert (np.abs((rows == letter).sum(1) - weight * batch_size) < 1.01).all()


def test_the_other_sources_fill_in_by_their_weights_for_one_that_has_ended():
    corpus = corpus_of(["a" * 7], ["b" * 7] * 900, ["c" * 7] * 900, weights=[6, 1, 3])
    rows = Counter(chr(row.min()) for batch in take(100, corpus, 4, 8, epochs=1) for row in batch.targets)
    assert rows == pytest.approx({"a": 1, "b": 100, "c": 300}, abs=6)


def test_each_epoch_and_seed_has_its_own_order():
    texts = [f"{index:02}" for index in range(30)]
    once, thrice, reseeded = (
        documents_by_lane(take(None, corpus_of(texts), 1, 10, epochs, seed=seed))[0]
        for epochs, seed in ((1, 0), (3, 0), (1, 1))
    )
    assert thrice[:30] == once
    assert len({tuple(order) for order in (texts, once, thrice[30:60], thrice[60:], reseeded)}) == 5


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("name", ["a.parquet", "one-group.parquet", "a.jsonl.gz", "one-document.jsonl"])
def test_a_sorted_file_is_drawn_on_evenly_from_the_start(name, batch_size):
    rows = [[kind] * 65 for kind in range(10) for _ in range(5000 if "parquet" in name else 1000)]
    rows = [[each for row in rows for each in row]] if "document" in name else rows
    corpus = plan_for(f"data.path={write(name, rows, len(rows) if 'group' in name else 1000)}").corpus
    kinds = np.concatenate([batch.targets[:, 0] for batch in take(800 // batch_size, corpus, batch_size, 64)])
    assert 55 < np.bincount(kinds, minlength=10).min() <= np.bincount(kinds).max() < 110
    assert len(set(kinds[:60])) == 10


def test_lanes_go_straight_to_their_next_share_of_a_source_far_smaller_than_a_batch():
    with patch.object(order, "groups", wraps=order.groups) as groups:
        assert all(batch.real.all() for batch in take(2, corpus_of(["a" * 20]), 512, 16))
    assert groups.call_count < 20 * 512


def test_one_document_fills_a_batch_with_different_text():
    (batch,) = take(1, corpus_of([" ".join(map(str, range(2000)))]), 8, 16)
    assert batch.real.all()
    assert len({row.tobytes() for row in batch.inputs}) == 8


def test_a_stored_position_keeps_its_meaning():
    """Checkpoints hold positions, so a change to the order of tokens needs a new format version."""
    corpus = corpus_of(numbered([*np.random.RandomState(0).randint(300, size=30_000), 3_000_000]))
    assert [part.total.tokens for part in corpus.sources[0].parts[:2]] == [528, 520651]
    with loader(corpus, 2, 128) as batches:
        batches.set_state({0: Position(9, (SourcePosition(1, 0, 2, 256, 384),)), 1: Position()})
        assert [batch.targets[:, -1].tolist() for batch in islice(batches, 3)] == [
            [7414134, 4025540],
            [5915126, 7330422],
            [5844470, 5254134],
        ]
