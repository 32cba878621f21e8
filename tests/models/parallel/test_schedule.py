import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmtrain.models.parallel.context import zigzag_order
from llmtrain.models.parallel.schedule import EMPTY, Schedule, plan_schedule
from llmtrain.presets.schema import ModelConfig, PipelineConfig


@given(st.integers(1, 70), st.integers(2, 8), st.integers(1, 20), st.integers(1, 4))
def test_every_microbatch_passes_every_layer_once_and_in_order(layers, stages, microbatches, repeats):
    schedule = Schedule("dense_layers", layers, stages, microbatches, repeats)
    slots, depth, busy = schedule.slots(), schedule.depth, 0
    held, finished = [None] * stages, {}
    for now in range(schedule.ticks):
        for stage in range(stages):
            microbatch, repeat = schedule.work_at(now - stage)
            if now >= stage and microbatch < microbatches:
                owner, passed = (microbatch, []) if stage == repeat == 0 else held[stage]
                visited = [layer for layer in slots[stage][repeat * depth :][:depth] if layer != EMPTY]
                held[stage], busy = (owner, passed + visited), busy + len(visited)
        finished[now] = held[-1]
        held = [held[-1], *held[:-1]]
    for microbatch in range(microbatches):
        assert finished[schedule.exit_tick(microbatch)] == (microbatch, list(range(layers)))
    assert schedule.idle_fraction == pytest.approx(1 - busy / (schedule.ticks * stages * depth))


def test_repeats_shrink_the_bubble_and_are_chosen_by_default():
    plain, circular = (plan_schedule(ModelConfig(layers=16), PipelineConfig(repeats=each), 4, 4) for each in (1, None))
    assert (plain.microbatches, plain.idle_fraction) == (4, pytest.approx(3 / 7))
    assert (circular.repeats, circular.idle_fraction) == (4, pytest.approx(3 / 19))


@pytest.mark.parametrize("shards", [1, 2, 3, 8])
def test_context_shards_get_equal_causal_work(shards):
    order = zigzag_order(48, shards)
    assert sorted(order) == list(range(48))
    assert len(set(order.reshape(shards, -1).sum(1))) == 1
