"""Measurements of a data set, for people to read before they train on it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile

import numpy as np

from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.lanes import lane_opener
from llmtrain.data.packing import Batch
from llmtrain.data.readers.base import Row
from llmtrain.data.tokenizer import Tokenizer
from llmtrain.presets.schema import Config

SAMPLED_PLACES = 16
PACKED_LANES, PACKED_ROWS = 3, 8


@dataclass(frozen=True)
class Survey:
    columns: list[str]
    sampled_rows: int
    empty_rows: int
    null_rows: int
    tokens_per_row: dict[str, int]
    histogram: dict[int, int]  # sampled rows by the power of two that their tokens do not exceed
    estimated_tokens: int
    steps_per_epoch: int  # if every batch were full
    unigram_entropy: float  # the loss of a model that knows only how common each token is
    packing_fill: float
    samples: list[list[str]]  # packed rows, each a list of its documents' pieces


def survey(config: Config, corpus: Corpus, tokenizer: Tokenizer) -> Survey:
    rows, targets, tokens = [], [], 0.0
    for source in corpus.sources:
        sample = _sample(source)
        documents = [
            document[1:] for document in tokenizer.documents(sample, config.model.vocab_size, source.holds_ids)
        ]
        rows += sample
        targets += documents
        tokens += sum(map(len, documents)) / len(documents) * source.rows
    lengths = np.array([len(each) for each in targets])
    _, counts = np.unique(np.concatenate(targets), return_counts=True)
    shares = counts / counts.sum()
    powers, rows_by_power = np.unique(
        [1 << int(max(length - 1, 0)).bit_length() for length in lengths], return_counts=True
    )

    train, open_lane = config.train, lane_opener(config, corpus, tokenizer)
    lanes = [
        open_lane(int(index), None) for index in np.unique(np.linspace(0, train.rows - 1, PACKED_LANES).astype(int))
    ]
    packed = [row for _ in range(PACKED_ROWS) for lane in lanes if (row := lane.take(train.seq_len))]
    return Survey(
        columns=list(dict.fromkeys(name for source in corpus.sources for name in source.first_file.columns())),
        sampled_rows=len(rows),
        empty_rows=sum(row.value is not None and not len(row.value) for row in rows),
        null_rows=sum(row.value is None for row in rows),
        tokens_per_row={"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
        histogram=dict(zip(powers.tolist(), rows_by_power.tolist(), strict=True)),
        estimated_tokens=round(tokens),
        steps_per_epoch=-(-round(tokens) // (train.rows * train.seq_len)),
        unigram_entropy=float(-(shares * np.log(shares)).sum()),
        packing_fill=sum(len(piece) - 1 for row in packed for piece in row) / max(len(packed) * train.seq_len, 1),
        samples=[[tokenizer.decode(piece[1:], corpus.holds_ids) for piece in row] for row in packed[:PACKED_LANES]],
    )


def _sample(source: Source) -> list[Row]:
    """Up to a quarter of a block at evenly spaced places, which is all of a small source."""
    wanted = max(source.block_rows // 4, 1)
    streams = (
        chain.from_iterable(source.files[file].stream(start, stop) for file, start, stop in share)
        for share in source.shares(SAMPLED_PLACES)
    )
    return [row for stream in streams for row in islice(stream, wanted)]


def measure_throughput(batches: Iterator[Batch], seconds: float = 3.0) -> dict[str, float]:
    """Real tokens a second, start-up included, and the share of places that hold one."""
    tokens = places = 0
    started = time.perf_counter()
    for batch in takewhile(lambda batch: batch.real.any(), batches):
        tokens, places = tokens + int(np.count_nonzero(batch.real)), places + batch.real.size
        if time.perf_counter() - started > seconds:
            break
    return {"tokens_per_second": tokens / (time.perf_counter() - started), "fill": tokens / max(places, 1)}
