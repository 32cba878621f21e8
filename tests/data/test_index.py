"""Counting before training: the token cache, the division among hosts, and corpora that are too large to count."""

import os
import shutil
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import corpus_of, cuts_for, in_miniature, loader, pairs_in, pairs_of, take
from formats import write
from helpers import plan_for

from llmtrain.data import cache
from llmtrain.data.files import DataFile
from llmtrain.data.index import Indexing
from llmtrain.data.sharding import steps_for_epochs
from llmtrain.presets.arithmetic import ceil_div
from llmtrain.presets.errors import UserError
from llmtrain.trainer.plan.plan import make_plan
from llmtrain.trainer.plan.settings import resolve_config

TEXTS = [f"row {index} " * (1 + index % 7) for index in range(400)]
TOKENS = Path(".cache/llmtrain/tokens")


@pytest.fixture
def requests(monkeypatch):
    """Each read of a data file, as (its name, the bytes)."""
    made, read_bytes = [], DataFile.read_bytes

    def counted(file, start, stop):
        made.append((file.basename, len(content := read_bytes(file, start, stop))))
        return content

    monkeypatch.setattr(DataFile, "read_bytes", counted)
    return made


class Host:
    """Of a job whose hosts are threads."""

    def __init__(self, index, barrier, told):
        self.index, self.count, self.barrier, self.told = index, barrier.parties, barrier, told

    def gather(self, value=None):
        self.told[self.index] = value
        self.barrier.wait()
        everything = dict(sorted(self.told.items()))
        self.barrier.wait()
        return everything


def plans_on_hosts(*settings_by_host):
    """Each host has a cache of its own. Also returns each one's last report of progress."""
    barrier, told, progress = threading.Barrier(len(settings_by_host), timeout=60), {}, {}

    def plan(index, config):
        indexing = Indexing(Host(index, barrier, told), lambda now: progress.update({index: now}))
        return make_plan(config, barrier.parties, barrier.parties, indexing=indexing)

    configs = [resolve_config([], [*own, f"data.cache_dir=cache-{n}"]) for n, own in enumerate(settings_by_host)]
    with ThreadPoolExecutor(len(configs)) as pool:
        return list(pool.map(plan, range(len(configs)), configs)), progress


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_a_file_that_cannot_seek_is_read_once_whatever_the_batch(name, requests):
    texts = [np.random.default_rng(row).bytes(300).hex() for row in range(3000)]
    path = f"data.path={write(name, texts, row_group_size=3000)}"
    for _ in range(2):  # the second start reads only what lists the file
        take(2, plan_for(path).corpus, 1024, 16)
    assert 1 <= sum(size for _, size in requests) / Path(name).stat().st_size < 1.3


@pytest.mark.parametrize("damage", ["cut", "changed", "deleted"])
def test_a_damaged_cache_is_rebuilt(damage):
    path = f"data.path={write('a.jsonl', TEXTS)}"
    expected = take(None, plan_for(path).corpus, 4, 16, epochs=1)
    for kind in ("*.json", "*[!nk]"):
        for entry in TOKENS.glob(kind):
            content = entry.read_bytes()
            entry.write_bytes(content[: len(content) // 2] if damage == "cut" else content.replace(b"4", b"5"))
        corpus = plan_for(path).corpus
        if damage == "deleted":
            shutil.rmtree(TOKENS)
        np.testing.assert_array_equal(take(None, corpus, 4, 16, epochs=1), expected)


def test_the_cache_drops_what_went_unused_the_longest(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 70_000)
    kept = []
    for name in "abcda":
        for entry in TOKENS.glob("*"):
            os.utime(entry, (0, entry.stat().st_mtime - 2 * cache.SPARED_SECONDS))
        (part,) = plan_for(f"data.path={write(f'{name}.jsonl', TEXTS)}").corpus.sources[0].parts
        kept.append(TOKENS / part._name)
    assert [path.exists() for path in kept] == [True, False, False, True, True]


def test_the_cache_may_be_deleted_while_it_is_written():
    config = resolve_config([], [f"data.path={write('a.jsonl', TEXTS)}"])
    plan = make_plan(config, 1, indexing=Indexing(report=lambda _: shutil.rmtree(TOKENS, ignore_errors=True)))
    assert pairs_in(take(None, plan.corpus, 4, 16, epochs=1)) == pairs_of(TEXTS)


def test_one_huge_document_is_held_once_whatever_the_batch():
    path = write("a.jsonl", ["word " * 4_000_000])
    take(1, plan_for().corpus, 1, 1)  # so that imports do not count
    tracemalloc.start()
    take(2, plan_for(f"data.path={path}").corpus, 16, 128)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * 20e6


def test_the_plan_warns_of_large_files_that_cannot_seek_and_were_not_counted(monkeypatch):
    monkeypatch.setattr("llmtrain.data.index.SAMPLED_PARTS", 1)
    monkeypatch.setattr("llmtrain.data.corpus.SLOW_START_TOKENS", 30_000)
    for number in range(5):
        write(f"set/{number}.jsonl.gz", TEXTS)
    with in_miniature():
        assert (
            plan_for("data.path=set").notes
            == plan_for("data.path=set", "data.count_limit=0", "train.batch_size=1").notes
            == ()
        )
        assert "cannot seek" in plan_for("data.path=set", "data.count_limit=0").notes[0]


def test_a_cache_that_cannot_be_written_is_named():
    Path("taken").touch()
    with pytest.raises(UserError, match=r"Cannot write to .*taken.* Set data\.cache_dir"):
        plan_for("data.cache_dir=taken")


@pytest.mark.parametrize("name", ["a.parquet", "a.bin", "a.jsonl", "a.txt"])
def test_content_decides_whether_a_file_has_changed(name):
    texts = [f"{row:06} " + "x" * 300 for row in range(3000)]
    write(name, texts)
    if name == "a.parquet":
        pq.write_table(pa.table({"text": texts}), name, compression="none", use_dictionary=False)
    corpus, before = plan_for(f"data.path={name}").corpus, Path(name).stat()
    Path(name).touch()
    shutil.rmtree(TOKENS)
    assert plan_for(f"data.path={name}").corpus.fingerprint() == corpus.fingerprint()

    content = bytearray(Path(name).read_bytes())
    content[content.index(b"x", 30_000)] = ord("y")  # between the places that a sample would read
    Path(name).write_bytes(content)
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert plan_for(f"data.path={name}").corpus.fingerprint() != corpus.fingerprint()


@pytest.mark.parametrize("limit", [0, 10**9])
def test_a_touch_leaves_a_run_alone_and_an_edit_ends_it(limit):
    with in_miniature():
        corpus = plan_for(f"data.path={write('a.jsonl', TEXTS)}", f"data.count_limit={limit}").corpus
        Path("a.jsonl").touch()
        shutil.rmtree(TOKENS)
        assert pairs_in(take(None, corpus, 4, 16, epochs=1)) == pairs_of(TEXTS)
        corpus = plan_for("data.path=a.jsonl", f"data.count_limit={limit}").corpus
        write("a.jsonl", [text.upper() for text in TEXTS])
        shutil.rmtree(TOKENS)
        with pytest.raises(UserError, match=r"a\.jsonl changed while"):
            take(None, corpus, 4, 16, epochs=1)


def test_hosts_divide_the_counting_and_then_read_little_more(requests):
    path = f"data.path={write('a.parquet', TEXTS, row_group_size=5)}", "train.batch_size=8", "train.seq_len=16"
    with in_miniature():
        alone = plan_for(*path)
        plans, progress = plans_on_hosts(*[path] * 4)
        for host, plan in enumerate(plans):
            assert plan.record().identity == alone.record().identity and plan.cuts == alone.cuts
            assert progress[host].done_parts == progress[host].parts
            assert 0.2 < progress[host].tokens / alone.corpus.tokens < 0.32
            own = [2 * host, 2 * host + 1]
            batches = [take(None, corpus, 8, 16, epochs=1, rows=own) for corpus in (plan.corpus, alone.corpus)]
            np.testing.assert_array_equal(*batches)
            assert len(list(Path(f"cache-{host}/tokens").glob("*.lock"))) < 0.35 * len(alone.corpus.sources[0].parts)


def test_files_that_are_not_counted_are_sampled_by_one_host_each(monkeypatch):
    for number in range(12):
        write(f"set/{number}.jsonl", TEXTS[:9])
    sampled, checksum = Counter(), DataFile.sampled_checksum
    monkeypatch.setattr(DataFile, "sampled_checksum", lambda file: sampled.update([file.name]) or checksum(file))
    plans, _ = plans_on_hosts(*[["data.path=set", "data.count_limit=0"]] * 4)
    assert list(sampled.values()) == [1] * 12
    assert len({tuple(plan.corpus.fingerprint()) for plan in plans}) == 1


@pytest.mark.parametrize("other", [TEXTS[:-1], [text.upper() for text in TEXTS]], ids=["size", "content"])
def test_hosts_with_other_data_are_refused(other):
    with pytest.raises(UserError, match="Host 1 would train a different job"):
        plans_on_hosts([f"data.path={write('0/a.jsonl', TEXTS)}"], [f"data.path={write('1/a.jsonl', other)}"])


def test_estimates_follow_a_corpus_whose_tokens_a_byte_change_along_it(monkeypatch):
    """Tweets, whose keys take most of a line; then books; then escaped text, of six bytes a letter."""
    monkeypatch.setattr("llmtrain.data.parts.PART_BYTES", 4000)
    texts = ["tweet"] * 30_000 + ["book " * 150] * 1000 + ["é" * 100] * 1500
    corpus = plan_for(f"data.path={write('a.jsonl', texts)}", "data.count_limit=0").corpus
    tokens = pairs_of(texts).total()
    assert not corpus.exact and corpus.tokens == pytest.approx(tokens, rel=0.01)
    batches = take(None, corpus, 8, 256, epochs=1)
    assert pairs_in(batches) == pairs_of(texts)
    assert len(batches) <= 1.05 * ceil_div(tokens, 8 * 256)
    assert (
        sum(batch.real.sum() for batch in batches[: steps_for_epochs(cuts_for(corpus, 8, 256), 1, 256)]) > 0.98 * tokens
    )


def test_a_bad_row_in_data_that_was_not_counted_can_be_passed_over_from_where_the_run_stood(monkeypatch):
    monkeypatch.setattr("llmtrain.data.index.SAMPLED_PARTS", 2)
    rows = [[row % 300, 1, 2] for row in range(2000)]
    job = f"data.path={write('a.jsonl', [*rows[:70], [1, 999], *rows[70:]])}", "data.count_limit=0"
    with in_miniature():
        before, after = plan_for(*job), plan_for(*job, "data.skip_bad_rows=true")
        assert before.record().identity == after.record().identity
        trained = []
        with loader(before.corpus, 2, 8, 1) as batches, pytest.raises(UserError, match=r"(?s)line 71.*skip_bad_rows"):
            for batch in islice(batches, 1000):
                trained.append(batch)
                state = batches.get_state()
        with loader(after.corpus, 2, 8, 1) as batches:
            batches.set_state(state)
            assert pairs_in([*trained, *islice(batches, 1000)]) == pairs_of(rows)


def test_a_flat_file_that_is_sampled_only_in_its_middle_still_holds_ids(monkeypatch):
    monkeypatch.setattr("llmtrain.data.index.SAMPLED_PARTS", 1)
    np.save("a.npy", np.arange(5000, dtype=np.uint16))
    with in_miniature():
        corpus = plan_for("data.path=a.npy", "data.count_limit=0", "model.vocab_size=5000").corpus
    assert (corpus.holds_ids, corpus.exact, corpus.tokens, corpus.rows) == (True, True, 4999, 1)


def test_the_smallest_sources_are_counted_up_to_the_limit():
    paths = ",".join(write(f"{size}.jsonl", TEXTS[:size]) for size in (400, 10, 20))
    corpus = plan_for(f"data.path=[{paths}]", "data.weights=[1,1,1]", "data.count_limit=1e4").corpus
    assert [source.counted for source in corpus.sources] == [False, True, True]
    assert corpus_of(TEXTS, counted=False).rows == 400
