import io
import json
import math
import random
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from llmtrain.cli.views.curves import chart
from llmtrain.cli.views.fitting import short_count, short_duration
from llmtrain.cli.views.progress import training_display
from llmtrain.trainer.store.history import MAX_POINTS, Curve


@pytest.fixture(autouse=True)
def logs_are_read_at_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")


def screen(width=80, height=24, terminal=True, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    return Console(file=file, force_terminal=terminal, color_system=None, width=width, height=height)


def printed(console):
    return console.file.buffer.getvalue().decode()


def last_frame(console):
    """What the live panel drew after it last erased itself."""
    return re.sub(r"\x1b\[[?0-9]*\w", "", printed(console).rpartition("\x1b[2K")[2]).splitlines()


def step(number, more=None):
    """Of a job that takes 2 seconds for 4M tokens."""
    metrics = {"step": number, "loss": 2.5, "grad_norm": 0.25, "learning_rate": 3e-4, "skipped": False}
    metrics |= {"tokens": 4_000_000, "tokens_seen": 4_000_000 * number, "step_seconds": 2.0, "tokens_per_second": 2e6}
    return metrics | (more or {})


def show_training(console, steps, *arguments, **options):
    with training_display(console, *arguments, **options) as show:
        for metrics in steps:
            show(metrics)


def logged(steps, total):
    console = screen(160, terminal=False)
    show_training(console, iter(steps), 0, total)
    return printed(console).splitlines()


def router(load, dead=0):
    layers = {"max_expert_load/3": 1.0, "max_expert_load/41": load, "dead_experts/3": dead, "dead_experts/41": 0}
    return {"max_expert_load": load, "dead_experts": dead, **layers}


VALIDATED = {"eval_loss": 2.625, "eval_tokens": 1_048_576, "eval_bits_per_byte": 0.875}
VALIDATED |= {"eval_loss/[/red]web": 2.75, "eval_loss/code": 1.5}


def curve_of(values, first=1):
    curve = Curve()
    for number, value in enumerate(values, first):
        curve.add(number, value)
    return curve


def read_chart(text):
    """Each column's value as a reader would take it from the labels; infinite where it is marked as above them."""
    rows = [line.partition(" ┤") for line in reversed(text.plain.splitlines()) if "┤" in line]
    labels = [float(label) for label, _, _ in rows]
    a_row = (labels[-1] - labels[0]) / (len(rows) - 1)
    columns = zip(*(cells.ljust(len(rows[0][2])) for _, _, cells in rows), strict=True)
    heights = [math.inf if "^" in cells else sum(map(" ▁▂▃▄▅▆▇█".index, cells)) / 8 for cells in columns]
    return labels[0] + (np.array(heights) - 0.5) * a_row, a_row


def test_a_log_line_of_a_long_run_has_everything_in_80_columns():
    assert logged([step(123_456)], 500_000) == [
        "step 123456/500000  loss 2.5000  lr 3.00e-04  494B tokens  2.00M/s  8d17h left"
    ]


@pytest.mark.parametrize("width", [40, 60, 80, 200])
@pytest.mark.parametrize("live", [False, True])
def test_nothing_is_cut_off_at_any_width(monkeypatch, width, live):
    monkeypatch.setenv("COLUMNS", str(width))
    console = screen(width, terminal=live)
    steps = [step(9_999_999), step(10_000_000, {"mfu": 0.412, **router(1.5, dead=2), **VALIDATED})]
    show_training(console, iter(steps), 9_999_998, 10_001_800)
    shown = re.sub(r"\x1b\[[?0-9]*\w", "", printed(console))
    assert max(map(len, shown.splitlines())) <= width
    fields = ["step 10000000/10001800  loss 2.5000", "lr 3.00e-04", "40.0T tokens", "2.00M", "1h00m left", "MFU 41.2%"]
    fields += ["grad norm 0.250", "validation loss 2.6250", "[/red]web 2.7500", "0.875 bits a byte", "on 1.05M tokens"]
    fields += ["busiest expert 1.50x (layer 41)", "2 dead (layer 3)"]
    assert [field for field in fields if field not in shown] == []


@pytest.mark.parametrize("height", [8, 15, 24])
def test_the_panel_fits_the_screen_and_keeps_the_last_validation(height):
    console = screen(height=height)
    show_training(console, (step(n, router(1.2) | (VALIDATED if n == 5 else {})) for n in range(1, 10)), 0, 9)
    frame = last_frame(console)
    assert len(frame) < height
    assert "validation loss 2.6250 at step 5" in frame


def test_a_slow_first_step_does_not_lengthen_the_time_left():
    assert logged([step(1, {"step_seconds": 500.0}), step(2), step(3)], 33)[-1].endswith("2.00M/s  1m00s left")


def test_only_a_lasting_imbalance_raises_an_alarm():
    def alarms(loads, dead=0):
        lines = logged((step(number, router(load, dead)) for number, load in enumerate(loads, 1)), 1000)
        return [line for line in lines if "imbalanced" in line]

    assert not alarms([4.0] * 30 + [1.2, 1.2, 1.2, 2.5] * 100)
    lasting = alarms([3.0, 3.0, 1.9] * 100)
    assert (lasting[0], lasting[-1]) == ("  ! experts imbalanced for 100 steps", "  ! experts imbalanced for 300 steps")
    assert alarms([1.5] * 150, dead=1)


def test_a_skipped_step_and_the_last_one_before_an_error_are_printed():
    def failing():
        yield from (step(1), step(2, {"loss": math.nan, "grad_norm": math.inf, "skipped": True}), step(3))
        raise OSError

    console = screen(terminal=False)
    with pytest.raises(OSError):
        show_training(console, failing(), 0, 9)
    assert re.search(r"step 2/9  loss nan.*\n.*skipped: not finite\nstep 3/9", printed(console))


def test_the_live_curve_begins_with_the_steps_before_a_resume():
    Path("metrics.jsonl").write_text("".join(json.dumps(step(number)) + "\n" for number in range(1, 101)))
    console = screen()
    show_training(console, iter([step(101)]), 100, 200, earlier=Path("metrics.jsonl"))
    assert ["step", "1", "51", "101"] in [line.split() for line in last_frame(console)]


@pytest.mark.parametrize("steps", [300, 50_000])
@pytest.mark.parametrize("spike", [1, 30, 1e30])
def test_the_tail_is_readable_after_high_first_losses_and_a_spike(steps, spike):
    def loss_at(share):
        return 2 + 9 * np.exp(-60 * share) + 0.5 * (1 - share)

    losses = loss_at(np.linspace(0, 1, steps))
    losses[steps * 6 // 10] *= spike
    values, a_row = read_chart(chart(screen(), "Loss", {"": curve_of(losses.tolist())}, 8))
    expected, tail = loss_at(np.linspace(0, 1, len(values))), slice(len(values) * 2 // 3, None)
    assert values[0] == math.inf
    assert np.abs(values[tail] - expected[tail]).max() < a_row / 4
    assert np.ptp(values[tail]) > 1.5 * a_row  # on a scale from 2 to 11, the last third would span an eighth of a row


@given(
    st.lists(st.floats(0, 2.0**127, width=32) | st.just(math.nan), max_size=100), st.integers(10, 200), st.booleans()
)
def test_any_losses_can_be_drawn(losses, width, ascii_only):
    console = screen(width, encoding="ascii" if ascii_only else "utf-8")
    text = chart(console, "Loss", {"": curve_of(losses)}, 5).plain
    assert bool(text) == any(map(math.isfinite, losses))
    assert max(map(len, text.splitlines()), default=0) <= max(width, 20)
    assert text.isascii() or not ascii_only


def test_a_curve_stays_small_and_keeps_its_means():
    generator = random.Random(0)
    values = np.array([generator.random() for _ in range(100_000)])
    points = curve_of(values.tolist(), first=7_000_001).points()
    assert MAX_POINTS // 2 <= len(points) <= MAX_POINTS
    stretches = np.split(values, np.cumsum([point.weight for point in points])[:-1])
    assert [point.value for point in points] == pytest.approx([stretch.mean() for stretch in stretches])


def test_short_numbers_round_into_the_next_unit():
    counts = {0.25: "0.25", 512: "512", 999.6: "1.00k", 65_536: "65.5k", 999_999: "1.00M", 1.48e13: "14.8T"}
    assert {count: short_count(count) for count in counts} == counts
    durations = {0: "0s", 59.6: "1m00s", 3725: "1h02m", 277_200: "3d05h"}
    assert {seconds: short_duration(seconds) for seconds in durations} == durations
