import itertools
import math

import jax
import pytest
from helpers import plan_for, sizes, trainer_for
from hypothesis import given, settings
from hypothesis import strategies as st

from llmtrain.presets.errors import UserError
from llmtrain.presets.hardware import Topology, chips
from llmtrain.trainer.aot.compile_check import check_compile
from llmtrain.trainer.aot.program_text import read_collectives
from llmtrain.trainer.plan.flops import flops_per_token
from llmtrain.trainer.plan.settings import resolve_config
from llmtrain.trainer.plan.sharding_check import check_sharding
from llmtrain.trainer.plan.without_data import plan_without_data
from llmtrain.trainer.planner.costs import device_costs
from llmtrain.trainer.planner.memory import device_work, state_bytes
from llmtrain.trainer.planner.network import LINK_SPEED, Network, sent_fraction
from llmtrain.trainer.planner.search import Planner
from llmtrain.trainer.planner.step_time import BUBBLE


def planner_for(presets, devices, settings="", chip="h100"):
    overrides = sizes(settings)
    pinned = {each.partition("=")[0] for each in overrides}
    return Planner(resolve_config(presets.split(), overrides), Topology(chip, devices), pinned)


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        ("llama", "tensor=2 data=2"),
        ("llama", "context=2 fsdp_transpose=2 model.tie_embeddings=true"),
        ("deepseek", "expert=2 tensor_sequence=2 optimizer.name=muon"),
        ("deepseek", "stage=4 expert=2"),
    ],
)
def test_the_costs_add_up_to_the_real_state_and_flops(family, mesh):
    trainer = trainer_for(family, *sizes(mesh), devices=8)
    config, plan = trainer.config, trainer.plan
    costs, work = device_costs(config, plan.layout, trainer.weights), device_work(config, plan.schedule)
    leaves = [leaf for leaf in jax.tree.leaves(trainer.state_shapes) if leaf.shape]  # all but the counters
    real = sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
    assert state_bytes(costs, work) == real

    if family == "llama":  # no device repeats another's products
        forward = sum(work[part].runs * (each.flops + each.attention_flops) for part, each in costs.items())
        assert 3 * forward * 8 / 24 == pytest.approx(flops_per_token(config.model, trainer.weights, 24))


def test_the_traffic_of_weights_is_that_of_the_compiled_step():
    trainer = trainer_for("llama", "train.grad_accum=2", devices=4)
    shares = device_costs(trainer.config, trainer.plan.layout, trainer.trained_weights)
    runs, fsdp = device_work(trainer.config, None), ("fsdp",)
    compiled = {each.kind: each for each in read_collectives(trainer.compile_step().as_text(), {"fsdp": 4})}
    scattered = sum(runs[part].runs * each.scatters["reduce-scatter", fsdp] for part, each in shares.items())
    assert compiled["reduce-scatter"].bytes_per_step == 2 * scattered * sent_fraction("reduce-scatter", 4)


def test_links_inside_and_across_nodes():
    network = Network(plan_for(*sizes("data=4 fsdp=4 tensor=4"), devices=64).layout, chips()["h100"])
    assert [network.in_a_node[axis] for axis in ("tensor", "fsdp", "data")] == [4, 2, 1]

    def price(kind, axis):
        cause, _, each_byte = network.price(kind, (axis,))
        return cause, pytest.approx(each_byte * LINK_SPEED)

    assert price("all-reduce", "tensor") == ("all-reduce over tensor inside a node", 2 * 3 / 4 / 450e9)
    assert price("all-gather", "fsdp") == ("all-gather over fsdp across nodes", 1 / 2 / (2 * 50e9))
    assert price("all-to-all", "data") == ("all-to-all over data across nodes", 3 / 4 / 50e9)


def test_the_padding_of_the_experts_exchange_is_paid_for_on_gpus():
    planner = planner_for("mixtral-8x7b", 8, "expert=8 fsdp=1 train.seq_len=4096 train.batch_size=8 train.grad_accum=1")
    (only,) = planner.rank(1)
    (seconds,) = (time for cause, time in only.seconds.items() if cause.startswith("all-to-all"))
    block_bytes = 1.25 * 4096 * 2 * 4096 * 2  # headroom x tokens x top_k x width, in bfloat16
    assert seconds == pytest.approx(32 * 5 * block_bytes * 7 / 8 / (0.8 * 450e9), abs=0.002)  # and latency


def test_more_microbatches_shrink_the_bubble():
    def bubble(count):
        job = f"stage=4 fsdp=8 train.seq_len=4096 train.batch_size=256 pipeline.repeats=1 pipeline.microbatches={count}"
        (only,) = planner_for("llama3-8b", 32, job).rank(8)
        return only.seconds[BUBBLE] / only.step_seconds

    assert 0.35 < bubble(4) < 3 / 7 and 0.06 < bubble(32) < 3 / 35


@pytest.mark.parametrize(
    ("presets", "devices", "settings"),
    [("llama3-70b", 64, "train.batch_size=16"), ("ds3-large-pp qwen3-235b-a22b", 256, "train.batch_size=512")],
)
def test_the_search_finds_the_best_of_all_meshes(presets, devices, settings):
    planner = planner_for(presets, devices, f"train.seq_len=8192 {settings}")
    powers = itertools.product(range(devices.bit_length()), repeat=len(planner.axes))
    meshes = [tuple(2**n for n in each) for each in powers if 2 ** sum(each) == devices]
    fitting = [each for each in map(planner._best_setting, meshes) if each and planner.fits(each)]
    assert planner.rank(1)[0].step_seconds <= 1.02 * min(each.step_seconds for each in fitting)


@settings(max_examples=12)
@given(
    model=st.sampled_from(["llama3-8b", "mixtral-8x7b", "deepseek3-671b"]),
    mesh=st.sampled_from(["2d-fsdp", "ds3-large-pp", "ep-as-cp", "pure-fsdp"]),
    cluster=st.sampled_from([("h100", 1), ("a100", 24), ("h200", 128), ("v5p", 256), ("b200", 512)]),
    pin=st.sampled_from(["", "train.remat=none", "train.grad_accum=2", "train.batch_size=1536"]),
)
def test_pasted_overrides_give_the_plan_that_was_estimated(model, mesh, cluster, pin):
    planner = planner_for(f"{mesh} {model}", cluster[1], f"train.seq_len=4096 {pin}", cluster[0])
    if (mesh, cluster[1]) == ("pure-fsdp", 24):
        with pytest.raises(UserError, match="does not divide into 24"):
            planner.rank(3)
        return
    for candidate in planner.rank(3):
        overrides = planner.overrides(candidate)
        assert not pin or pin in overrides
        plan = plan_without_data(resolve_config([mesh, model], ["train.seq_len=4096", *overrides]), cluster[1])
        check_sharding(plan, planner.weights)
        assert (plan.layout, plan.schedule) == (candidate.plan.layout, candidate.plan.schedule)
        assert planner.estimate(plan).peak_bytes == candidate.peak_bytes


def test_tpu_slices_are_crossed_by_the_first_axis():
    planner = planner_for("llama3-8b", 512, "train.seq_len=4096", "v6e")
    best = planner.rank(1)[0]
    assert "dcn_parallelism.data=2" in planner.overrides(best)
    assert "all-reduce over data across slices" in best.seconds


def test_the_first_choice_fits_and_is_near_the_gpu_compilers_figure(gpu_compiler):
    planner = planner_for("llama3-8b", 16, "train.seq_len=8192")
    best = planner.rank(1)[0]
    report = check_compile(best.plan.config, planner.topology)
    assert (report.backend, report.fits, list(report.estimates)) == ("gpu", True, ["flops_per_step"])
    assert best.peak_bytes == pytest.approx(report.peak_bytes_per_device, rel=0.15)
