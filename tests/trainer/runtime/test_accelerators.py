"""An accelerator that does not start is refused. The hardware and plugins are stand-ins, which JAX discovers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from pretrained import random_model

from llmtrain.trainer.aot.absent_devices import has_compiler
from llmtrain.trainer.runtime import accelerators

pytestmark = pytest.mark.skipif(has_compiler("gpu") or has_compiler("tpu"), reason="a real plugin would start")

FAILS_TO_LOAD = "def initialize():\n    raise RuntimeError('cuInit(0) failed:\\n CUDA_ERROR_INSUFFICIENT_DRIVER')"
FAILS_TO_START = """
from jax._src import hardware_utils, xla_bridge
def start():
    raise RuntimeError("no supported devices found")
def initialize():
    hardware_utils.has_visible_nvidia_gpu = lambda: True
    xla_bridge.register_backend_factory("cuda", start, priority=500, fail_quietly=False)
"""
START = """
import sys
from llmtrain.presets.errors import UserError
from llmtrain.trainer.runtime import jax_internals
from llmtrain.trainer.runtime.devices import local_devices
jax_internals.has_tpu = lambda: int(sys.argv[1]) > 0
for _ in range(2):
    try:
        print(local_devices(1))
    except UserError as error:
        print(error)
"""


def machine_with_a_gpu(driver="535.104.05", plugin=None):
    """Returns its environment variables."""
    Path("nvidia-smi").write_text(f'#!/bin/sh\n[ $1 = -L ] && echo "GPU 0: H100 (UUID: GPU-0)" || echo {driver}\n')
    Path("nvidia-smi").chmod(0o755)
    if plugin:
        Path("jax_plugins").mkdir()
        Path("jax_plugins/xla_cuda13.py").write_text(plugin)
    paths = {name: f"{Path.cwd()}:{os.environ.get(name, '')}".rstrip(":") for name in ("PATH", "PYTHONPATH")}
    return paths | {"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": "0"}


def start(variables, tpu_chips=0):
    """Returns what starting the devices gives, which must be the same the second time."""
    command = [sys.executable, "-c", START, str(tpu_chips)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True)
    assert "Traceback" not in result.stderr
    first, second = result.stdout.splitlines()
    assert first == second
    return first


@pytest.mark.parametrize(
    ("driver", "plugin", "words"),
    [
        ("580.65.06", None, ["no CUDA plugin", "Install llmtrain[cuda]"]),
        ("535.104.05", FAILS_TO_LOAD, ["failed: CUDA_ERROR_INSUFFICIENT_DRIVER", "is 535.104.05", "needs 580"]),
        ("580.65.06", "import a_missing_library", ["xla_cuda13 does not exist", "reinstall"]),
        ("580.65.06", FAILS_TO_START, ["no supported devices found", "GPU is free"]),
    ],
    ids=["missing", "old driver", "broken install", "no device"],
)
def test_a_gpu_that_does_not_start_is_refused_with_its_cause(driver, plugin, words):
    shown = start(machine_with_a_gpu(driver, plugin))
    assert all(each in shown for each in [*words, "JAX_PLATFORMS=cpu"]), shown


@pytest.mark.parametrize("choice", [{"JAX_PLATFORMS": "cpu"}, {"CUDA_VISIBLE_DEVICES": ""}])
def test_the_cpu_can_still_be_chosen(choice):
    assert start(machine_with_a_gpu(plugin=FAILS_TO_START) | choice) == "(1, 'cpu')"


@pytest.mark.parametrize(("platforms", "words"), [("", "Install llmtrain[tpu]"), ("tpu,cpu", "libtpu.so")])
def test_a_tpu_that_does_not_start_is_refused(platforms, words):
    """JAX sets the platforms itself when it finds both the chips and libtpu."""
    shown = start({"JAX_PLATFORMS": platforms, "CUDA_VISIBLE_DEVICES": ""}, tpu_chips=4)
    assert "has a TPU" in shown and words in shown


def test_the_commands_refuse_and_simulated_devices_still_run(llmtrain):
    random_model("model", "llama")
    machine = machine_with_a_gpu(plugin=FAILS_TO_LOAD)
    generate = ["generate", "model", "--prompt", "a", "--max-tokens", 1]
    for command in (["train", "run.dir=run"], ["eval", "model"], generate):
        assert "INSUFFICIENT_DRIVER" in llmtrain(*command, code=2, **machine).stderr
    assert not Path("run").exists()
    assert "1 cpu device" in llmtrain(*generate, "--devices", 1, **machine).stderr


CARD = {"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/class": "0x030200\n"}


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ({}, False),  # a CPU node with the cluster's common image
        ({"dev/nvidia3": ""}, True),  # the driver and its library differ in version
        (CARD, True),  # the driver is not loaded
        (CARD | {"proc/driver/nvidia/version": "", "dev/nvidiactl": ""}, False),  # a container that was given none
    ],
)
def test_a_gpu_is_found_when_nvidia_smi_fails(monkeypatch, tmp_path, files, found):
    for name, text in (files | {"nvidia-smi": "#!/bin/sh\necho NVIDIA-SMI has failed; exit 9\n"}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(accelerators, "SYSTEM", tmp_path)
    assert accelerators._has_gpu() == found
