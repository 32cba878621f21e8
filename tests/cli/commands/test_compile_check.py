import json
import os
from pathlib import Path

import pytest
from commands import invoke
from helpers import arguments

from llmtrain.cli.commands import compile_check as command
from llmtrain.cli.commands.options import show_plan
from llmtrain.cli.output import make_console
from llmtrain.cli.views.layouts import memory_advice
from llmtrain.presets.failures import MEMORY_ADVICE
from llmtrain.presets.hardware import Topology
from llmtrain.presets.preset_file import shipped_presets
from llmtrain.trainer.aot import absent_devices, compile_check
from llmtrain.trainer.aot.absent_devices import has_compiler
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.plan.without_data import plan_without_data
from llmtrain.trainer.runtime import devices
from llmtrain.trainer.step import Trainer
from llmtrain.trainer.store.record import write_record
from llmtrain.trainer.store.run_folder import RunFolder

DEEPSEEK = ["--preset", "ds3-large-pp", "--preset", "deepseek3-671b", "--topology", "h100:2048", "train.seq_len=4096"]


def check(*words, code=0):
    result = invoke("compile-check", "--json", *words, code=code)
    (report,) = json.loads(result.stdout)["results"]
    return report, result.stderr


def test_a_job_is_checked_without_its_data():
    job = "parallelism.data=2 data.path=absent/*.parquet data.tokenizer=absent.json model.vocab_size=320"
    report, shown = check("--topology", "cpu:4", *job.split())
    assert {"topology": "cpu:4", "backend": "cpu", "ok": True, "fits": True, "resharding": []}.items() < report.items()
    norms = 9 * 128
    assert report["parameters"] == 869_504
    assert report["memory"]["weights"] == 4 * ((869_504 - norms) // 2 + norms)
    assert report["memory"]["optimizer"] == pytest.approx(2 * report["memory"]["weights"], abs=8)
    assert sum(report["memory"].values()) == report["peak_bytes_per_device"]
    sent = {(each["kind"], *each["axes"]): each["bytes_per_step"] for each in report["collectives"]}
    assert sent["reduce-scatter", "fsdp"] == sent["all-reduce", "data"] == 4 * (869_504 - norms) // 2
    assert {"axes": ["data"], "copies": 2, "bytes_per_device": 4 * 128 * 384 * 2}.items() < report["replicated"][
        0
    ].items()
    assert "by XLA's CPU compiler" in shown and "The job fits." in shown


def test_a_model_too_large_for_this_machine(llmtrain):
    result = llmtrain("compile-check", "--json", "model.width=32768", "model.layers=4096", code=4)
    assert json.loads(result.stdout)["results"][0]["fits"] is False
    assert "does not fit: it needs" in result.stderr


@pytest.mark.parametrize(
    ("rules", "message"),
    [("[[embed, fsdp]", "not valid YAML"), ("[[activation_batch, fsdp], [embed, fsbp]]", "Did you mean fsdp?")],
)
def test_a_broken_rule_file_is_bad_config(rules, message):
    Path("mesh.yml").write_text(f"logical_axis_rules: {rules}")
    assert message in invoke("compile-check", "--topology", "cpu:4", "custom_mesh_and_rule=mesh.yml", code=2).stderr


def test_a_compiler_that_aborts_is_a_failed_compile(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_no_such_flag")
    report, shown = check("--topology", "cpu:2", *arguments("llama"), code=3)
    assert not report["ok"] and "xla_no_such_flag" in report["error"] and "did not compile" in shown


def test_involuntary_resharding_is_reported_even_with_a_quiet_log(monkeypatch):
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "3")
    Path("mesh.yml").write_text(
        "mesh_axes: [x, y, z]\ndata_sharding: [[x]]\nlogical_axis_rules: [[activation_batch, x], [activation_embed, y],"
        " [activation_norm_length, z], [activation_embed_and_logits_batch, [z, y, x]]]"
    )
    job = "custom_mesh_and_rule=mesh.yml parallelism.y=2 parallelism.z=2"
    report, shown = check("--topology", "cpu:8", *arguments("llama"), *job.split())
    assert report["resharding"] and all(all(each.values()) for each in report["resharding"])
    assert "every device gets a whole tensor" in shown


@pytest.mark.parametrize(("topology", "platform"), [("h100:8", "gpu"), ("v5p:8", "tpu")])
def test_without_the_extra_memory_is_an_estimate_and_the_advice_fits(topology, platform):
    if has_compiler(platform):
        pytest.skip("the extra is installed")
    job = ["--preset", "llama3-8b", "--topology", topology, "train.seq_len=8192", "train.batch_size=64"]
    report, shown = check(*job, code=4)
    assert (report["backend"], report["ok"], report["fits"]) == ("cpu", True, False)
    assert report["parameters"] == 8_030_261_248
    assert f"after lowering for {platform.upper()}" in shown and "peak_bytes_per_device" in report["estimates"]
    advice = shown.rpartition(": ")[2].split()
    assert "parallelism.fsdp=8" in advice
    (same,) = json.loads(invoke("shard-plan", "--suggest", "--json", *job, *advice).stdout)["suggestions"]
    assert same["fits"] and same["overrides"] == advice


def test_libtpu_is_asked_for_the_slice_and_not_to_look_for_a_cloud(monkeypatch):
    environment = {}
    monkeypatch.setattr(absent_devices.os, "environ", environment)

    def describe(name, **options):
        assert environment["TPU_SKIP_MDS_QUERY"] == "1"
        return absent_devices.topologies.TopologyDescription([(name, options["num_slices"])])

    monkeypatch.setattr(absent_devices.topologies, "get_topology_desc", describe)
    assert absent_devices.describe_devices(Topology("v5p", 256), slices=2) == [("v5p:4x4x8", 2)]


@pytest.mark.parametrize("count", [1, 6, 8, 16])
def test_bare_it_checks_every_mesh_and_reports_the_worst(monkeypatch, count):
    def accept(config, topology):
        Trainer(plan_without_data(config, count))
        broken = "fsdp_transpose" in config.parallelism
        return compile_check.CompileReport(str(topology), "cpu", not broken, "no" if broken else None, not broken)

    monkeypatch.setattr(command, "check_compile", accept)
    result = invoke("compile-check", "--json", *(["--topology", f"cpu:{count}"] if count != 8 else []), code=3)
    results = json.loads(result.stdout)["results"]
    assert [each["preset"] for each in results] == list(shipped_presets("meshes"))
    assert {each["topology"] for each in results} == {f"cpu:{count}"}
    assert "2d-fsdp did not compile: no" in result.stderr


def test_a_presets_sizes_give_way_only_if_they_are_too_small_and_the_user_gave_none(monkeypatch):
    best = json.loads(invoke("shard-plan", "--suggest", "--json", *DEEPSEEK).stdout)["suggestions"][0]
    assert best["fits"] and best["bound"] == max(best["seconds"], key=best["seconds"].get)
    assert " ".join(best["overrides"]) in invoke("compile-check", "--dry-run", *DEEPSEEK).stdout
    assert json.loads(invoke("shard-plan", "--json", *DEEPSEEK).stdout)["mesh"] == best["mesh"]
    # On the cluster itself, through the function that also plans `train`.
    monkeypatch.setattr(devices, "local_devices", lambda wanted: (2048, "NVIDIA H100 80GB HBM3"))
    assert json.loads(invoke("shard-plan", "--json", *DEEPSEEK[:4], DEEPSEEK[-1]).stdout)["mesh"] == best["mesh"]

    Path("job.yml").write_text("parallelism: {stage: 2}")
    for job in ([*DEEPSEEK, "--preset", "job.yml"], ["--preset", "ds3-large-pp", "--topology", "h100:8"]):
        mesh = json.loads(invoke("shard-plan", "--json", *job).stdout)["mesh"]
        assert (mesh["stage"], mesh["expert"]) == (2, 2)


def test_a_resumed_run_keeps_the_mesh_that_the_planner_chose(monkeypatch):
    monkeypatch.setattr(devices, "local_devices", lambda wanted: (64, "NVIDIA H100 80GB HBM3"))
    presets, job = ["2d-fsdp", "llama3-70b"], ["run.dir=run", "data.path=synthetic", "train.seq_len=8192"]

    def plan():
        return show_plan(make_console(), presets, job, None)

    first, folder = plan(), RunFolder("run")
    assert (first.config.train.remat, dict(first.layout.mesh)["fsdp_transpose"]) == ("full", 1)
    folder.path.mkdir()
    write_record(folder, first.record())
    folder.metrics.write_text("{}\n")
    assert plan().config == first.config


def test_a_batch_may_have_fewer_rows_than_the_cluster_has_hosts():
    job = "--preset llama3-8b --topology h100:64 parallelism.context=16 train.seq_len=65536 train.batch_size=4"
    for command_line in (f"compile-check --dry-run {job}", f"shard-plan --suggest {job}"):
        assert json.loads(invoke(*command_line.split(), "--json").stdout)["mesh"]["context"] == 16


def test_devices_that_cannot_start_are_a_failed_compile_and_get_trains_share_of_memory(monkeypatch):
    def refuse():
        raise RuntimeError(f"No plugin for {os.environ['XLA_CLIENT_MEM_FRACTION']} of a GPU\nand a long trace")

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices.jax_internals, "devices_have_started", lambda: False)
    monkeypatch.setattr(devices.jax, "devices", refuse)
    report = compile_check._compile(resolve_config([], []), Topology("h100", 1), attached=True)
    assert (report.ok, report.error) == (False, "No plugin for 0.9 of a GPU")


def test_a_job_beyond_the_planner_still_gets_advice():
    config = resolve_config([], ["model.layers=4096"])
    assert memory_advice(config, plan_without_data(config, 8), Topology("h100", 8), 10**12) == MEMORY_ADVICE


def test_suggestions_keep_what_the_user_gave():
    job = "--preset llama3-70b --topology h100:256 parallelism.tensor=4 train.remat=full train.seq_len=4096"
    result = invoke("shard-plan", "--suggest", "--json", *job.split())
    suggestions = json.loads(result.stdout)["suggestions"]
    assert len(suggestions) > 1 and all((each["mesh"]["tensor"], each["remat"]) == (4, "full") for each in suggestions)
    assert f"1: {' '.join(suggestions[0]['overrides'])}" in result.stderr


def test_suggest_says_when_it_has_no_answer():
    assert "needs a cluster" in invoke("shard-plan", "--suggest", code=2).stderr
    for size, message in ((0, "must be 1 or more"), (3, "takes a multiple of 3 devices, not 8")):
        assert (
            message
            in invoke("shard-plan", "--suggest", "--topology=h100:8", f"parallelism.tensor={size}", code=2).stderr
        )
    assert "1024 layers" in invoke("shard-plan", "--suggest", "--topology=h100:8", "model.layers=4096", code=2).stderr
    assert "disagree" in invoke("shard-plan", "--topology", "h100:8", "--devices", "4", code=2).stderr
    assert (
        "more devices" in invoke("shard-plan", "--suggest", "--preset=llama3-70b", "--topology=h100:8", code=4).stderr
    )
