import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from llmtrain.trainer.aot.absent_devices import has_compiler
from llmtrain.trainer.runtime.compile_cache import use_compile_cache

ROOT = Path(__file__).parents[1]

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 16)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def devices_that_compile_quickly():
    """Halves the time that this process spends compiling. The commands that tests start keep XLA's usual settings."""
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if jax.__version_info__ < (0, 11):  # later releases lack this flag
        flags += " --xla_cpu_use_fusion_emitters=false"
    gc.set_threshold(50_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", flags)
        jax.numpy.ones(2).sum()  # XLA reads its flags once. With the devices started, no test can change their number.


@pytest.fixture(scope="session")
def compiled_programs(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture(autouse=True)
def in_scratch_folder(request, tmp_path, monkeypatch, compiled_programs):
    use_compile_cache(str(compiled_programs))  # many tests compile the same step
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


@pytest.fixture(scope="session")
def oracle():
    """Calls a function of support/oracle.py, in the environment with real transformers."""
    python = Path(os.environ.get("LLMTRAIN_ORACLE", ROOT / ".venv/oracle/bin/python"))
    if not python.exists():
        pytest.skip("needs `make oracle`")
    command = [python, "-P", ROOT / "tests/support/oracle.py"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:

        def ask(name, *given):
            plain = lambda value: str(value.absolute()) if isinstance(value, Path) else value.tolist()  # noqa: E731
            print(json.dumps([name, given], default=plain), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield ask


@pytest.fixture
def gpu_compiler(monkeypatch):
    """Lets the processes that a test starts find XLA's GPU compiler."""
    folder = Path(os.environ.get("LLMTRAIN_GPU_COMPILER", ROOT / ".venv/gpu-compiler"))
    if has_compiler("gpu"):
        return
    if not folder.exists():
        pytest.skip("needs `make gpu-compiler`")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def pytest_addoption(parser):
    parser.addoption("--fuzz-rounds", type=int, default=60, help="damaged copies to try of each data format")


@pytest.fixture
def fuzz_rounds(request):
    return request.config.getoption("--fuzz-rounds")
