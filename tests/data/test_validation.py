import math
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
from corpora import config_for, corpus_of, in_miniature, numbered
from hypothesis import given
from hypothesis import strategies as st

from llmtrain.data import packing, validation
from llmtrain.data.readers.base import Row
from llmtrain.data.validation import Loss, all_batches, figures, sampled_batches


def batches_of(rows, length, batch_size):
    return list(all_batches(corpus_of(rows).sources[0], config_for(batch_size, length), range(batch_size)))


def held(batches):
    return Counter(each for batch in batches for each in zip(*(x[batch.real] for x in batch[:3]), strict=True))


def at_their_own_positions(documents, length):
    return Counter((ids[at], ids[at + 1], at % length) for ids in documents for at in range(len(ids) - 1))


@given(st.lists(st.text(max_size=30), min_size=1), st.integers(1, 20), st.integers(1, 5), st.integers(1, 9))
def test_eval_holds_every_token_once_at_its_own_position(texts, length, rows, small):
    with patch.object(packing, "WAITING_PIECES", small), patch.object(validation, "READ_TOKENS", 3 * small):
        batches = batches_of(texts, length, rows)
    assert held(batches) == at_their_own_positions([[256, *text.encode(), 257] for text in texts], length)


def test_a_document_that_lies_in_several_parts_is_cut_from_its_own_start():
    (ids,) = numbered([1000])
    rows = [Row(ids[max(at - 1, 0) : at + 97], overlap=min(at, 1), ends=at > 900) for at in range(0, 1001, 97)]
    with in_miniature():
        assert held(batches_of(rows, 16, 3)) == at_their_own_positions([ids], 16)


def test_eval_rows_are_nearly_full():
    texts = ["a" * size for size in np.random.default_rng(0).integers(0, 300, 1000)]
    assert np.mean([batch.real for batch in batches_of(texts, 256, 1)]) > 0.98


@given(st.lists(st.integers(0, 90), min_size=1).filter(any), st.integers(1, 20), st.integers(1, 30))
def test_a_sample_is_whole_pieces_within_its_budget_whatever_the_batch(lengths, length, sequences):
    with in_miniature():
        corpus = corpus_of(documents := numbered(lengths))
    one, other = (
        held(*sampled_batches(corpus, config_for(size, length, eval_sequences=sequences), range(size)))
        for size in (1, 3)
    )
    assert one == other <= at_their_own_positions(documents, length)
    assert 0 < one.total() <= sequences * length
    assert (one.total() == sum(lengths)) == (sum(lengths) <= sequences * length)


def test_a_sample_stands_for_sorted_and_uneven_sources():
    """Each target is taken as its own loss, so the true means are known."""
    random = np.random.default_rng(0)
    tweets = [np.full(size, 2) for size in random.integers(2, 30, 20_000)]
    books = [np.full(size, 7) for size in random.integers(2, 9000, 100)]
    corpus = corpus_of(tweets + books, [np.full(300, 50)])
    losses = [
        Loss(sum(batch.targets[batch.scored].sum() for batch in own), sum(batch.scored.sum() for batch in own))
        for own in sampled_batches(corpus, config_for(16, 128), range(16))
    ]
    everything = np.concatenate([ids[1:] for ids in [*tweets, *books, np.full(300, 50)]])
    loss, tokens, bits_per_byte = figures(corpus, losses)
    assert loss == pytest.approx(everything.mean(), rel=0.01)
    assert losses[1] == (50 * 299, 299) and bits_per_byte is None
    assert 0.95 * 256 * 128 < tokens <= 256 * 128


def test_bits_a_byte_counts_the_bytes_of_the_text():
    assert figures(corpus_of(["é" * 5, "abc"]), [Loss(30.0, 15)]) == (2.0, 15, pytest.approx(30 / 13 / math.log(2)))
