from collections import Counter
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from llmtrain.data import packing
from llmtrain.data.corpus import in_memory
from llmtrain.data.tokenizer import ByteTokenizer
from llmtrain.presets.validate import validate


def batches_of(texts, length, rows):
    config = validate({"train": {"seq_len": length, "batch_size": rows, "eval_sequences": 1}})
    return list(packing.all_batches(in_memory("texts", texts), ByteTokenizer(), config, range(rows)))


@given(st.lists(st.text(max_size=30), min_size=1), st.integers(1, 20), st.integers(1, 5), st.integers(1, 9))
def test_eval_holds_every_token_once_at_its_own_position(texts, length, rows, waiting):
    with patch.object(packing, "WAITING_PIECES", waiting):
        batches = batches_of(texts, length, rows)
    held = Counter(each for batch in batches for each in zip(*(x[batch.real] for x in batch[:3]), strict=True))
    documents = [[256, *text.encode(), 257] for text in texts]
    assert held == Counter((ids[at], ids[at + 1], at % length) for ids in documents for at in range(len(ids) - 1))


def test_eval_rows_are_nearly_full():
    texts = ["a" * size for size in np.random.default_rng(0).integers(0, 300, 1000)]
    assert np.mean([batch.real for batch in batches_of(texts, 256, 1)]) > 0.98
