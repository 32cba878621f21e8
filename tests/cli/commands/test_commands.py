import io
import json
import re
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path
from shutil import copytree, ignore_patterns

import pytest
import yaml
from commands import invoke
from formats import write
from helpers import plan_for
from rich.console import Console

from llmtrain.cli.views.data import print_data_briefly
from llmtrain.cli.views.mesh import print_mesh_briefly
from llmtrain.presets.preset_file import shipped_presets
from llmtrain.trainer.runtime import devices
from llmtrain.trainer.step import Trainer

COMMANDS = ["train", "shard-plan", "inspect-data", "compile-check"]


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


@pytest.mark.parametrize("command", COMMANDS[1:])
def test_a_dry_run_with_json_prints_the_mesh_and_the_config(command):
    report = json.loads(invoke(command, "--dry-run", "--json", "train.steps=70").stdout)
    assert report["config"]["optimizer"]["warmup_steps"] == 7
    assert list(report["mesh"]) == report["config"]["mesh_axes"]


@pytest.mark.parametrize("command", COMMANDS)
def test_bad_input_gets_one_line_and_stays_text(command):
    assert "Did you mean llama-tiny?" in invoke(command, "--preset", "lama-tiny", code=2).stderr
    error = invoke(command, "--dry-run", "data.path=no/[/red]:smile:\x1b[2J", code=2).stderr
    assert "[/red]:smile:\\x1b[2J" in error
    assert error.count("\n") == 1


def test_version_names_llmtrain_and_its_libraries():
    shown = dict(line.split() for line in invoke("--version").stdout.splitlines())
    assert list(shown)[:2] == ["llmtrain", "jax"]
    assert shown == {name: version(name) for name in shown}


def brief_plan(*overrides, devices=1, hosts=1):
    console = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=80, height=24)
    plan = plan_for(*overrides, devices=devices, hosts=hosts)
    print_mesh_briefly(console, plan, f"{devices} GPUs")
    print_data_briefly(console, plan)
    lines = console.file.getvalue().splitlines()
    assert max(map(len, lines)) <= 80
    return lines


def test_the_brief_plan_has_no_axis_of_size_1_and_no_table_for_one_host():
    mesh, rows, data, *_ = brief_plan(f"data.path={write('a.jsonl', ['one', 'three'])}", "train.batch_size=1")
    assert (mesh, rows) == ("Mesh: 1 GPUs", "Row plan: 2 rows in 1 jsonl file, 1 host")
    assert data.startswith("Data: 10 tokens")
    mesh, pipeline, *_ = brief_plan("parallelism.tensor=2", "parallelism.stage=2", devices=8)
    assert mesh == "Mesh: 8 GPUs, as stage 2 x fsdp 2 x tensor 2"
    assert pipeline.startswith("Pipeline: ")


def test_the_brief_plan_warns_of_devices_that_repeat_work():
    Path("idle.yml").write_text("mesh_axes: [data, spare]\nlogical_axis_rules: [[activation_batch, data]]")
    job = "custom_mesh_and_rule=idle.yml data_sharding=[[data]] parallelism.spare=2 parallelism.data=2"
    assert "spare shards nothing: its devices repeat each other's work." in brief_plan(*job.split(), devices=4)


def test_each_hosts_picture_stays_whole_at_80_columns():
    files = [write(f"train-0000{index}-of-00002.jsonl", ["a row"] * 64) for index in range(2)]
    shown = "\n".join(brief_plan(f"data.path=[{','.join(map(str, files))}]", devices=2, hosts=2))
    assert "█" * 8 + "|" + "·" * 7 in shown and "·" * 8 + "█" * 8 in shown


def test_a_batch_that_does_not_divide_is_refused_with_one_that_does():
    assert "Try train.batch_size=48" in invoke("train", "train.batch_size=16", "train.grad_accum=3", code=2).stderr


def test_shard_plan_without_data():
    report = json.loads(
        invoke("shard-plan", "--preset", "pure-fsdp", "--files", "3", "--hosts", "2", "--devices", "4", "--json").stdout
    )
    assert report["mesh"] == {"fsdp": 4}
    shares = [[(read["file"], read["start"], read["stop"]) for read in host["reads"]] for host in report["hosts"]]
    assert shares == [[("file-0", 0, 1), ("file-1", 0, 0.5)], [("file-1", 0.5, 1), ("file-2", 0, 1)]]
    assert "█" * 16 + "|" + "·" * 15 in invoke("shard-plan", "--files", "2", "--hosts", "2").stdout
    assert len(invoke("shard-plan", "--files", "100000", "--hosts", "4096").stdout.splitlines()) < 50


def test_shard_plan_of_tensors():
    tensors = json.loads(invoke("shard-plan", "--devices", "4", "--tensors", "--json").stdout)["tensors"]
    assert next(tensor for tensor in tensors if tensor["name"] == "embedding") == {
        "name": "embedding",
        "shape": [320, 128],
        "logical": ["vocab", "embed_vocab"],
        "spec": [[], ["fsdp"]],
        "shard_shape": [320, 32],
        "bytes_per_device": 320 * 32 * 4,
    }


def test_the_plan_of_deepseek_v3_on_2048_devices():
    job = "--preset ds3-large-pp --preset deepseek3-671b --devices 2048 parallelism.stage=8 parallelism.expert=32"
    result = invoke("shard-plan", *job.split(), "train.batch_size=4096", "--tensors", "--json")
    report = json.loads(result.stdout)
    assert report["mesh"] == {"data": 1, "stage": 8, "fsdp": 8, "tensor": 1, "expert": 32}
    assert [sum(layer >= 0 for layer in stage) for stage in report["pipeline"]["slots"]] == [8, 8, 7, 7, 7, 7, 7, 7]
    assert "14% idle" in result.stderr and "0, 1, 2, with the batch divided" in result.stderr
    specs = {tensor["name"]: tensor["spec"] for tensor in report["tensors"] + report["activations"]}
    assert specs["moe_layers.mlp.down"] == [["stage"], ["expert"], [], ["fsdp"]]
    assert specs["moe_layers.attention.out.weight"] == [["stage"], [], ["fsdp", "expert"]]
    assert specs["moe_layers.attention.kv_up.weight"] == [["stage"], ["fsdp"], []]
    assert specs["logits"] == [["fsdp", "expert", "stage"], [], []]
    assert report["unused_rules"] == []


def test_the_plan_shows_inherited_and_unused_rules():
    Path("old.yml").write_text("logical_axis_rules: [[embed, [fsdp, expert]], [exp, expert], [cache_heads, tensor]]")
    job = "--devices 4 --preset deepseek3-tiny custom_mesh_and_rule=old.yml parallelism.expert=2"
    shown = invoke("shard-plan", "--tensors", *job.split()).stdout
    assert "embed_no_exp_moe/fsdp is inherited from embed" in shown
    assert "Unused rules: cache_heads/tensor" in shown


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_with_too_few_accelerators_the_error_has_commands_that_work(monkeypatch, count):
    monkeypatch.setattr(devices, "local_devices", lambda wanted: (count, "NVIDIA H100"))
    _, _, here, _, simulated = invoke("train", "--preset", "ds3-large-pp", code=2).stderr.splitlines()
    assert simulated.strip() == "llmtrain train --preset ds3-large-pp --devices 8"
    plan = plan_for(*here.split()[4:], presets=["ds3-large-pp"], devices=count)
    assert "--devices" not in here and Trainer(plan).compute.mesh.size == count


def test_the_rule_file_in_the_docs_works():
    manual = (Path(__file__).parents[3] / "docs/rule-files.md").read_text()
    blocks = re.findall(r"```(yaml|sh)\n(.*?)```", manual.replace("\\\n", ""), re.DOTALL)
    assert len(blocks) >= 6
    for language, text in blocks:
        if language == "yaml":
            Path("mesh.yml").write_text(text)
        elif "shard-plan" in text:
            assert "Weights" in invoke(*text.split()[1:]).stdout


def test_inspect_data_reports_and_dumps_the_planned_rows():
    Path("lang=en").mkdir()
    texts = ["[/bold]", "", "b", "cc", "d"]
    path = write("lang=en/a.jsonl", texts)
    report = json.loads(
        invoke("inspect-data", path, "--json", "--throughput", "data.epochs=1", "train.batch_size=1").stdout
    )
    assert {"format": "jsonl", "files": 1, "rows": 5, "empty_rows": 1, "estimated_tokens": 16}.items() < report.items()
    assert report["fill"] == 16 / 128
    assert (report["columns"], report["histogram"]) == (["text"], {"1": 1, "2": 2, "4": 1, "8": 1})
    assert sorted(report["samples"][0]) == sorted(texts)
    assert "[/bold]" in invoke("inspect-data", path).stdout

    dump = [
        json.loads(line)
        for line in invoke("inspect-data", path, "--dump", "--hosts", "2", "train.seq_len=1").stdout.splitlines()
    ]
    assert sorted((row["host"], row["row"], row["text"]) for row in dump) == list(
        zip([0, 1, 1, 1, 1], range(5), texts, strict=True)
    )


def test_inspect_data_needs_no_vocabulary_for_token_ids():
    path = write("a.parquet", [[70_000, 2, 3], None, []])
    report = json.loads(invoke("inspect-data", path, "--json", "train.batch_size=1").stdout)
    assert (report["null_rows"], report["empty_rows"], report["samples"][0][0]) == (1, 1, "2 3")
    assert "row 0 holds the id 70000" in invoke("inspect-data", path, "model.vocab_size=70000", code=2).stderr


def test_the_wheel_holds_only_llmtrain_with_every_module_and_preset():
    root = Path(__file__).parents[3]
    copytree(root, "source", ignore=ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    build = "from setuptools import build_meta; build_meta.build_wheel('../wheel')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("wheel").glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = (
        path for folder in ("cli", "trainer", "models", "data", "presets") for path in (root / folder).rglob("*")
    )
    assert packed == {f"llmtrain/{path.relative_to(root)}" for path in sources if path.suffix in (".py", ".yml")}
