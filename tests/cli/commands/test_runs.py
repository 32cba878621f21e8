import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
from datetime import datetime
from pathlib import Path

import pytest
from commands import invoke
from fake_bucket import fake_bucket
from helpers import SUPPORT, arguments, plan_for

from llmtrain.trainer.store.history import read_history
from llmtrain.trainer.store.record import SettingsChange, write_record
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import find_run


@pytest.fixture(autouse=True)
def at_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def make_run(
    path, *overrides, steps=range(1, 101), loss=lambda step: 4 - step / 100, saved=(50, 100), parent=None, changes=()
):
    """A folder as train leaves it, with checkpoints of 1,000 bytes."""
    folder = RunFolder(path)
    folder.path.mkdir(parents=True)
    plan = plan_for("data.path=synthetic", "train.steps=200", *overrides)
    record = plan.record()._replace(changes=changes)
    record.config["run"] |= {"dir": path, "parent": parent}
    write_record(folder, record)
    with folder.metrics.open("w") as file:
        for step in steps:
            line = {"step": step, "loss": loss(step), "tokens": 10, "tokens_seen": 10 * step, "skipped": False}
            print(json.dumps(line | ({"eval_loss": 5 - step / 100} if step % 50 == 0 else {})), file=file)
    for name in saved:
        (folder.checkpoints / str(name) / "state").mkdir(parents=True)
        (folder.checkpoints / str(name) / "state/weights").write_bytes(bytes(1000))
    return folder


def report(*names):
    return json.loads(invoke("runs", *names, "--json").stdout)


def files_under(path):
    return {each: each.stat().st_mtime_ns for each in Path(path).rglob("*")}


def test_a_trained_run_is_reported_as_its_files_have_it(llmtrain, read_metrics):
    path = "project [v2]/run"
    job = ["train.steps=6", "checkpoint.every=2", "train.eval_every=4", f"run.dir={path}"]
    shown = llmtrain("train", *arguments("llama", *job), "--stop-at", 5).stdout
    assert re.search(r"^step 5/6  loss \d\.\d{4}  lr .* left", shown, re.MULTILINE)
    lines, (run,) = read_metrics(path), report(path)["runs"]
    assert (run["step"], run["total_steps"], run["tokens_seen"]) == (5, 6, sum(line["tokens"] for line in lines))
    assert (run["loss"], run["eval_loss"], run["eval_step"]) == (lines[4]["loss"], lines[3]["eval_loss"], 4)
    assert run["curves"]["loss"] == [[line["step"], line["loss"]] for line in lines]
    assert [each["step"] for each in run["checkpoints"]] == [2, 4, 5]
    for each in run["checkpoints"]:
        assert each["bytes"] == sum(file.stat().st_size for file in Path(each["path"]).rglob("*") if file.is_file())
        assert each["loss"] == lines[each["step"] - 1]["loss"] and each["saved_at"]


@pytest.mark.parametrize("path", ["run", "project [v2]/it's [red]", "-x", "a@7", "long-" * 12, "模型"])
def test_the_names_of_checkpoints_can_be_pasted(path):
    folder = make_run(path)
    shown = invoke("runs", f"./{path}").stdout.splitlines()
    names = [shlex.split(line)[0] for line in shown if re.search(r"@(50|100)\b", line)]
    found = [(run.folder.path, run.step) for run in map(find_run, names)]
    assert found == [(folder.path, 50), (folder.path, 100)] and not names[0].startswith("-")
    assert max(map(len, shown)) <= 80


def test_one_run_shows_its_past_and_what_was_set_aside():
    saved = (40, 50, 100, "120.diverged-20260101-120000", "90.damaged-20260101-110000", "110.orbax-checkpoint-tmp")
    past = {"parent": "/gone/base@30", "changes": (SettingsChange(50, ["train.steps: was 100, now 200"]),)}
    make_run("run", "checkpoint.keep_every=50", steps=range(31, 101), saved=saved, **past)
    noon = ["2026-01-01", "12:00"]
    for file in Path("run").rglob("weights"):
        os.utime(file, (0, datetime(2026, 1, 1, 12).timestamp()))
    shown = invoke("runs", "run/checkpoints/40").stdout
    assert "step 100/200  1.00k tokens  loss 3.0000  validation loss 4.0000" in shown
    assert "from /gone/base@30" in shown and "after step 50, train.steps: was 100, now 200" in shown
    assert [line.split() for line in shown.splitlines() if line.startswith("run@")] == [
        ["run@40", "1.0", "kB", *noon, "3.6000", "-", "<-"],
        ["run@50", "1.0", "kB", *noon, "3.5000", "4.5000", "milestone"],
        ["run@100", "1.0", "kB", *noon, "3.0000", "4.0000", "milestone"],
    ]
    assert "run/checkpoints/120.diverged-20260101-120000" in shown and "tmp" not in shown
    aside = report("run")["runs"][0]["set_aside"]
    assert [(each["step"], each["reason"]) for each in aside] == [(90, "damaged"), (120, "diverged")]


def test_runs_are_compared_on_common_axes_with_only_their_differences():
    base = make_run("base", "optimizer.learning_rate=0.01")
    phase = {"steps": range(51, 101), "loss": lambda step: 4.5 - step / 50, "parent": f"{base.path}@50"}
    make_run("cool", "optimizer.learning_rate=0.002", **phase)
    make_run("new", "optimizer.learning_rate=0.01", steps=(), saved=(), parent=f"{base.path}@100")
    assert report("base", "cool", "new")["differences"] == {"optimizer.learning_rate": [0.01, 0.002, 0.01]}
    shown = invoke("runs", "base", "cool", "new").stdout
    assert "differ\n  optimizer.learning_rate  A,C: 0.01  B: 0.002\n\n" in shown
    assert "C: new\n  step 100/200" in shown and "new has no checkpoint" in shown
    whole, _, close_up = shown.partition("Validation loss")[0].partition("Training loss from step 51")
    assert close_up.split()[-4:] == ["step", "51", "75", "100"] and "A" in close_up and "B" in close_up
    rows = [line.partition("┤")[2] for line in whole.splitlines() if "┤" in line]
    width = max(map(len, rows))
    assert min(row.index("B") for row in rows if "B" in row) / width == pytest.approx(0.5, abs=0.08)
    row_at_end = {row[-1]: number for number, row in enumerate(rows) if len(row) == width}
    assert row_at_end["A"] < row_at_end["B"]
    assert max(map(len, shown.splitlines())) <= 80


def test_a_folder_lists_its_runs_even_if_one_is_broken():
    make_run("runs/a")
    make_run("runs/sweep/b", steps=(), saved=())
    Path("runs/slurm-1.out").write_text("log")
    expected = [["runs/a", "100/200", "1.00k", "3.0000", "4.0000"], ["runs/sweep/b", "0/200", "-", "-", "-"]]
    for names in ([], ["runs"], sorted(Path("runs").iterdir())):
        assert [line.split() for line in invoke("runs", *names).stdout.splitlines()[1:3]] == expected
    make_run("runs/broken").record.write_text("{")
    result = invoke("runs", code=2)
    assert "runs/a" in result.stdout and "runs/broken/run.json" in result.stderr


@pytest.mark.parametrize(
    ("names", "error"),
    [([], "runs does not exist"), (["empty"], "holds none"), (["a@7"], "50, 100"), (["a@last"], "a step must follow")],
)
def test_a_wrong_name_gets_a_short_error(names, error):
    make_run("a")
    Path("empty").mkdir()
    result = invoke("runs", *names, code=2)
    assert error in result.stderr and result.stderr.count("\n") == 1 and not result.stdout


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\n \n"),
        lambda text: text.rstrip(),
        lambda text: text + '{"step": 101, "loss": 2.',
        lambda text: re.sub(r', "tokens_seen": \d+', "", text),
    ],
)
def test_the_form_of_the_lines_does_not_matter(resave):
    metrics = make_run("run").metrics
    expected = report("run")
    metrics.write_bytes(resave(metrics.read_text()).encode())
    assert report("run") == expected


def test_lines_that_are_damaged_or_not_finite_are_counted():
    with make_run("run").metrics.open("ab") as file:
        file.write(b'\xff\x00\n[1]\n{"step": 101, "loss": null, "eval_loss": null, "skipped": true}\n')
    (run,) = report("run")["runs"]
    assert (run["step"], run["loss"], run["eval_loss"], len(run["curves"]["loss"])) == (101, None, None, 100)
    shown = invoke("runs", "run").stdout
    assert all(part in shown for part in ("loss nan", "1 step skipped", "2 unreadable lines"))


def test_it_changes_nothing_beside_a_job_and_loads_no_jax():
    with make_run("run").locked():
        before = files_under("run")
        command = [sys.executable, "-X", "importtime", "-m", "llmtrain.cli.launch", "runs", "run"]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert files_under("run") == before
    assert "run@100" in result.stdout and not re.search(r"\| +jax\b", result.stderr)


def test_runs_of_format_1_open(read_metrics):
    with tarfile.open(SUPPORT / "version_1.tar.gz") as archive:
        archive.extractall("old", filter="data")
    found = {run["path"]: run for run in report("old")["runs"]}
    assert len(found) == len(list(Path("old").rglob("run.json")))
    lines, run = read_metrics("old/text/run"), found[str(Path("old/text/run").absolute())]
    assert (run["loss"], run["tokens_seen"]) == (lines[-1]["loss"], sum(line["tokens"] for line in lines))
    assert "data.path" in invoke("runs", "old/text/run", "old/mixture/run").stdout


def test_a_run_in_a_bucket_is_read_from_the_bucket(llmtrain):
    pytest.importorskip("gcsfs")
    folder = make_run("run", saved=(50, 100, 150))
    for step in (50, 100):  # the last one is still being written
        (folder.checkpoints / str(step) / "commit_success.txt").write_text("done")
    with fake_bucket() as (objects, variables):
        files = (Path(root, name) for root, _, names in os.walk("run") for name in names)
        objects |= {f"runs/{file}": (1, file.read_bytes()) for file in files}
        shutil.rmtree("run")
        before = dict(objects)
        (run,) = json.loads(llmtrain("runs", "gs://bucket/runs", "--json", **variables).stdout)["runs"]
        assert "gs://bucket/runs/run@50" in llmtrain("runs", "gs://bucket/runs/run@100", **variables).stdout
        assert objects == before
    assert [(each["name"], each["bytes"], each["loss"]) for each in run["checkpoints"]] == [
        ("gs://bucket/runs/run@50", 1004, 3.5),
        ("gs://bucket/runs/run@100", 1004, 3.0),
    ]


def test_a_long_history_takes_little_memory():
    metrics = make_run("run", steps=range(1, 50_001)).metrics
    tracemalloc.start()
    try:
        history = read_history(metrics)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert history.tokens_seen == 500_000 and peak < metrics.stat().st_size / 4
