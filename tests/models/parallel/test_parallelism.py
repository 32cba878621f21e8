"""Each layout gives one device's numbers, and its compiled program really is sharded."""

import functools
import math
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import yaml
from helpers import RAGGED, assert_close, on_mesh, plan_for, random_weights, sizes, trainer_for

from llmtrain.presets.errors import UserError
from llmtrain.presets.rules import RELATIVES
from llmtrain.trainer.aot.program_text import KINDS, read_collectives
from llmtrain.trainer.plan.tensors import describe_activations, describe_weights
from llmtrain.trainer.runtime.backend import compiler_options
from llmtrain.trainer.runtime.devices import arrange

BATCH = jax.tree.map(lambda rows: np.concatenate([rows, rows[::-1]]), RAGGED)
JOB = "train.batch_size=16", "model.layers=4"

SERVING = """
mesh_axes: [data, attn_dp, model, expert]
data_sharding: [[data, attn_dp]]
logical_axis_rules:
  - [activation_batch, [data, attn_dp]]
  - [activation_batch_moe, [data]]
  - [heads, [model, expert]]
  - [vocab, [model, expert]]
  - [exp, expert]
  - [mlp, [attn_dp, model]]
  - [embed, []]
"""


def rule_file(rules, axes=None):
    """The override for a file of rules, each written as "name axis axis"."""
    content = {"logical_axis_rules": [[name, axes] for name, *axes in map(str.split, rules)]}
    Path("rules.yml").write_text(yaml.safe_dump(content | ({"mesh_axes": list(axes)} if axes else {})))
    return "custom_mesh_and_rule=rules.yml"


def run(trainer):
    arguments = *on_mesh(trainer, random_weights(trainer)), trainer.place(BATCH)
    compiled = jax.jit(trainer.gradients).lower(*arguments).compile(compiler_options(trainer.compute))
    grads, sums = jax.block_until_ready(compiled(*arguments))
    if trainer.placement.rearranges:
        empty = trainer.placement.block_in_slot < 0
        staged = [name for name in grads if "layers" in trainer.trained_weights[name].logical]
        assert not any(np.asarray(grads[name])[empty].any() for name in staged)
    totals = {"loss": sums.loss}
    if stats := sums.routers.get("moe_layers"):
        load = jax.jit(trainer.placement.to_stored)({"moe_layers.mlp.router.bias": stats.load})  # laid out alike
        totals |= {"balance": np.sum(stats.balance_loss), "load": load}
    return SimpleNamespace(grads=jax.jit(trainer.placement.to_stored)(grads), totals=totals, program=compiled.as_text())


@functools.cache
def one_device(family):
    return run(trainer_for(family, *JOB))


def assert_matches_one_device(family, devices, *overrides):
    trainer = trainer_for(family, *JOB, *overrides, devices=devices)
    result = run(trainer)
    assert_close(result.totals, one_device(family).totals, 1e-5)
    assert_close(result.grads, one_device(family).grads, 1e-4)
    return trainer, result.program


def collectives(trainer, program):
    """The calls in a step, by names such as all-gather/fsdp."""
    found = read_collectives(program, dict(trainer.compute.mesh.shape))
    return {f"{each.kind}/{'+'.join(each.axes)}": each.calls for each in found}


FSDP = "all-gather/fsdp reduce-scatter/fsdp"


@pytest.mark.parametrize(
    ("family", "devices", "mesh", "expected"),
    [
        ("llama", 4, "data=-1", "all-reduce/data"),
        ("deepseek", 4, "custom_mesh_and_rule=pure-fsdp", FSDP),
        ("deepseek", 4, "expert=2", f"{FSDP} all-to-all/expert"),
        ("deepseek", 4, "tensor=2", f"{FSDP} all-reduce/tensor"),
        ("llama", 8, "tensor=4", f"{FSDP} all-reduce/tensor"),  # more head shards than key heads
        ("llama", 8, "context=4", "all-gather/context reduce-scatter/context"),
        ("deepseek", 4, "custom_mesh_and_rule=2d-fsdp fsdp_transpose=2", f"{FSDP} all-gather/fsdp_transpose"),
        ("deepseek", 4, "custom_mesh_and_rule=ep-as-cp expert=2", "all-gather/expert all-to-all/expert"),
        ("deepseek", 16, "expert=2 context=2 tensor_sequence=2", "all-gather/context all-reduce/tensor_sequence"),
        ("llama", 4, "stage=2 pipeline.repeats=1 pipeline.microbatches=1", "collective-permute/stage"),
        ("llama", 4, "stage=2 context=2 train.remat=none train.scan_layers=false", "collective-permute/stage"),
        ("deepseek", 8, "stage=2 dcn_parallelism.data=2", f"{FSDP} all-reduce/data"),
        ("deepseek", 4, "stage=4 train.grad_accum=2 train.remat=full", "collective-permute/stage"),
        (
            "deepseek",
            16,
            "custom_mesh_and_rule=ds3-large-pp stage=2 expert=2 tensor=2",
            f"{FSDP} collective-permute/stage all-to-all/expert all-reduce/tensor",
        ),
        ("deepseek", 16, "custom_mesh_and_rule=serving.yml attn_dp=2 model=2 expert=2", "all-to-all/expert"),
    ],
)
def test_a_layout_matches_one_device_with_the_expected_collectives(family, devices, mesh, expected, capfd):
    Path("serving.yml").write_text(SERVING)
    trainer, program = assert_matches_one_device(family, devices, *sizes(mesh))
    assert set(expected.split()) <= set(collectives(trainer, program))
    if "expert=2" in mesh:
        assert not re.search(r"f32\[(\d+,)?8,(\d+,2,\d+|16,32|8,32)\]\S* all-gather", program), "whole experts"
        assert re.search(r"f32\[4,32,2,\d+\]", program), "a device's half of the experts"
    assert "serving" in mesh or "Involuntary" not in capfd.readouterr().err


@pytest.mark.parametrize("seed", range(3))
def test_arbitrary_rules_over_arbitrary_axes_match_one_device(seed):
    rng = np.random.default_rng(seed)
    names = sorted({*RELATIVES, *(name for names in RELATIVES.values() for name in names), "exp", "q_lora", "norm"})
    rules = [
        " ".join([name, *rng.choice(list("xyz"), rng.integers(1, 3), replace=False)])
        for name in rng.permutation(names)[:24]
    ]
    rules = [f"layers {'xyz'[seed]}"] * (seed > 0) + rules + names  # each name may fall back on being replicated
    assert_matches_one_device("deepseek", 8, rule_file(rules, "xyz"), *sizes("x=2 y=2 z=2"))


def test_a_pipeline_holds_only_its_share_of_the_batch_and_sums_replicas_once_a_step(capfd):
    job = "stage=4 data=2 model.layers=4 train.batch_size=64 pipeline.microbatches=8 train.seq_len=20"
    trainer = trainer_for("llama", *sizes(job), "train.remat=full", devices=16)
    program = trainer.compile_step().as_text()
    assert "Involuntary" not in capfd.readouterr().err
    assert max(math.prod(map(int, rows.split(","))) for rows in re.findall(r"f32\[([\d,]+),20,32\]", program)) < 64
    outside_loops = re.sub(rf" ({KINDS})\((?=.*while/body)", " copy(", program)
    in_loops = collectives(trainer, program).items() - collectives(trainer, outside_loops).items()
    assert {name.partition("/")[2] for name, _ in in_loops} == {"fsdp", "stage"}


@functools.cache
def step_memory(devices, *mesh):
    job = "model.moe.dense_layers=0 model.layers=2 model.mla=null model.width=128 model.moe.width=256 train.seq_len=256"
    return trainer_for("deepseek", *job.split(), *mesh, devices=devices).compile_step().memory_analysis()


@pytest.mark.parametrize("axis", ["fsdp", "fsdp_transpose", "stage", "expert", "tensor", "tensor_sequence", "context"])
def test_bytes_on_a_device_fall_with_each_axis(axis):
    alone, sharded = step_memory(1), step_memory(2, f"parallelism.{axis}=2")
    assert sharded.argument_size_in_bytes < 0.53 * alone.argument_size_in_bytes
    assert sharded.temp_size_in_bytes < 0.85 * alone.temp_size_in_bytes


DENSE_RULES = [
    "activation_batch fsdp expert",
    "activation_embed tensor",
    "exp expert",
    "embed fsdp expert",
    "mlp tensor",
]
MOE_RULES = {
    "embed_moe": "fsdp expert",
    "embed_no_exp_moe": "fsdp",
    "mlp_moe": "tensor",
    "activation_embed_moe": "tensor",
    "activation_batch_moe": "fsdp expert",
    "activation_batch_no_exp_moe": "fsdp",
    "activation_norm_length_moe": "",
    "activation_length_no_exp_moe": "",
}


def with_moe_rules(rules):
    override = rule_file([*DENSE_RULES, *(f"{name} {axes}" for name, axes in rules.items())])
    trainer = trainer_for("deepseek", override, *sizes("expert=2 tensor=2"), devices=8)
    return trainer, jax.jit(trainer.gradients).lower(*trainer.state_shapes[1:3], RAGGED).as_text()


def test_moe_rules_equal_to_the_dense_ones_give_the_same_program():
    assert with_moe_rules(MOE_RULES)[1] == with_moe_rules({})[1]


@pytest.mark.parametrize("name", MOE_RULES)
def test_a_moe_rule_changes_moe_tensors_and_no_others(name):
    def specs(trainer):
        tensors = describe_weights(trainer.plan, trainer.weights) + describe_activations(trainer.plan)
        return {tensor.name: tensor.spec for tensor in tensors}

    base = MOE_RULES | {"activation_embed_moe": ""} if name == "activation_norm_length_moe" else MOE_RULES
    before, program = with_moe_rules(base)
    after, changed_program = with_moe_rules(base | {name: "" if base[name] else "tensor"})
    changed = [tensor for tensor, spec in specs(after).items() if spec != specs(before)[tensor]]
    assert changed and program != changed_program
    assert all(re.match(r"moe_layers(\.mlp\.|: moe|: routed)", tensor) for tensor in changed)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (["activation_batch fsdp", "embed fdsp"], r"embed names fdsp.* dense_layers\.\S+ would be .* mean fsdp\?"),
        (["activation_batch fsdp", "embd fsdp"], r"gate_up is replicated over fsdp.*embd .* Did you mean embed\?"),
        (["embed fsdp", "exps expert"], r"moe_layers\.mlp\.gate_up is replicated over expert.* Did you mean exp\?"),
        (["activation_batch fsdp expert", "embed fsdp", "exp ep"], "over expert, because its rule for exp names ep"),
        (["activation_batch fsdp expert", "embed shard"], "its rule for embed names shard"),
        (["activation_batch fsdp", "embed fsdp", "mlp model"], "over expert, because its rule for mlp names model"),
        (["embed fsdp", "experts expert"], r"Did you mean exp\?"),
        (["embed fsdp", "mpl expert"], r"Did you mean mlp\?"),
        (["activation_bacth fsdp"], r"Did you mean activation_batch\?"),
        (["embed fsdp expert", "layers expert"], "Put the rule for layers first"),
        (["activation_batch fsdp expert", "embed fsdp", "heads tensor"], None),
        (["activation_batch fsdp", "kv_lora expert", "q_lora expert"], None),
        (["activation_batch fsdp", "q_lora fsdp"], "no rule is for embed"),
        (["mlp expert", "embed fsdp expert"], "replicated over fsdp, because another of its dimensions took"),
        (["mlp expert", "embed fsdp expert", "embed fsdp"], None),
        (["activation_batch fsdp expert"], None),
    ],
)
def test_weights_are_never_replicated_by_accident(rules, message):
    def build():
        return trainer_for("deepseek", rule_file(rules, ["fsdp", "expert"]), *sizes("fsdp=2 expert=2"), devices=4)

    if message:
        with pytest.raises(UserError, match=message):
            build()
    else:
        assert build().compute.layout.devices == 4


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ("tensor=8", r"dense_layers: queries has 4 along activation_heads/tensor"),
        ("expert=16", r"moe_layers\.mlp\.\w+ has 8 along exp/expert"),
        ("data=4 context=4 train.seq_len=20", "seq_len=20 does not divide into 8 chunks"),
        ("model.width=36", r"weight has 36 along embed_attn/fsdp, which does not divide into 16"),
    ],
)
def test_dimensions_that_do_not_divide(mesh, message):
    with pytest.raises(UserError, match=message):
        trainer_for("deepseek", "train.batch_size=16", *sizes(mesh), devices=16)


class Gpu(SimpleNamespace):
    platform, device_kind = "gpu", "NVIDIA H100"


def test_only_the_dcn_factor_of_an_axis_crosses_slices():
    layout = plan_for("mesh_axes=[fsdp, data]", "dcn_parallelism.data=2", devices=8).layout
    gpus = [Gpu(id=number, slice_index=number % 2, process_index=number) for number in range(8)]
    assert [[gpu.slice_index for gpu in row] for row in arrange(layout, gpus)] == [[0, 1]] * 4
    assert [[cpu.id // 4 for cpu in row] for row in arrange(layout, jax.devices()[:8])] == [[0, 1]] * 4
    with pytest.raises(UserError, match="multiplies to 2, but the number of slices is 1"):
        arrange(layout, [Gpu(id=number, slice_index=0, process_index=0) for number in range(8)])
