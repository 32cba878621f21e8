"""Corpora in memory, and the batches that the loader makes of them."""

import json
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import islice, takewhile
from unittest.mock import patch

import numpy as np

from llmtrain.data import order, parts
from llmtrain.data.cache import Cache
from llmtrain.data.corpus import Corpus
from llmtrain.data.documents import Encoder
from llmtrain.data.index import Indexing, Wanted, index_sources
from llmtrain.data.lanes import Position
from llmtrain.data.loader import training_batches
from llmtrain.data.readers.memory import MemoryReader
from llmtrain.data.sharding import cut_into_shares
from llmtrain.data.tokenization.tokenizer import ByteTokenizer
from llmtrain.presets.validate import validate


@contextmanager
def in_miniature():
    """Parts, groups, spans and windows so small that a few hundred tokens have several of each."""
    sizes = {"GROUP_BYTES": 4000, "GROUP_PARTS": 2, "WINDOW_TOKENS": 64, "SPAN_TOKENS": 8, "LONG_ROWS": 3}
    with ExitStack() as stack:
        stack.enter_context(patch.object(parts, "PART_BYTES", 600))
        stack.enter_context(patch.multiple(order, **sizes))
        yield


def corpus_of(*sources, weights=None, counted=True, encoder=None):
    """Each source is a list of texts or of arrays of ids, which lie in three files, the second of them empty."""
    wanted = []
    for number, (rows, weight) in enumerate(zip(sources, weights or [1.0] * len(sources), strict=True)):
        files = {"a": rows[:4], "b": [], "c": rows[4:]}
        readers = [MemoryReader(f"s{number}{name}", file_rows) for name, file_rows in files.items()]
        wanted.append(Wanted(f"s{number}", readers, weight, counted))
    return Corpus(tuple(index_sources(wanted, encoder or Encoder(ByteTokenizer()), Cache(None), Indexing())))


def numbered(lengths, first=0):
    """Documents with these numbers of tokens, in which no id occurs twice."""
    return np.split(first + np.arange(sum(lengths) + len(lengths)), np.cumsum(np.add(lengths, 1))[:-1])


def config_for(batch_size, length, epochs=None, seed=0, **train):
    train |= {"batch_size": batch_size, "seq_len": length}
    return validate({"train": train, "data": {"epochs": epochs}, "run": {"seed": seed}, "model": {"vocab_size": 320}})


def cuts_for(corpus, batch_size, length):
    return cut_into_shares([source.tokens for source in corpus.sources] if corpus else [], batch_size, length)


def loader(corpus, batch_size, length, epochs=None, rows=None, seed=0):
    """Without a corpus, the batches hold random tokens."""
    config = config_for(batch_size, length, epochs, seed)
    return training_batches(config, corpus, cuts_for(corpus, batch_size, length), rows or range(batch_size))


def until_padding(batches):
    return list(takewhile(lambda batch: batch.real.any(), batches))


def take(count, *arguments, **options):
    """`count` batches, or all of them up to the first that is only padding."""
    with loader(*arguments, **options) as batches:
        return list(islice(batches, count)) if count else until_padding(batches)


def through_hosts(corpus, batch_size, length, epochs, legs):
    """The global batches of a run that is saved as JSON and resumed after each (hosts, steps) leg."""
    steps, state = [], None
    for hosts, count in legs:
        by_host, saved = [], {}
        for rows in np.split(np.arange(batch_size), hosts):
            with loader(corpus, batch_size, length, epochs, rows.tolist()) as batches:
                if state:
                    batches.set_state({int(row): Position.from_json(at) for row, at in json.loads(state).items()})
                by_host.append(list(islice(batches, count)))
                saved |= {row: position.to_json() for row, position in batches.get_state().items()}
        steps += [np.concatenate(step, axis=1) for step in zip(*by_host, strict=True)]
        state = json.dumps(saved)
    return steps


def pairs_in(batches, mask="real"):
    """How often each input is followed by each target."""
    pairs = Counter()
    for batch in batches:
        selected = getattr(batch, mask)
        pairs.update(zip(batch.inputs[selected].tolist(), batch.targets[selected].tolist(), strict=True))
    return pairs


def pairs_of(documents):
    """How often each id is followed by each other id in the documents. A text stands for its bytes between marks."""
    marked = ([256, *each.encode(), 257] if isinstance(each, str) else list(each) for each in documents)
    return Counter((int(ids[at]), int(ids[at + 1])) for ids in marked for at in range(len(ids) - 1))
