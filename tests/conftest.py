import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 16)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def compiled_programs(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture(autouse=True)
def in_scratch_folder(request, tmp_path, monkeypatch, compiled_programs):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    for name in ("OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NODELIST", "TPU_WORKER_HOSTNAMES", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)  # the tests may themselves run in a cluster
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    if "executable" in request.fixturenames:
        (tmp_path / ".cache/llmtrain").mkdir(parents=True)
        (tmp_path / ".cache/llmtrain/compiled").symlink_to(compiled_programs)


@pytest.fixture(scope="session")
def executable():
    return str(Path(sys.executable).parent / "llmtrain")


@pytest.fixture(scope="session")
def llmtrain(executable):
    """Runs the installed command in a process of its own, on CPUs and without the network."""

    def run(*arguments, code=0, **environment):
        environment = {**os.environ, "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", **environment}
        result = subprocess.run([executable, *map(str, arguments)], capture_output=True, text=True, env=environment)
        assert result.returncode == code, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def read_metrics():
    return lambda folder: [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def pytest_addoption(parser):
    parser.addoption("--fuzz-rounds", type=int, default=60, help="damaged copies to try of each data format")


@pytest.fixture
def fuzz_rounds(request):
    return request.config.getoption("--fuzz-rounds")
