"""Settings that are too large, too small or expand too far are refused at once, and real ones are not."""

import os
import pwd
import tempfile
from pathlib import Path
from typing import Annotated, get_args, get_origin

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from llmtrain.presets.errors import UserError
from llmtrain.presets.interpolation import interpolate
from llmtrain.presets.keys import schema_keys
from llmtrain.presets.paths import cache_folder, local_path
from llmtrain.presets.resolve import flatten, merge_settings
from llmtrain.presets.validate import validate


def resolve(*overrides, presets=(), stored=None):
    return validate(merge_settings(presets, overrides, stored))


def keys_of_type(kind):
    def holds(annotation):
        parts = get_args(annotation)
        return annotation is kind or any(map(holds, parts[:1] if get_origin(annotation) is Annotated else parts))

    return [name for name, key in schema_keys().items() if holds(key.type) and "." in name and name != "data.weights"]


@pytest.mark.parametrize("key", sorted(set(keys_of_type(float)) - {"run.timeout"}))
@pytest.mark.parametrize("text", ["1e-40", "1.1e-38", "3.5e38", "1e300"])
def test_numbers_that_float32_cannot_hold_are_refused(key, text):
    assert not float(np.finfo(np.float32).tiny) <= float(text) <= float(np.finfo(np.float32).max)
    with pytest.raises(UserError, match=f"{key} cannot be '{text}': it should be"):
        resolve(f"{key}={text}")


@pytest.mark.parametrize("key", ["optimizer.b1", "optimizer.b2", "optimizer.momentum"])
def test_decays_that_round_to_one_are_refused(key):
    assert np.float32(0.99999999) == 1 > np.float32(dict(flatten(resolve(f"{key}=0.9999999").model_dump()))[key])
    with pytest.raises(UserError, match=r"less than or equal to 0\.9999999"):
        resolve(f"{key}=0.99999999")


@pytest.mark.parametrize("key", ["model.init_std", "model.norm_eps", "model.moe.routed_scale"])
@pytest.mark.parametrize("text", ["1e-30", "1e20"])
def test_numbers_whose_squares_float32_cannot_hold_are_refused(key, text):
    with pytest.raises(UserError, match="its square"):
        resolve(f"{key}={text}")


def test_an_endless_timeout_becomes_one_that_jax_can_take():
    assert 365 * 86400 < resolve("run.timeout=1e10").run.timeout < 2**30
    assert resolve("run.timeout=86400").run.timeout == 86400


# Nothing is built at the size of these: they are seeds, steps, positions, or upper bounds on what exists anyway.
FREE = ("seed", "steps", "every", "profile_at", "_length", "tokens", "epochs", "keep", "count_limit", "eval_sequences")


@pytest.mark.parametrize("key", [key for key in keys_of_type(int) if not key.endswith(FREE)])
def test_huge_sizes_are_refused(key):
    with pytest.raises(UserError, match=r"less than or equal to \d+|must be below"):
        resolve(f"{key}=2000000000")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.batch_size=65536 train.seq_len=32768", "at most 2,147,483,647 tokens a step"),
        ("parallelism.data=2000000000", "at most 65,536 devices"),
        ("parallelism.data=1024 parallelism.fsdp=-1 dcn_parallelism.data=128", "at most 65,536 devices"),
    ],
)
def test_huge_products_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        resolve(*overrides.split())


@pytest.mark.parametrize(
    "overrides",
    [
        "train.batch_size=16384 train.seq_len=4096 train.grad_accum=120 parallelism.data=256 parallelism.fsdp=256",
        "train.batch_size=1048576 train.seq_len=128",
        "train.batch_size=128 train.seq_len=10485760 model.rope.theta=1e10",
        "model.layers=1000 model.width=32768 model.mlp_width=131072 model.moe.experts=2048 model.vocab_size=2000000",
        "optimizer.eps=1e-30 optimizer.learning_rate=1e30 optimizer.weight_decay=0 model.norm_eps=1e-12",
    ],
)
def test_the_largest_real_jobs_are_taken(overrides):
    settings = dict(flatten(resolve(*overrides.split()).model_dump()))
    assert all(settings[key] == float(text) for key, text in (each.split("=") for each in overrides.split()))


def repeating(first, form, item, joint=""):
    """Twelve values, of which each holds the one before eight times."""
    lines = [form.format(number=n, items=joint.join([item.format(before=n - 1)] * 8)) for n in range(1, 12)]
    return [first, *lines]


@pytest.mark.parametrize(
    "lines",
    [
        repeating("a0: text", "a{number}: {items}", "${{a{before}}}"),
        repeating("a0: text", "a{number}: {items}", "${{.a{before}}}")[::-1],
        repeating("a0: text", "a{number}: {items}", "${{oc.select:a{before}}}"),
        repeating("a0: text\nb0: a0", "b{number}: a{number}\na{number}: {items}", "${{${{b{before}}}}}"),
        repeating("a0: []", "a{number}: [{items}]", "'${{a{before}}}'", ","),
        repeating("a0: &a0 [text]", "a{number}: &a{number} [{items}]", "*a{before}", ","),
        [f"a: &a {'x' * 100_000}", f"b: [{'*a,' * 90}]"],
    ],
    ids=["text", "relative", "resolver", "computed-key", "lists", "aliases", "aliases-of-long-text"],
)
def test_presets_that_expand_too_far_are_refused(lines):
    Path("a.yml").write_text("\n".join(lines))
    with pytest.raises(UserError, match="expand to over 1,048,576 characters"):
        resolve(presets=["a.yml"])


def test_repeats_that_expand_to_nothing_take_no_time():
    Path("a.yml").write_text("\n".join(repeating("a0: ''", "a{number}: {items}", "${{a{before}}}")))
    assert merge_settings(["a.yml"], [])["a11"] == ""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["run.dir=${data.path}", "data.path=${run.dir}"], "refers to itself"),
        (["run.dir=a${"], r"Write \\\$\{ for plain text"),
        (["run.dir=" + "${run.seed}" * 33], "over 32"),
    ],
)
def test_bad_interpolations_name_the_cause(overrides, message):
    with pytest.raises(UserError, match=f"Cannot resolve run.dir: .*{message}"):
        resolve(*overrides)


def test_interpolation_gives_what_omegaconf_gives(monkeypatch):
    monkeypatch.setenv("ROOT", "/data")
    settings = {
        "a": {"n": 3, "same": "${.n}", "text": "${oc.env:ROOT}/${a.n}", "plain": r"\${a}", "none": None},
        "list": ["${a.text}/x", "${oc.select:absent,7}", "${oc.decode:'[1, 2]'}", "${..a.none}"],
        "copy": "${list}",
        "section": "${a}",
        "inside": "${section.same} ${copy[0]} ${a.plain}",
    }
    assert interpolate(settings) == OmegaConf.to_container(OmegaConf.create(settings), resolve=True)


@given(st.lists(st.sampled_from(["${", "}", "\\", "$", "run.seed", " ", "'"]), min_size=1).map("".join))
def test_stored_text_is_not_interpolated_again(text):
    assert resolve(stored={"data": {"path": f"/{text}"}}).data.path == f"/{text}"


@pytest.fixture(params=["unset", "empty"])
def no_home(request, monkeypatch, tmp_path):
    """As in a container that runs under a user id of its own."""
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", "")
    if request.param == "unset":
        monkeypatch.delenv("HOME")


def test_without_a_home_caches_go_to_a_private_temporary_folder(no_home, tmp_path):
    home = cache_folder().parent
    assert (home.parent, home.stat().st_mode & 0o777) == (tmp_path, 0o700)
    assert os.environ.pop("XDG_CACHE_HOME") == str(home) == str(cache_folder().parent)

    home.chmod(0o777)
    del os.environ["XDG_CACHE_HOME"]
    assert cache_folder().parent != home
    assert cache_folder().parent.stat().st_mode & 0o777 == 0o700


def test_without_a_home_a_tilde_is_refused(no_home, monkeypatch):
    with pytest.raises(UserError, match=r"no home folder\. Set HOME"):
        local_path("~/runs")
    assert local_path("~draft") == Path("~draft")
    monkeypatch.setenv("HOME", "/somewhere")
    assert local_path("~/runs") == Path("/somewhere/runs")
