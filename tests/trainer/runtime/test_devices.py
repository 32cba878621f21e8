"""Choosing devices again and again in one process. Each case needs a process whose devices have yet to start."""

import subprocess
import sys

import pytest
from commands import free_port, started

PRELUDE = """
import sys, jax
from llmtrain.presets.errors import UserError
from llmtrain.trainer.runtime import devices
from llmtrain.trainer.runtime.devices import local_devices, simulate_devices

def try_to_simulate(count):
    try:
        simulate_devices(count)
    except UserError as error:
        print(error)
"""


def printed_by(code):
    result = subprocess.run([sys.executable, "-c", PRELUDE + code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_devices_that_have_started_serve_as_many_or_fewer_and_refuse_more():
    first, again, refusal = printed_by("""
simulate_devices(4)
print(local_devices(4))
simulate_devices(4)
simulate_devices(2)
print(local_devices(8))
try_to_simulate(8)
""")
    assert first == again == "(4, 'cpu')"
    assert "started with only 4" in refusal and "new process" in refusal
    assert 'jax.config.update("jax_num_cpu_devices", 8) before the first JAX call' in refusal


def test_a_device_that_the_user_started_is_taken_as_it_is():
    assert printed_by("jax.numpy.ones(1)\nprint(local_devices(4))") == ["(1, 'cpu')"]


def test_the_advice_of_the_refusal_holds_when_a_smaller_job_comes_first():
    assert printed_by("""
jax.config.update("jax_num_cpu_devices", 8)
for count in (2, 8):
    simulate_devices(count)
    print(jax.device_count())
""") == ["8", "8"]


def test_an_accelerator_that_has_started_is_not_replaced_by_simulated_devices():
    (refusal,) = printed_by("""
jax.devices()
jax.default_backend = lambda: "gpu"
try_to_simulate(1)
""")
    assert "started on a GPU" in refusal and 'jax.config.update("jax_platforms", "cpu")' in refusal


def test_threads_that_start_the_devices_at_once_get_the_same_ones():
    assert printed_by("""
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(4) as threads:
    print(len(set(threads.map(local_devices, [2, 3, 4, 5]))))
""") == ["1"]


A_HOST = """
import json, numpy as np, psutil
from llmtrain.trainer.cluster.join import Address, join
platform, coordinator, index = sys.argv[1:]
hosts = join(Address(coordinator, 2, int(index)), 600)
devices.will_use_accelerator = lambda: platform != "cpu"
devices.start_platform = lambda: platform
local_devices(4)
mesh = jax.sharding.Mesh(jax.local_devices(), ("a",))
scatter = jax.shard_map(lambda x: jax.lax.psum_scatter(x, "a"), mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
is_replaced = "reduce_scatter" not in jax.jit(scatter).lower(np.ones((4, 3))).as_text()
sockets = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
print(is_replaced, [each.laddr.ip.removeprefix("::ffff:") for each in sockets])
hosts.gather()
"""


@pytest.mark.parametrize(("platform", "expected"), [("cpu", "True ['127.0.0.1']"), ("gpu", "False []")])
def test_only_a_job_on_cpus_gets_gloo_and_its_reduce_scatter_replaced(platform, expected):
    """Host 1 has no coordinator, so Gloo alone would listen there. CPUs stand in for the GPUs."""
    command = [sys.executable, "-c", PRELUDE + A_HOST, platform, f"127.0.0.1:{free_port()}"]
    with started(*(([*command, index], {}) for index in range(2))) as (first, second):
        shown, errors = second.communicate(timeout=120)
        first.communicate(timeout=120)
    assert shown.splitlines()[-1:] == [expected], errors
