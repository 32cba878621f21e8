import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import train

from llmtrain.trainer.optimizer import learning_rate
from llmtrain.trainer.store.rates import RateSchedule, continued

COSINE = RateSchedule(0, 1000, "cosine", 1.0, warmup_steps=100, decay_share=0.2, final_ratio=0.1)
WSD = COSINE._replace(shape="wsd")


def rates(*schedules):
    """By step, from 0 to the last."""
    return np.asarray(learning_rate(schedules, jnp.arange(5001)))[: schedules[-1].steps + 1]  # one shape compiles once


@given(
    st.sampled_from([COSINE, WSD, WSD._replace(final_ratio=0.0), COSINE._replace(warmup_steps=0)]),
    st.integers(100, 1000),
    st.integers(200, 3000),
    st.sampled_from([{}, {"shape": "wsd"}, {"shape": "cosine"}, {"final_ratio": 0.0}, {"peak": 1.5}]),
)
def test_a_changed_schedule_goes_on_from_the_rate_reached_and_ends_on_its_floor(first, step, more_steps, changes):
    second = first._replace(after_step=step, steps=step + more_steps, **changes)
    both = rates(first, second)
    np.testing.assert_array_equal(both[: step + 1], rates(first)[: step + 1])
    assert np.abs(np.diff(both[step:])).max() < 0.03  # of the first peak
    assert both[-1] == pytest.approx(second.peak * second.final_ratio, abs=1e-6)
    assert 0 <= both.min() <= both.max() <= second.peak * (1 + 1e-6)


def test_a_cooldown_is_a_straight_line_from_the_stable_rate():
    cooldown = WSD._replace(after_step=500, steps=550, final_ratio=0.0)
    np.testing.assert_allclose(rates(WSD, cooldown)[500:], np.linspace(1, 0, 51), atol=1e-5)


def test_a_longer_stable_phase_and_a_lower_peak_are_the_plain_schedules():
    for first, changes in [(WSD, {"steps": 5000}), (COSINE, {"peak": 0.25}), (WSD._replace(peak=1e30), {"peak": 1.0})]:
        plain = first._replace(**changes)
        np.testing.assert_allclose(rates(first, plain._replace(after_step=600))[601:], rates(plain)[601:], rtol=1e-4)


def test_a_peak_that_is_lowered_to_the_rate_reached_goes_on_from_it():
    onwards = WSD._replace(after_step=1000, steps=3000, peak=0.1)
    np.testing.assert_allclose(rates(COSINE, onwards)[1000:2400], 0.1, rtol=1e-5)


def test_unchanged_settings_repeat_the_rates_from_any_older_checkpoint():
    longer = COSINE._replace(after_step=800, steps=2000)
    history = continued([COSINE], longer)
    assert history == (COSINE, longer) == continued(history, longer._replace(after_step=300))
    assert continued(history, COSINE._replace(after_step=800)) == (COSINE,)
    assert continued(history, WSD._replace(after_step=300)) == (COSINE, WSD._replace(after_step=300))


def test_the_rate_is_smooth_through_resumes_with_more_and_fewer_steps():
    steps = train("train.steps=30") + train("train.steps=200", stop_at=60) + train("train.steps=90", stop_at=75)
    steps += train("train.steps=90")
    logged = np.array([metrics["learning_rate"] for metrics in steps[3:]])
    assert np.abs(np.log(logged[1:] / logged[:-1])).max() < np.log(1.25)
    assert logged[56] > 2 * logged[26] and logged[-1] == pytest.approx(0.1 * logged.max(), rel=0.01)
