import numpy as np
import pytest
from helpers import trainer_for

from llmtrain.trainer.optimizer import learning_rate
from llmtrain.trainer.plan.flops import active_parameters, flops_per_token, peak_flops
from llmtrain.trainer.store.rates import RateSchedule


@pytest.mark.parametrize(
    ("schedule", "warmup", "steps", "expected"),
    [
        ("cosine", 10, 110, {1: 0.1, 10: 1, 60: 0.55, 110: 0.1}),
        ("wsd", 10, 100, {5: 0.5, 10: 1, 80: 1, 90: 0.55, 100: 0.1}),
        ("wsd", 0, 2, {1: 1, 2: 1}),
        ("cosine", 10, 4, {1: 0.1, 4: 0.4}),
    ],
)
def test_schedules(schedule, warmup, steps, expected):
    schedules = [RateSchedule(0, steps, schedule, 1.0, warmup, decay_share=0.2, final_ratio=0.1)]
    rates = {step: float(learning_rate(schedules, np.int32(step))) for step in expected}
    assert rates == pytest.approx(expected, rel=1e-5)


def test_dense_flops_equal_a_count_by_hand():
    trainer = trainer_for("llama")
    layer = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48
    scores = 4 * (8 + 8) * 12.5  # a token sees 12.5 of 24 on average
    assert flops_per_token(trainer.config.model, trainer.trained_weights, 24) == 6 * (2 * (layer + scores) + 32 * 320)


def test_moe_flops_count_only_the_chosen_experts():
    trainer = trainer_for("deepseek")
    attention = 32 * 16 + 16 * 4 * 16 + 32 * 16 + 8 * 4 * 20 + 4 * 12 * 32
    moe = 32 * 8 + (2 + 1) * 3 * 32 * 16
    matrices = 3 * attention + 3 * 32 * 48 + 2 * moe + 32 * 320
    assert flops_per_token(trainer.config.model, trainer.trained_weights, 24) == 6 * (
        matrices + 3 * 4 * (16 + 12) * 12.5
    )
    norms = 3 * (32 + 32 + 16 + 8) + 32
    assert active_parameters(trainer.trained_weights) == matrices + norms + 320 * 32


def test_peak_is_known_by_device_kind():
    kinds = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "TPU v5 lite", "TPU v5", "cpu"]
    assert [peak_flops(kind) for kind in kinds] == [989e12, 756e12, 197e12, 459e12, None]
