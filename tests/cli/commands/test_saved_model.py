import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import by_hand
from formats import write
from helpers import arguments, plan_for
from pretrained import invoke, random_model
from safetensors.numpy import load_file

from llmtrain.presets.errors import UserError
from llmtrain.trainer.saved.saved_model import SavedModel
from llmtrain.trainer.store.record import check_resume
from llmtrain.trainer.store.run_folder import RunFolder


def test_a_run_from_a_model_resumes_and_exports_without_it(llmtrain, read_metrics):
    random_model("source", "llama")
    Path("source/chat_template.jinja").write_text("{{ messages }}")
    write("train.jsonl", ["the same words again"] * 50)
    write("held-out.jsonl", ["the same words"])
    job = "model.init_from=source data.path=train.jsonl data.eval_path=held-out.jsonl run.dir=run optimizer.name=muon"
    job = ["train", *job.split(), "train.steps=4", "train.seq_len=16", "train.dtype=float32"]
    before = json.loads(invoke("eval", "source", "data.path=held-out.jsonl", "--json").stdout)
    llmtrain(*job, "--stop-at", 2)
    shutil.rmtree("source")
    with pytest.raises(UserError, match=r"optimizer\.name: was muon"):
        check_resume(RunFolder("run"), plan_for(*job[1:], "optimizer.name=adamw").record())
    assert "resuming after step 2" in llmtrain(*job).stdout

    Path("train.jsonl").unlink()
    after = json.loads(invoke("eval", "run", "--json").stdout)
    assert after["loss"] == pytest.approx(read_metrics("run")[-1]["eval_loss"], abs=1e-5)
    assert after["loss"] < before["loss"] and after["tokens"] == before["tokens"] == 15

    Path("model").mkdir()
    invoke("export", "run", "--to", "model", "--dtype", "bfloat16")
    assert {str(each.dtype) for each in load_file("model/model.safetensors").values()} == {"bfloat16"}
    assert Path("model/chat_template.jinja").read_text() == "{{ messages }}"
    written = {path: path.read_bytes() for path in Path("model").iterdir()}
    assert "not an empty folder" in invoke("export", "run", "--to", "model", code=2).stderr
    assert written == {path: path.read_bytes() for path in Path("model").iterdir()}

    Path("killed/unfinished-1").mkdir(parents=True)
    assert "running or was killed" in invoke("export", "run", "--to", "killed", code=2).stderr
    shutil.copytree("model", "other")
    Path("other/tokenizer_config.json").write_text('{"eos_token": "a"}')
    assert "another tokenizer" in invoke("export", "run", "--to", "broken", "data.tokenizer=other", code=2).stderr

    shutil.rmtree("run/checkpoints/4/state")
    assert "cannot be read" in invoke("export", "run", "--to", "broken", code=2).stderr
    assert not Path("broken").exists()


def test_ids_of_an_unnamed_tokenizer_are_not_read_as_bytes(llmtrain):
    write("ids.jsonl", [list(range(40))] * 20)
    llmtrain("train", *arguments("llama", "data.path=ids.jsonl", "train.steps=1", "run.dir=run"))
    assert "data.tokenizer=NAME" in invoke("generate", "run", "--prompt", "a", code=2).stderr
    assert "No tokenizer was written" in invoke("export", "run", "--to", "model").stdout
    assert {path.name for path in Path("model").iterdir()} == {"config.json", "model.safetensors"}
    with pytest.raises(UserError, match="has no validation data"):
        SavedModel.open("run").eval_plan(devices=1)
    Path("ids.jsonl").unlink()
    with pytest.raises(UserError, match="which tokenizer"):
        SavedModel.open("run", overrides=[f"data.path={write('text.jsonl', ['a'])}"]).eval_plan(devices=1)
    assert not SavedModel.open("run", overrides=["data.tokenizer=bytes"]).lacks_tokenizer


def test_eval_says_which_files_it_leaves_out():
    random_model("model", "llama")
    for split in ("validation", "test"):
        write(f"set/{split}.jsonl", [split])
    result = invoke("eval", "model", "data.eval_path=set", "--json")
    assert json.loads(result.stdout)["tokens"] == len("validation") + 1 and "as test data: 1 file" in result.stderr


def test_generation_streams_follows_its_seed_and_ends_at_a_stop_token():
    random_model("model", "llama")
    command = "generate", "model", "--prompt", "[b]é", "--max-tokens", 12, "--top-k", 50
    first = json.loads(invoke(*command, "--json").stdout)
    assert first["prompt_tokens"] == [256, *"[b]é".encode()] and len(first["tokens"]) == 12
    assert max(first["tokens"]) < 258 and not first["ended"]
    assert json.loads(invoke(*command, "--seed", 1, "--json").stdout)["tokens"] != first["tokens"]

    stop = first["tokens"][6]
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [257, stop]}))
    kept = np.array(first["tokens"][: first["tokens"].index(stop)], np.uint8)
    assert invoke(*command).stdout_bytes.decode() == f"[b]é{kept.tobytes().decode(errors='replace')}\n"


@pytest.mark.parametrize(
    "command", ["eval data.path=held-out.jsonl train.seq_len=512", "generate --prompt ab --max-tokens 4"]
)
def test_two_hosts_read_their_own_shards_and_give_the_result_of_one(executable, command):
    random_model("model", "llama")
    write("held-out.jsonl", [f"row {number} " * 40 for number in range(5)])
    name, *options = command.split()
    words = [name, "model", *options, "--json"]
    with by_hand(executable, words, words) as hosts:
        first, second = (host.communicate()[0] for host in hosts)
    assert [host.returncode for host in hosts] == [0, 0] and not second
    together, alone = json.loads(first), json.loads(invoke(*words).stdout)
    assert together["tokens"] == alone["tokens"]
    assert together.get("loss", 0) == pytest.approx(alone.get("loss", 0), abs=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval .", "has no config.json"),
        ("eval model model.layers=1", "cannot have model.layers=1"),
        ("eval model model.init_from=other", "leave out model.init_from"),
        ("export model --to out", "has no run.json"),
        ("generate model --prompt a --temperature inf", "finite"),
        ("generate model --prompt \udcff", "not UTF-8"),
    ],
)
def test_bad_input_is_named(words, message):
    random_model("model", "llama")
    assert message in invoke(*words.split(), code=2).stderr
