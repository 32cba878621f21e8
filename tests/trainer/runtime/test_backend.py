"""Which kernels a step gets on each kind of device."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from commands import free_port, started
from helpers import arguments, sizes, trainer_for

from llmtrain.models.kernels.all_to_all import ragged_all_to_all
from llmtrain.presets.hardware import parse_topology
from llmtrain.trainer.aot.compiler import lower_for
from llmtrain.trainer.runtime.kernel_check import without_faulty

KERNELS = {
    "cuda": ["attention_output", "attention_d_queries", "attention_d_keys", "grouped_matmul_d_weights"],
    "tpu": ["splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv", "gmm"],
}
TARGETS = {"cuda": "h100:4", "tpu": "v5p:4"}


def lowered(target, *overrides):
    trainer = trainer_for("deepseek", "train.dtype=bfloat16", *sizes("stage=2 expert=2"), *overrides, devices=4)
    return lower_for(parse_topology(TARGETS[target]).chip, trainer.plan).as_text()


@pytest.mark.parametrize("target", KERNELS)
def test_an_accelerator_gets_its_kernels_by_default(target):
    program = lowered(target)
    assert [name for name in [*KERNELS[target], "stablehlo.all_to_all"] if name not in program] == []
    assert ("ragged_all_to_all" in program) == (target == "tpu")
    assert "LayoutConstraint" not in program and "ui16" not in program


@pytest.mark.parametrize("override", ["train.kernels=portable", "train.dtype=float32"])
def test_the_portable_kernels_can_be_had_on_an_accelerator(override):
    assert not re.search("triton|ragged_all_to_all", lowered("cuda", override))


LOWER_AS_A_HOST = """
import hashlib, sys
from llmtrain.presets.hardware import parse_topology
from llmtrain.trainer.cluster import join
from llmtrain.trainer.aot.compiler import lower_for
from llmtrain.trainer.runtime.devices import simulate_devices
from llmtrain.trainer.plan.plan import make_plan
from llmtrain.trainer.plan.settings import resolve_config

join.join(join.Address(sys.argv[1], 1, 0), 600)
simulate_devices(8)
plan = make_plan(resolve_config([sys.argv[3]], sys.argv[4:]), 8)
print(hashlib.sha256(lower_for(parse_topology("h100:8").chip, plan).as_text(debug_info=True).encode()).hexdigest())
"""


def test_every_process_lowers_the_same_gpu_step():
    """Sharded autotuning waits forever for a host whose program differs, as it would by the order of a set."""
    job = arguments("deepseek", *sizes("stage=2 expert=2 fsdp=2"), "data.path=synthetic")
    command = [sys.executable, "-c", LOWER_AS_A_HOST]
    hosts = [([*command, f"127.0.0.1:{free_port()}", *job], {"PYTHONHASHSEED": seed}) for seed in "12"]
    with started(*hosts) as processes:
        (first, errors), (second, _) = (process.communicate() for process in processes)
    assert first == second != "", errors


COMPILE_FOR_AN_H100 = """
import sys, jax
from llmtrain.presets.hardware import parse_topology
from llmtrain.trainer.aot.absent_devices import describe_devices
from llmtrain.trainer.runtime.devices import simulate_devices
from llmtrain.trainer.plan.plan import make_plan
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.step import Trainer

simulate_devices(1)
plan = make_plan(resolve_config([sys.argv[2]], sys.argv[3:]), 1)
trainer = Trainer(plan, describe_devices(parse_topology("h100:1"), 1))
with jax.sharding.use_abstract_mesh(trainer.compute.mesh.abstract_mesh):
    print(trainer.compile_step().as_text())
"""


@pytest.mark.parametrize("family", ["llama", "deepseek"])
def test_compiled_for_an_h100_a_step_holds_the_fused_kernels_and_no_dense_expert_product(family, gpu_compiler):
    # Sizes unlike any other, which a shared expert would have too.
    experts = ["model.moe.experts=28", "model.moe.width=352", "model.moe.shared_experts=0"] * (family == "deepseek")
    command = [sys.executable, "-c", COMPILE_FOR_AN_H100, *arguments(family, *experts)]
    program = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [name for name in KERNELS["cuda"][: 4 if experts else 3] if name not in program] == []
    products = re.findall(r"\[([\d,]+)\]\S* dot\(|\[([\d,]+)\].*__cublas", program)
    widths = {int(size) for shapes in products for size in "".join(shapes).split(",")}
    assert widths and not widths & {704, 28 * 352, 28 * 704}


def faulty_attention(right):
    def ignores_documents(q, k, v, mask, *rest):
        return right(q, k, v, mask._replace(first_key=0 * mask.first_key), *rest)

    def loses_a_gradient(q, k, *rest):
        return right(q, jax.lax.stop_gradient(k), *rest)

    def gives_one_nan(*inputs):
        return right(*inputs).at[1, 7, 0, 0].set(jnp.nan)

    def does_not_compile(*inputs):
        raise RuntimeError("Shared memory size limit exceeded\nand a long trace")

    return ignores_documents, loses_a_gradient, gives_one_nan, does_not_compile


def test_a_kernel_that_fails_the_start_up_check_gives_way_to_the_portable_one():
    trainer = trainer_for("llama", "train.dtype=bfloat16")
    portable = trainer.compute.kernels
    for kernel in faulty_attention(portable.attention):
        chosen = without_faulty(portable._replace(attention=kernel), trainer.compute, trainer.config.model)
        (note,) = chosen.notes
        assert chosen.attention is portable.attention
        assert re.fullmatch(
            r"The fused attention kernel (is off by|gives values|does not run here \(Shared .* exceeded\)).*", note
        )


def test_only_the_kernels_that_fail_are_replaced():
    trainer = trainer_for("deepseek", "train.dtype=bfloat16", *sizes("expert=2"), devices=2)
    portable = trainer.compute.kernels
    fused = portable._replace(
        attention=lambda *inputs: portable.attention(*inputs[:-1], 64),  # right, in other blocks
        experts=lambda x, experts, *rest: portable.experts(x, experts % 4, *rest),  # takes padding for a token
        all_to_all=ragged_all_to_all,  # which XLA:CPU cannot compile
    )
    chosen = without_faulty(fused, trainer.compute, trainer.config.model)
    assert chosen._replace(notes=()) == portable._replace(attention=fused.attention)
    assert len(chosen.notes) == 2
