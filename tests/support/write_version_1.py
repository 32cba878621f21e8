"""Writes tests/support/version_1.tar.gz into the working folder. Run it with the llmtrain of commit 4d319ee.

Each case is a folder with its data, a run that was stopped part of the way, and trained.json: the pairs of an input and
its target that the run had trained on. Only the cases in TRAINED have weights. Blocks are three rows, so that small
files have many.
"""

import json
import os
import shutil
import tarfile
from itertools import islice
from pathlib import Path

import numpy as np
from formats import write, write_tfds

from llmtrain.data.corpus import Source
from llmtrain.data.loader import training_batches
from llmtrain.data.tokenizer import ByteTokenizer
from llmtrain.trainer.hosts import Hosts
from llmtrain.trainer.plan import make_plan, resolve_config
from llmtrain.trainer.run import open_run
from llmtrain.trainer.run_folder import RunFolder
from llmtrain.trainer.step import Trainer

JOB = """model.layers=1 model.width=4 model.mlp_width=4 model.heads=2 train.batch_size=4 train.seq_len=8
    train.steps=1000 train.dtype=float32 run.dir=run"""
TRAINED = ("text", "mixture")
random = np.random.RandomState(0)


def texts(count, longest=20):
    return ["".join(map(chr, random.randint(48, 123, random.randint(2, longest)))) for _ in range(count)]


def chat_tokenizer():
    """Version 1 marked documents with its turn tokens, and did not know of the token that only the config declares."""
    files = {name: json.loads(content) for name, content in ByteTokenizer().files.items()}
    flags = files["tokenizer.json"]["added_tokens"][0]
    for number, token in enumerate(["<|im_start|>", "<|im_end|>", "<|endoftext|>"], 258):
        files["tokenizer.json"]["added_tokens"].append(flags | {"id": number, "content": token})
    declared = {"261": {"content": "<think>", "special": False}}
    named = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": "<|im_start|><|im_end|>"}
    files["tokenizer_config.json"] = named | {"added_tokens_decoder": declared}
    Path("tokenizer").mkdir()
    for name, content in files.items():
        Path("tokenizer", name).write_text(json.dumps(content))


def text():
    write("notes/train.txt", texts(40))
    write("notes/validation.txt", texts(20, 60))
    Path("notes/other.md").write_text("Passed over.")
    return "data.path=notes data.epochs=1", 9


def mixture():
    chat_tokenizer()
    write("web.parquet", [*texts(30), None, "", "<think>"])
    rows = [{"ids": [*random.randint(200, size=5).tolist(), 0], "attention_mask": [1] * 5 + [0]} for _ in range(30)]
    Path("ids.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = "data.path=[web.parquet,ids.jsonl] data.column=[text,ids] data.weights=[1,2]"
    return f"{paths} data.tokenizer=tokenizer data.epochs=2", 11


def one_file(name):
    return lambda: (f"data.path={write(name, texts(70))} data.epochs=2", 7)


CASES = {"text": text, "mixture": mixture}
CASES |= {name: one_file(name) for name in ("a.json", "a.jsonl.gz", "a.parquet", "a.array_record", "a.bin")}
CASES |= {name: one_file(name) for name in ("a.tfrecord", "a.tfrecord.gz")}
CASES["tfds"] = lambda: (f"data.path={write_tfds('set', {'train': [texts(20), texts(31)]})} data.epochs=2", 21)
CASES["few-rows"] = lambda: (f"data.path={write('a.jsonl', texts(3, 90))} data.epochs=3", 3)
CASES["no-epochs"] = lambda: (f"data.path={write('a.jsonl', texts(50))}", 5)
CASES["random"] = lambda: ("data.path=synthetic", 3)

Source.block_rows = 3
root = Path("version_1").absolute()
for name, case in CASES.items():
    (root / name).mkdir(parents=True)
    os.chdir(root / name)
    settings, steps = case()
    plan, folder = make_plan(resolve_config([], [*JOB.split(), *settings.split()]), 1), RunFolder("run")
    batches = training_batches(plan.config, plan.corpus, plan.tokenizer, range(4))
    pairs = [
        pair for b in islice(batches, steps) for pair in np.stack([b.inputs[b.real], b.targets[b.real]], 1).tolist()
    ]
    Path("trained.json").write_text(json.dumps(pairs))
    if name in TRAINED:
        with open_run(Trainer(plan), folder, Hosts()) as run:
            list(run.train(steps))
        shutil.rmtree(folder.tensorboard)
        for mark in folder.checkpoints.rglob("commit_success.txt"):
            mark.write_text("")  # it names this machine's folder
    else:
        (position := folder.checkpoints / f"{steps}/data/metadata").parent.mkdir(parents=True)
        position.write_text(json.dumps(batches.get_state()))
        folder.write_record(plan.record())
    folder.record.write_text(folder.record.read_text().replace(f"{Path.cwd()}/", ""))
os.chdir(root.parent)
with tarfile.open("version_1.tar.gz", "w:gz") as archive:
    archive.add(root, ".")
