"""A failure here means that JAX has changed a private name that we use, or has removed the reason for using it."""

import inspect
import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from commands import free_port
from jax._src import compiler, hardware_utils, lru_cache, xla_bridge
from jax._src.clusters.k8s_cluster import K8sCluster
from jax._src.distributed import global_state
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from llmtrain.trainer.runtime import jax_internals
from llmtrain.trainer.runtime.compile_cache import use_compile_cache

ROOT = Path(__file__).parents[3]


def test_no_other_source_file_uses_a_private_name_of_jax():
    private = re.compile(r"\bjax\._[a-z]|from jax import .*\b_[a-z]|\b(from|import) jaxlib\b|\bglobal_state\b")
    folders = ("benchmarks", "cli", "data", "models", "presets", "trainer")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    users = [str(file.relative_to(ROOT)) for file in files if private.search(file.read_text())]
    assert users == ["trainer/runtime/jax_internals.py"]


A_PROCESS = """
import json, sys, psutil
from llmtrain.trainer.runtime import jax_internals as hooks
seen = {"loads_jax": "jax" in sys.modules}

import jax
seen["alone"] = hooks.distributed_state()
jax.distributed.initialize(sys.argv[1], 1, 0, None, "deactivate", coordinator_bind_address=sys.argv[1])
store, *seen["joined"] = hooks.distributed_state()

store.key_value_set("folder/a", "1")
store.key_value_set("folder/a", "2", allow_overwrite=True)
store.wait_at_barrier("barrier", 1000)
seen["read"] = [store.blocking_key_value_get("folder/a", 1000), store.key_value_dir_get("folder/")]
store.key_value_delete("folder/")
seen["deleted"] = store.key_value_dir_get("folder/")

hooks.bind_gloo_to("127.0.0.2" if sys.platform == "linux" else "127.0.0.1")
seen["started"] = [hooks.devices_have_started()]
jax.devices()
seen["started"].append(hooks.devices_have_started())
seen["listens_on"] = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen():
    """What a new process sees as it joins a job of one host and then starts its devices."""
    coordinator = f"127.0.0.1:{free_port()}"
    command = [sys.executable, "-P", "-c", A_PROCESS, coordinator]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]) | {"coordinator": coordinator}


def test_importing_the_hooks_does_not_load_jax(seen):
    assert not seen["loads_jax"]


def test_devices_have_started_only_once_they_are_asked_for(seen):
    assert seen["started"] == [False, True]


def test_the_distributed_state_gives_a_process_its_place(seen):
    assert seen["alone"] == [None, None, 0, 1]
    assert seen["joined"] == [seen["coordinator"], 0, 1]


def test_the_key_value_store_overwrites_lists_and_deletes(seen):
    assert seen["read"] == ["2", [["folder/a", "2"]]]
    assert seen["deleted"] == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_gloo_listens_where_it_is_told_to(seen):
    assert "127.0.0.2" in seen["listens_on"]


def test_tpu_chips_are_found_on_the_pci_bus(monkeypatch):
    card = Path("0000:00:04.0")
    card.mkdir()
    monkeypatch.setattr(hardware_utils.glob, "glob", lambda pattern: [str(card / "vendor")])
    (card / "vendor").write_text("0x1ae0\n")  # Google
    (card / "device").write_text("0x0063\n")  # TPU v5e
    assert jax_internals.has_tpu()
    (card / "device").write_text("0x0042\n")  # a network card
    assert not jax_internals.has_tpu()


def test_a_plugin_that_fails_to_load_is_logged_and_recognised(monkeypatch, caplog):
    Path("jax_plugins").mkdir()
    Path("jax_plugins/broken.py").write_text("def initialize():\n    raise RuntimeError('no driver')")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("importlib.metadata.entry_points", lambda **_: [])  # Installed plugins are left alone.
    plugins = type(sys)("jax_plugins")
    plugins.__path__ = [str(Path("jax_plugins").absolute())]
    monkeypatch.setitem(sys.modules, "jax_plugins", plugins)
    monkeypatch.setattr(xla_bridge, "jax_plugins", plugins, raising=False)
    with caplog.at_level(logging.WARNING):
        xla_bridge.discover_pjrt_plugins()
    (record,) = caplog.records
    assert record.name == jax_internals.plugin_logger().name
    assert jax_internals.is_plugin_failure(record) and "no driver" in record.exc_text


def test_jax_finds_a_kubernetes_coordinator_from_a_timeout_and_a_port():
    """The tests of joining call it, with a stand-in for Kubernetes."""
    assert list(inspect.signature(K8sCluster.is_env_present).parameters) == []
    parameters = list(inspect.signature(K8sCluster.get_coordinator_address).parameters)
    assert parameters == ["timeout_secs", "override_coordinator_port"]


def test_psum_scatter_binds_the_primitive_with_the_parameters_that_our_lowering_takes():
    scatter = jax.make_jaxpr(lambda x: jax.lax.psum_scatter(x, "a"), axis_env=[("a", 2)])
    equation = scatter(np.ones((2, 3))).eqns[-1]
    assert equation.primitive is jax_internals.reduce_scatter_primitive()
    assert set(equation.params) == {"axis_name", "scatter_dimension", "axis_index_groups", "axis_size", "tiled"}


class MemoryStore(dict):
    _path = Path("memory")

    def put(self, key, value):
        self[key] = value


@pytest.fixture
def store():
    """JAX caches every program in it, however quickly that compiles."""
    use_compile_cache(None)
    options = {"jax_compilation_cache_dir": "unused", "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in options}
    for name, value in options.items():
        jax.config.update(name, value)
    reset_cache()
    with jax_internals.caching_in(store := MemoryStore()):
        yield store
    for name, value in before.items():
        jax.config.update(name, value)
    reset_cache()


def compile_a_program(number):
    return jax.jit(lambda x: x + number).lower(1.0).compile()


def test_jax_writes_to_and_reads_from_the_store_that_it_is_given(store, monkeypatch):
    compile_a_program(101)
    assert len(store) == 1
    monkeypatch.setattr(compiler, "backend_compile_and_load", None)  # Compiling again would raise.
    assert float(compile_a_program(101)(1.0)) == 102


def test_a_host_other_than_the_first_writes_only_with_the_hook(store, monkeypatch):
    jax.devices()
    monkeypatch.setattr(global_state, "process_id", 1)
    compile_a_program(102)
    assert len(store) == 0
    with jax_internals.caching_on_every_host():
        compile_a_program(103)
    assert len(store) == 1


def test_jaxs_own_store_never_replaces_a_damaged_entry():
    theirs = lru_cache.LRUCache("cache", max_size=-1)
    theirs.put("a", b"program")
    (entry,) = Path("cache").iterdir()
    entry.write_bytes(b"pro")
    theirs.put("a", b"program")
    assert theirs.get("a") == b"pro"
