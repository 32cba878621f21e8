import json
import subprocess
import sys
import zipfile
from pathlib import Path
from shutil import copytree, ignore_patterns

import pytest
import yaml
from helpers import arguments, write_jsonl
from typer.testing import CliRunner

from llmtrain.cli.app import app
from llmtrain.cli.progress import loss_curve
from llmtrain.presets.resolve import shipped_presets

COMMANDS = ["train", "shard-plan", "inspect-data", "compile-check"]


def invoke(*words, code=0):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)])
def test_help_lists_the_presets(command):
    text = invoke(*command, "--help").stdout
    assert all(name in text for name in shipped_presets())


@pytest.mark.parametrize("command", COMMANDS)
def test_dry_run_prints_the_plans_then_a_config_that_works_as_a_preset(command):
    plans, config = invoke(command, "--dry-run", "--preset", "deepseek3-tiny", "train.steps=70").stdout.split(
        "# Resolved"
    )
    assert plans.index("Mesh") < plans.index("Row plan")
    Path("again.yml").write_text(f"#{config}")
    assert yaml.safe_load(f"#{config}")["optimizer"]["warmup_steps"] == 7
    assert invoke(command, "--dry-run", "--preset", "again.yml").stdout.endswith(config)
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_bad_input_gets_one_line_and_stays_text(command):
    assert "Did you mean llama-tiny?" in invoke(command, "--preset", "lama-tiny", code=2).stderr
    error = invoke(command, "data.path=no/[/red]:smile:\x1b[2J", code=2).stderr
    assert "[/red]:smile:\\x1b[2J" in error
    assert error.count("\n") == 1


def test_a_batch_that_does_not_divide_is_refused_with_one_that_does():
    assert "Try train.batch_size=24" in invoke("train", "train.grad_accum=3", code=2).stderr


def test_shard_plan_without_data():
    report = json.loads(invoke("shard-plan", "--files", "3", "--hosts", "2", "--devices", "4", "--json").stdout)
    assert report["mesh"] == {"fsdp": 4}
    shares = [[(read["file"], read["start"], read["stop"]) for read in host["reads"]] for host in report["hosts"]]
    assert shares == [[("file-0", 0, 1), ("file-1", 0, 0.5)], [("file-1", 0.5, 1), ("file-2", 0, 1)]]
    assert len(invoke("shard-plan", "--files", "100000", "--hosts", "4096").stdout.splitlines()) < 40


def test_shard_plan_of_tensors():
    tensors = json.loads(invoke("shard-plan", "--devices", "4", "--tensors", "--json").stdout)["tensors"]
    assert next(tensor for tensor in tensors if tensor["name"] == "embedding") == {
        "name": "embedding",
        "shape": [320, 128],
        "logical": ["vocab", "embed"],
        "spec": [[], ["fsdp"]],
        "shard_shape": [320, 32],
    }


def test_inspect_data_reports_and_dumps_the_planned_rows():
    Path("lang=en").mkdir()
    texts = ["[/bold]", "", "b", "cc", "d"]
    path = write_jsonl("lang=en/a.jsonl", texts)
    report = json.loads(
        invoke("inspect-data", path, "--json", "--throughput", "data.epochs=1", "train.batch_size=1").stdout
    )
    assert {"format": "jsonl", "files": 1, "rows": 5, "empty_rows": 1, "estimated_tokens": 16}.items() < report.items()
    assert report["fill"] == 16 / 128
    assert "[/bold]" in invoke("inspect-data", path).stdout

    dump = [json.loads(line) for line in invoke("inspect-data", path, "--dump", "--hosts", "2").stdout.splitlines()]
    assert [(row["host"], row["row"], row["text"]) for row in dump] == list(
        zip([0, 0, 1, 1, 1], range(5), texts, strict=True)
    )


def test_compile_check_says_whether_a_job_fits(llmtrain):
    (fits,) = json.loads(llmtrain("compile-check", "--topology", "cpu:4", "--json").stdout)["results"]
    assert {"topology": "cpu:4", "backend": "cpu", "ok": True, "fits": True}.items() < fits.items()
    assert fits["peak_bytes_per_device"] > fits["state_bytes_per_device"] == pytest.approx(869_504 * 12 / 4, rel=0.01)

    huge = llmtrain("compile-check", "--json", "model.width=16384", "model.layers=1000", code=4)
    assert json.loads(huge.stdout)["results"][0]["fits"] is False
    assert "does not fit" in huge.stderr
    assert "Give cpu:N" in invoke("compile-check", *arguments("llama"), "--topology", "abacus:8", code=2).stderr


def test_the_loss_curve_is_scaled_to_its_range():
    top, *_, bottom = loss_curve([4.0] * 64 + [2.0] * 64).plain.splitlines()
    assert (top, bottom) == ("  4.000 " + "█" * 32 + " " * 32, "  2.000 " + "█" * 32 + "▁" * 32)


def test_the_wheel_holds_only_llmtrain_with_every_module_and_preset():
    root = Path(__file__).parents[2]
    copytree(root, "source", ignore=ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    build = "from setuptools import build_meta; build_meta.build_wheel('../wheel')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("wheel").glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = (
        path for folder in ("cli", "trainer", "models", "data", "presets") for path in (root / folder).rglob("*")
    )
    assert packed == {f"llmtrain/{path.relative_to(root)}" for path in sources if path.suffix in (".py", ".yml")}
