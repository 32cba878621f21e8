"""Measurements of a data set, for people to read before they train on it."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from llmtrain.data.corpus import Corpus, Source
from llmtrain.data.documents import total
from llmtrain.data.lanes import Position, open_lane
from llmtrain.data.packing import Batch, count_tokens
from llmtrain.data.parts import Workers
from llmtrain.data.sharding import Cuts
from llmtrain.data.token_file import token_ids
from llmtrain.data.tokenization.tokenizer import Tokenizer
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.schema import Config

SURVEYED_PARTS, SURVEYED_TOKENS = 16, 4 << 20
PACKED_LANES, PACKED_ROWS = 3, 8


class _Sample(NamedTuple):
    lengths: np.ndarray  # the tokens of each sampled row
    frequencies: Counter[int]  # of each id among the sampled tokens


def survey(config: Config, corpus: Corpus, cuts: Cuts, tokenizer: Tokenizer) -> dict[str, Any]:
    """The statistics of the whole corpus, with those of each source under "sources", ready for JSON."""
    train, samples = config.train, [_sample(source) for source in corpus.sources]
    with closing(Workers()) as workers:
        numbers = np.unique(np.linspace(0, train.rows - 1, PACKED_LANES).astype(int)).tolist()
        lanes = [open_lane(config, corpus, cuts, number, Position(), workers) for number in numbers]
        rows = [lane.take() for _ in range(PACKED_ROWS) for lane in lanes]
    packed = [row for row in rows if row]

    def decode(piece: np.ndarray) -> str:
        return tokenizer.decode(token_ids(piece[1:].astype(np.int32)), corpus.holds_ids)

    return _statistics(corpus.sources, samples) | {
        "steps_per_epoch": ceil_div(corpus.tokens, train.rows * train.seq_len),
        "packing_fill": sum(map(count_tokens, packed)) / max(len(packed) * train.seq_len, 1),
        "samples": [list(map(decode, row)) for row in packed[:PACKED_LANES]],
        "sources": [
            {"name": source.name, "weight": source.weight, **_statistics([source], [sample])}
            for source, sample in zip(corpus.sources, samples, strict=True)
        ],
    }


def _statistics(sources: Sequence[Source], samples: Sequence[_Sample]) -> dict[str, Any]:
    corpus, counts = Corpus(tuple(sources)), total(source.counts for source in sources)
    lengths = np.concatenate([sample.lengths for sample in samples])
    if not len(lengths):  # no row begins in the sampled parts, so the mean length stands in
        lengths = np.array([counts.tokens // max(counts.rows, 1)])
    frequency_by_id = sum((sample.frequencies for sample in samples), Counter[int]())
    frequencies = np.array(list(frequency_by_id.values()))
    probabilities = frequencies / max(frequencies.sum(), 1)
    next_powers_of_two = 2 ** np.ceil(np.log2(np.maximum(lengths, 1))).astype(int)
    bin_limits, rows_per_bin = np.unique(next_powers_of_two, return_counts=True)
    first_files = (source.parts[0].extents[0].reader for source in sources)
    return {
        "format": corpus.format,
        "files": len(corpus.files),
        "rows": counts.rows,
        "columns": list(dict.fromkeys(name for file in first_files for name in file.columns())),
        "empty_rows": counts.empty_rows,
        "null_rows": counts.null_rows,
        "estimated_tokens": counts.tokens,
        "exact": corpus.exact,
        "scored_tokens": counts.scored,
        "sampled_rows": len(lengths),
        "tokens_per_row": {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
        "histogram": dict(zip(bin_limits.tolist(), rows_per_bin.tolist(), strict=True)),
        "unigram_entropy": float(-(probabilities * np.log(probabilities)).sum()),
    }


def _sample(source: Source) -> _Sample:
    """Samples evenly spaced parts, which covers all of a small source."""
    parts = [part for part in source.parts if part.keep] or source.parts  # kept parts are already tokenized
    numbers = np.unique(np.linspace(0, len(parts) - 1, SURVEYED_PARTS).astype(int)).tolist()
    lengths, frequencies = [], Counter[int]()
    for number in numbers:
        part = parts[number]
        file = part.open()
        row_lengths = np.diff(file.starts)
        if file.continues:  # the first document began in an earlier part
            row_lengths = row_lengths[1:]
        last_file_counts = source.file_counts[part.extents[-1].file]
        if len(row_lengths) and last_file_counts.rows == 1:
            row_lengths[-1] = last_file_counts.tokens  # a file that is one document may go on in later parts
        lengths.append(row_lengths)
        if pieces := file.read(0, min(file.tokens, SURVEYED_TOKENS // len(numbers))):
            targets = token_ids(np.concatenate([piece[1:] for piece in pieces], dtype=np.int32))
            ids, occurrences = np.unique(targets, return_counts=True)
            frequencies.update(dict(zip(ids.tolist(), occurrences.tolist(), strict=True)))
    return _Sample(np.concatenate(lengths), frequencies)


def measure_throughput(batches: Iterator[Batch], seconds: float = 3.0) -> dict[str, float]:
    """Measures real tokens per second, the first batch included, and the fraction of each batch that is not padding."""
    tokens = places = 0
    started = time.perf_counter()
    for batch in takewhile(lambda batch: batch.real.any(), batches):
        tokens += int(np.count_nonzero(batch.real))
        places += batch.real.size
        if time.perf_counter() - started > seconds:
            break
    return {"tokens_per_second": tokens / (time.perf_counter() - started), "fill": tokens / max(places, 1)}
