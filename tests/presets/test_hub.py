"""A hub model's revisions, against a local stand-in for the hub."""

import json
import sys
from pathlib import Path

import pytest
from commands import free_port, started
from fake_hub import MODEL, fake_hub
from huggingface_hub import constants
from pretrained import add_tokenizer, random_model

from llmtrain.presets import hub as client
from llmtrain.presets.errors import StoreUnavailable, UserError
from llmtrain.presets.hub import ModelFiles, model_location

SHARDS = ("a.safetensors", "b.safetensors")


def publish(hub, label):
    """A commit whose every file says which one it is."""
    Path(label).mkdir()
    add_tokenizer(label)
    Path(label, "config.json").write_text(json.dumps({"label": label}))
    Path(label, "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))}))
    for shard in SHARDS:
        Path(label, shard).write_text(f"{label} {shard}")
    return hub.commit(label)


@pytest.fixture
def hub(monkeypatch):
    with fake_hub() as server:
        variables = server.variables()
        template = variables["HF_ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": variables["HF_ENDPOINT"],
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": variables["HF_HUB_CACHE"],
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(client, "answers", {})
        server.old, server.new = publish(server, "old"), publish(server, "new")
        server.refs = {"main": server.old, "v2": server.new, "refs/pr/1": server.new}
        yield server


@pytest.mark.parametrize("is_mirror", [False, True])
def test_every_file_comes_from_one_commit_though_the_branch_moves(hub, is_mirror):
    hub.moves, hub.is_mirror = {"main": hub.new}, is_mirror
    assert model_location(MODEL) == f"{MODEL}@{hub.old}"
    assert ModelFiles(MODEL).path(SHARDS[0]).read_text() == f"old {SHARDS[0]}"
    assert ModelFiles(MODEL).path("absent.json") is None and ModelFiles(MODEL).path("../config.json") is None
    assert [each.revision for each in hub.requests if each.method == "HEAD"] == ["main", hub.old, hub.old]


def test_a_branch_a_tag_or_a_commit_can_be_named_and_is_known_again_without_the_hub(hub):
    names = [MODEL, *(f"{MODEL}@{revision}" for revision in ("main", "v2", "refs/pr/1", hub.new))]
    recorded = [model_location(name) for name in names]
    assert [ModelFiles(each).read_json("config.json")["label"] for each in recorded] == ["old"] * 2 + ["new"] * 3
    assert [each[-40:] for each in recorded] == [hub.old] * 2 + [hub.new] * 3
    client.answers.clear()
    hub.requests.clear()
    for name, known in [*zip(names, recorded, strict=True), (MODEL, MODEL)]:  # format 1 recorded no commit
        assert model_location(name, known) == model_location(known, known) == known
    assert hub.requests == []
    assert model_location(f"{MODEL}@v2", recorded[0]) == recorded[2]
    assert model_location(f"{MODEL}@v2", recorded[3]) == recorded[3]  # other words for the same commit


def test_a_local_path_wins(hub):
    for name in (MODEL, f"{MODEL}@v2"):
        Path(name).mkdir(parents=True)
        assert model_location(name) == str(Path(name).absolute()) and ModelFiles(name).path("config.json") is None
    assert hub.requests == []


def test_offline_a_revision_is_the_commit_that_it_last_was(hub, monkeypatch):
    del hub.commits[hub.new]["config.json"]  # a tokenizer alone
    online = [model_location(name) for name in (MODEL, f"{MODEL}@v2")]
    client.answers.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [model_location(name) for name in (MODEL, f"{MODEL}@v2")] == online


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{MODEL}@v3", "has no branch, tag or commit v3"),
        (f"{MODEL}@{'0' * 40}", "has no branch, tag or commit 000"),
        ("some/other@v2", "some/other@v2 is not a path.*Check the name"),
        ("./no/such/folder@3", "folder@3 is not a path"),
    ],
)
def test_a_wrong_name_is_refused_with_its_cause(hub, name, message):
    with pytest.raises(UserError, match=message) as raised:
        ModelFiles(model_location(name)).path("config.json")
    assert not isinstance(raised.value, StoreUnavailable)


def test_an_overloaded_hub_is_a_fault_that_may_pass(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's own retries
    files = ModelFiles(model_location(MODEL))
    hub.status = 503
    with pytest.raises(StoreUnavailable, match="503"):
        files.path(SHARDS[0])
    hub.status = None
    assert files.path(SHARDS[0]).read_text() == f"old {SHARDS[0]}"


A_HOST = """
import sys
from llmtrain.presets.hub import ModelFiles, model_location
from llmtrain.presets.validate import validate
from llmtrain.trainer.cluster import join
from llmtrain.trainer.plan import downloads
from llmtrain.trainer.store.tokenizer_copy import tokenizer_for

name, hosts = sys.argv[1], join.join(join.Address(sys.argv[2], 3, int(sys.argv[3])), 600)
source = downloads.first_host_first(hosts, lambda: model_location(name))
downloads.download_tokenizer(hosts, config := validate({"data": {"tokenizer": name}}))
downloads.download_weights(hosts, source)
print(source, tokenizer_for(config)[0], ModelFiles(name).path("b.safetensors").read_text(), hosts.progress)
"""


@pytest.mark.parametrize("is_mirror", [False, True])
def test_hosts_take_the_first_ones_commit_and_ask_only_for_what_their_cache_lacks(hub, is_mirror):
    hub.moves, hub.is_mirror = {"main": hub.new}, is_mirror
    command = [sys.executable, "-c", A_HOST, MODEL, f"127.0.0.1:{free_port()}"]
    caches = {"first": "shared", "beside": "shared", "apart": "own"}
    with started(*(([*command, host], hub.variables(*own)) for host, own in enumerate(caches.items()))) as hosts:
        shown, errors = zip(*(host.communicate() for host in hosts), strict=True)
    assert len(set(shown)) == 1 and shown[0].split()[:3] == [f"{MODEL}@{hub.old}"] * 2 + ["old"], errors
    assert len(set(hub.requests)) == len(hub.requests)
    assert {(each.client, each.revision) for each in hub.requests} == {
        ("first", "main"),
        ("first", hub.old),
        ("apart", hub.old),
    }


def test_a_run_records_its_commit_and_resumes_without_the_hub(hub, llmtrain):
    random_model("real", "llama")
    hub.refs["v3"] = commit = hub.commit("real")
    job = ["train", f"model.init_from={MODEL}@v3", f"data.tokenizer={MODEL}@v3", "run.dir=run"]
    job += ["train.seq_len=24", "train.batch_size=2", "train.steps=2", "train.eval_sequences=2"]
    llmtrain(*job, "--stop-at", 1, **hub.variables())
    before = json.loads(Path("run/run.json").read_text())["config"]
    assert before["model"]["init_from"] == before["data"]["tokenizer"] == f"{MODEL}@v3@{commit}"
    hub.refs["v3"] = hub.new
    hub.requests.clear()
    assert "Finished at step 2" in llmtrain(*job, **hub.variables(cache="empty")).stdout
    assert hub.requests == [] and json.loads(Path("run/run.json").read_text())["config"] == before


@pytest.mark.parametrize(
    "job",
    [
        ["train", f"model.init_from={MODEL}", "run.dir=run", "train.seq_len=24", "train.steps=1"],
        ["generate", MODEL, "--prompt", "a", "--max-tokens", 1],
    ],
    ids=["train", "generate"],
)
def test_only_the_first_host_of_a_command_asks_the_hub(hub, executable, job):
    random_model("real", "llama")
    hub.refs["main"], hub.moves = hub.commit("real"), {"main": hub.new}
    command = [executable, *job, "--coordinator", f"127.0.0.1:{free_port()}", "--hosts", 2, "--host-id"]
    with started(*(([*command, host], hub.variables(f"host{host}")) for host in range(2))) as hosts:
        errors = [host.communicate()[1] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], errors
    assert {each.client for each in hub.requests} == {"host0"}
