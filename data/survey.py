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
from llmtrain.data.packing import Batch
from llmtrain.data.parts import Workers
from llmtrain.data.sharding import Cuts, ceil_div
from llmtrain.data.token_file import token_ids
from llmtrain.data.tokenization.tokenizer import Tokenizer
from llmtrain.presets.schema import Config

SURVEYED_PARTS, SURVEYED_TOKENS = 16, 4 << 20
PACKED_LANES, PACKED_ROWS = 3, 8


class _Sample(NamedTuple):
    lengths: np.ndarray  # the tokens of each sampled row
    frequencies: Counter[int]  # of each id among the sampled tokens


def survey(config: Config, corpus: Corpus, cuts: Cuts, tokenizer: Tokenizer) -> dict[str, Any]:
    """Of the whole corpus, then under "sources" of each source."""
    train, samples = config.train, [_sample(source) for source in corpus.sources]
    with closing(Workers()) as workers:
        numbers = np.unique(np.linspace(0, train.rows - 1, PACKED_LANES).astype(int)).tolist()
        lanes = [open_lane(config, corpus, cuts, number, Position(), workers) for number in numbers]
        packed = [row for _ in range(PACKED_ROWS) for lane in lanes if (row := lane.take())]

    def decode(piece: np.ndarray) -> str:
        return tokenizer.decode(token_ids(piece[1:].astype(np.int32)), corpus.holds_ids)

    return _statistics(corpus.sources, samples) | {
        "steps_per_epoch": ceil_div(corpus.tokens, train.rows * train.seq_len),
        "packing_fill": sum(len(piece) - 1 for row in packed for piece in row) / max(len(packed) * train.seq_len, 1),
        "samples": [[decode(piece) for piece in row] for row in packed[:PACKED_LANES]],
        "sources": [
            {"name": source.name, "weight": source.weight, **_statistics([source], [sample])}
            for source, sample in zip(corpus.sources, samples, strict=True)
        ],
    }


def _statistics(sources: Sequence[Source], samples: Sequence[_Sample]) -> dict[str, Any]:
    corpus, counts = Corpus(tuple(sources)), total(source.counts for source in sources)
    lengths = np.concatenate([sample.lengths for sample in samples])
    lengths = lengths if len(lengths) else np.array([counts.tokens // max(counts.rows, 1)])
    frequencies = np.array(list(sum((sample.frequencies for sample in samples), Counter()).values()))
    shares = frequencies / max(frequencies.sum(), 1)
    powers, rows = np.unique(2 ** np.ceil(np.log2(np.maximum(lengths, 1))).astype(int), return_counts=True)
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
        "histogram": dict(zip(powers.tolist(), rows.tolist(), strict=True)),  # by the power of two that they fit in
        "unigram_entropy": float(-(shares * np.log(shares)).sum()),  # the loss from knowing only how common ids are
    }


def _sample(source: Source) -> _Sample:
    """From evenly spaced parts, which is all of a small source."""
    parts = [part for part in source.parts if part.keep] or source.parts  # those are tokenized already
    numbers = np.unique(np.linspace(0, len(parts) - 1, SURVEYED_PARTS).astype(int)).tolist()
    lengths, frequencies = [], Counter[int]()
    for part in (parts[number] for number in numbers):
        tokens = part.open()
        own = np.diff(tokens.starts)[int(tokens.continues) :]
        if len(own) and (last_file := source.file_counts[part.extents[-1].file]).rows == 1:
            own[-1] = last_file.tokens  # a file that is one document may go on in later parts
        lengths.append(own)
        if pieces := tokens.read(0, min(tokens.tokens, SURVEYED_TOKENS // len(numbers))):
            targets = token_ids(np.concatenate([piece[1:] for piece in pieces], dtype=np.int32))
            frequencies.update(
                dict(zip(*(each.tolist() for each in np.unique(targets, return_counts=True)), strict=True))
            )
    return _Sample(np.concatenate(lengths), frequencies)


def measure_throughput(batches: Iterator[Batch], seconds: float = 3.0) -> dict[str, float]:
    """Real tokens a second, the first batch included, and the share of places that hold one."""
    tokens = places = 0
    started = time.perf_counter()
    for batch in takewhile(lambda batch: batch.real.any(), batches):
        tokens, places = tokens + int(np.count_nonzero(batch.real)), places + batch.real.size
        if time.perf_counter() - started > seconds:
            break
    return {"tokens_per_second": tokens / (time.perf_counter() - started), "fill": tokens / max(places, 1)}
