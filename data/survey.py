"""Measurements of a data set, for people to read before they train on it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from llmtrain.data.corpus import Corpus
from llmtrain.data.packing import Batch
from llmtrain.data.sharding import compute_file_sharding
from llmtrain.data.tokenizer import Tokenizer

SAMPLED_PLACES = 16


@dataclass(frozen=True)
class Survey:
    sampled_rows: int
    empty_rows: int
    tokens_per_row: dict[str, int]
    estimated_tokens: int
    unigram_entropy: float  # the loss of a model that knows only how common each token is
    samples: list[str]


def survey(corpus: Corpus, tokenizer: Tokenizer) -> Survey:
    """Reads up to a block of rows at evenly spaced places, which is all of a small corpus."""
    texts: list[str] = []
    for share in compute_file_sharding(corpus.row_counts, SAMPLED_PLACES):
        wanted = len(texts) + max(corpus.block_rows // 4, 1)
        for file, start, stop in share:
            if len(texts) < wanted:
                texts += corpus.files[file].read(start, min(stop, start + wanted - len(texts)))
    targets = [document[1:] for document in tokenizer.documents(texts)]
    lengths = np.array([len(tokens) for tokens in targets])
    counts = np.bincount(np.concatenate(targets))
    shares = counts[counts > 0] / counts.sum()
    return Survey(
        sampled_rows=len(texts),
        empty_rows=texts.count(""),
        tokens_per_row={"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
        estimated_tokens=round(lengths.mean() * corpus.rows),
        unigram_entropy=float(-(shares * np.log(shares)).sum()),
        samples=texts[:: -(-len(texts) // 3)],
    )


def measure_throughput(batches: Iterator[Batch], seconds: float = 2.0) -> dict[str, float]:
    """Real tokens a second, start-up included, and the share of places that hold one."""
    tokens = places = 0
    started = time.perf_counter()
    for batch in batches:
        tokens, places = tokens + int(batch.real.sum()), places + batch.real.size
        if time.perf_counter() - started > seconds:
            break
    return {"tokens_per_second": tokens / (time.perf_counter() - started), "fill": tokens / max(places, 1)}
