"""Times the input pipeline, and measures its memory and its estimates. docs/benchmarks.md has the figures.

    python benchmarks/input_pipeline.py CORPUS.parquet [formats] [start-up] [first-batch] [memory] [estimates]

Every measurement is a process of its own, with a scratch cache.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

TOKENIZER = "data.tokenizer=HuggingFaceTB/SmolLM2-135M"
JOB = [TOKENIZER, "train.seq_len=2048", "train.batch_size=8"]
SCRIPT = str(Path(__file__).absolute())
LLMTRAIN = str(Path(sys.executable).with_name("llmtrain"))
# A small process starts each command, because a child's peak memory begins at its parent's.
MEASURE = """import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_maxrss, file=sys.stderr)
sys.exit(bool(status))"""


def run(*command: str) -> tuple[str, float]:
    """Its output and its peak memory in MB."""
    result = subprocess.run([sys.executable, "-c", MEASURE, *command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout, int(result.stderr.split()[-1]) * 1024 / 1e6


def in_a_new_cache() -> str:
    return f"data.cache_dir={tempfile.mkdtemp(dir='.')}"


def write_jsonl(name: str, texts: list[str]) -> str:
    content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    Path(name).write_bytes(gzip.compress(content, 6) if name.endswith(".gz") else content)
    return name


def write_parquet(name: str, texts: list[str], group_rows: int = 1000) -> str:
    pq.write_table(pa.table({"text": texts}), name, row_group_size=group_rows, use_dictionary=False)
    return name


def tweets(texts: list[str]) -> list[str]:
    return [text[start : start + 100] for text in texts for start in range(0, len(text), 100)]


def probe(*settings: str) -> dict[str, Any]:
    output, peak = run(sys.executable, SCRIPT, "--probe", *settings)
    return json.loads(output) | {"peak_mb": round(peak)}


def _probe(settings: list[str]) -> None:
    """Times the counting and the first batch. With data.epochs it then takes every batch."""
    from llmtrain.data.loader import training_batches
    from llmtrain.data.tokenization.tokenizer import load_tokenizer
    from llmtrain.trainer.plan.plan import make_plan
    from llmtrain.trainer.plan.settings import resolve_config

    config = resolve_config([], settings)
    load_tokenizer(config.data)  # so that only the second, timed load is taken off below
    started = time.perf_counter()
    load_tokenizer(config.data)
    loaded = time.perf_counter()
    plan = make_plan(config, 1)
    if config.data.epochs and not plan.corpus.exact:
        shutil.rmtree(config.data.cache_dir)  # so that the sampled parts are tokenized on the way too
    counted, train = time.perf_counter(), plan.config.train
    with training_batches(plan.config, plan.corpus, plan.cuts, range(train.rows)) as batches:
        tokens = [int(next(batches).real.sum())]
        report = {"counting_s": counted - loaded - (loaded - started), "first_batch_s": time.perf_counter() - counted}
        while config.data.epochs and (count := int(next(batches).real.sum())):
            tokens.append(count)
    if config.data.epochs:
        full = -(-sum(tokens) // (train.rows * train.seq_len))
        report |= {"tokens": sum(tokens), "estimate": plan.corpus.tokens, "steps": len(tokens), "full_steps": full}
        report |= {"in_one_epochs_worth": sum(tokens[:full]) / sum(tokens)}
        report |= {"tokens_per_second": sum(tokens) / (time.perf_counter() - counted)}
    print(json.dumps({name: round(value, 4) for name, value in report.items()}))


def formats(corpus: str, texts: list[str]) -> None:
    Path("a.txt").write_text("".join(texts))
    paths = corpus, write_jsonl("a.jsonl", texts), write_jsonl("a.jsonl.gz", texts), "a.txt"
    for path in (*paths, write_parquet("tweets.parquet", tweets(texts))):
        job = f"data.path={path}", *JOB, in_a_new_cache()
        seconds = probe(*job)["counting_s"]
        report = json.loads(run(LLMTRAIN, "inspect-data", "--json", "--throughput", *job)[0])
        rates = report["estimated_tokens"] / seconds, report["tokens_per_second"]
        print(Path(path).name, "counts at {:,.0f} and iterates at {:,.0f} tokens/s".format(*rates))


def start_up(_corpus: str, texts: list[str]) -> None:
    for name, rows in {"tenth": texts[: len(texts) // 10], "whole": texts, "tenfold": texts * 10}.items():
        job = f"data.path={write_parquet(f'{name}.parquet', rows)}", *JOB, in_a_new_cache()
        print(
            name,
            "cold",
            probe(*job),
            "warm",
            probe(*job),
            "not counted",
            probe(*job, "data.count_limit=0", in_a_new_cache()),
        )


def first_batch(_corpus: str, texts: list[str]) -> None:
    rows, size = [], 0
    while size < 41e6:
        rows.append(texts[len(rows)])
        size += len(rows[-1].encode())
    for path in (write_jsonl("41.jsonl.gz", rows), write_parquet("41.parquet", rows, len(rows))):
        for tokenizer in (TOKENIZER, "data.tokenizer=bytes"):
            print(path, tokenizer, probe(f"data.path={path}", tokenizer, "train.batch_size=1024", in_a_new_cache()))


def memory(corpus: str, texts: list[str]) -> None:
    document = "".join(texts).encode()[:200_000_000].decode(errors="ignore")
    Path("one.txt").write_text(document)
    for path in (write_jsonl("one.jsonl", [document]), write_parquet("one.parquet", [document]), "one.txt"):
        for tokenizer in (TOKENIZER, "data.tokenizer=bytes"):
            job = f"data.path={path}", tokenizer, "train.steps=20", f"run.dir={tempfile.mkdtemp(dir='.')}"
            print(path, tokenizer, f"trains in {run(LLMTRAIN, 'train', *job, in_a_new_cache())[1]:,.0f} MB")
    for more in ([], ["data.count_limit=0"], ["data.tokenizer=bytes"]):
        job = f"data.path={corpus}", *JOB, "train.batch_size=512", "data.epochs=1", *more, in_a_new_cache()
        print("512 lanes", *more, probe(*job)["peak_mb"], "MB")


def estimates(_corpus: str, texts: list[str]) -> None:
    """The uneven file begins with rows of 100 characters, and the rest is sorted by length."""
    paths = (
        write_parquet("even.parquet", texts * 10),
        write_jsonl("uneven.jsonl", tweets(texts) + sorted(texts * 5, key=len)),
    )
    for path in paths:
        for lanes in (8, 64):
            job = f"data.path={path}", *JOB, f"train.batch_size={lanes}", "data.epochs=1", "data.count_limit=0"
            print(path, lanes, "lanes", probe(*job, in_a_new_cache()))


PARTS: dict[str, Callable[[str, list[str]], None]] = {
    part.__name__.replace("_", "-"): part for part in (formats, start_up, first_batch, memory, estimates)
}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--probe"]:
        sys.exit(_probe(sys.argv[2:]))
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(PARTS):
        sys.exit(__doc__)
    corpus = str(Path(sys.argv[1]).absolute())
    texts = pq.read_table(corpus)["text"].to_pylist()
    for name in sys.argv[2:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            PARTS[name](corpus, texts)
