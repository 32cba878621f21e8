"""Follows a run's steps, and words where it stands as short fields for the display to lay out."""

import math

from llmtrain.cli.output import plural
from llmtrain.cli.views.fitting import short_count, short_duration, short_loss
from llmtrain.trainer.metrics import Metrics

PACE_STEPS, ROUTER_STEPS = 200, 20  # how many steps the averages look back
LASTING_STEPS = 100
OVERLOADED = 2.0  # the busiest expert's tokens over the mean
MOSTLY_DEAD = 0.9  # the fraction of steps in which some expert gets no token


class MovingAverage:
    """The plain mean of the first `memory` values, and an exponential one after them."""

    def __init__(self, memory: int) -> None:
        self.value, self._count, self._memory = 0.0, 0, memory

    def add(self, value: float) -> None:
        if math.isfinite(value):
            self._count = min(self._count + 1, self._memory)
            self.value += (value - self.value) / self._count


class RouterHealth:
    """Judges averages, so that one uneven batch raises no alarm and one even batch ends none."""

    def __init__(self) -> None:
        self.metrics: Metrics = {}
        self._load, self._dead = MovingAverage(ROUTER_STEPS), MovingAverage(ROUTER_STEPS)
        self._imbalanced_steps = 0

    def update(self, metrics: Metrics) -> None:
        if "max_expert_load" in metrics:
            self.metrics = metrics
            self._load.add(metrics["max_expert_load"])
            self._dead.add(bool(metrics.get("dead_experts")))
            is_imbalanced = self._load.value >= OVERLOADED or self._dead.value >= MOSTLY_DEAD
            self._imbalanced_steps = self._imbalanced_steps + 1 if is_imbalanced else 0

    @property
    def has_news(self) -> bool:
        return self._imbalanced_steps == LASTING_STEPS

    def fields(self) -> list[str]:
        if not self.metrics:
            return []
        fields = [f"busiest expert {self.metrics['max_expert_load']:.2f}x{self._worst_layer('max_expert_load')}"]
        if dead := self.metrics.get("dead_experts"):
            fields.append(f"{dead:,.0f} dead{self._worst_layer('dead_experts')}")
        return fields

    def alarms(self) -> list[str]:
        if self._imbalanced_steps < LASTING_STEPS:
            return []
        return [f"! experts imbalanced for {plural(self._imbalanced_steps, 'step')}"]

    def _worst_layer(self, name: str) -> str:
        by_layer = _parts(self.metrics, name)
        return f" (layer {max(by_layer, key=by_layer.__getitem__)})" if by_layer else ""


class Status:
    def __init__(self, total: int) -> None:
        self.total = total
        self.metrics: Metrics = {}
        self.router = RouterHealth()
        self._validated: Metrics = {}
        self._steps_seen = 0
        self._forget_pace()

    def update(self, metrics: Metrics) -> None:
        self.metrics = metrics
        self.router.update(metrics)
        if self.has_validated:
            self._validated = metrics
        self._steps_seen += 1
        if self._steps_seen == 2:  # the first step also warms the devices up
            self._forget_pace()
        self._seconds.add(metrics["step_seconds"])
        self._tokens.add(metrics["tokens"])

    @property
    def has_validated(self) -> bool:
        return "eval_loss" in self.metrics

    @property
    def has_news(self) -> bool:
        """Whether this step must be printed."""
        return self.has_validated or self.metrics["skipped"] or self.router.has_news

    def step_and_loss(self) -> list[str]:
        step = self.metrics["step"]  # a run may outlast an estimate of its data
        return [f"step {step}/{max(step, self.total)}", f"loss {short_loss(self.metrics['loss'])}"]

    def progress(self) -> list[str]:
        """The rate, the tokens, the speed and the time left, short enough to share a line with the loss."""
        speed = short_count(self._speed)
        seen = self._tokens_seen()
        tokens = f"{seen}  {speed}/s" if seen else f"{speed} tokens/s"
        return [self.learning_rate(), tokens, self.time_left()]

    def learning_rate(self) -> str:
        return f"lr {self.metrics['learning_rate']:.2e}"

    def grad_norm(self) -> str:
        norm = self.metrics["grad_norm"]
        return f"grad norm {norm:.3f}" if 0.01 <= norm < 1e4 else f"grad norm {norm:.2g}"

    def tokens_and_speed(self) -> list[str]:
        return [self._tokens_seen(), f"{short_count(self._speed)} tokens/s"]

    def utilization(self) -> list[str]:
        if not self.metrics.get("mfu"):
            return []
        average_mfu = self.metrics["mfu"] * self._speed / self.metrics["tokens_per_second"]
        return [f"MFU {average_mfu:.1%}"]

    def time_left(self) -> str:
        steps_left = max(self.total - self.metrics["step"], 0)
        return f"{short_duration(steps_left * self._seconds.value)} left"

    def validation(self) -> list[str]:
        metrics = self._validated
        fields = [f"validation loss {short_loss(metrics['eval_loss'])}"]
        fields += [f"{source} {short_loss(loss)}" for source, loss in _parts(metrics, "eval_loss").items()]
        if "eval_bits_per_byte" in metrics:
            fields.append(f"{metrics['eval_bits_per_byte']:.3f} bits a byte")
        if "eval_tokens" in metrics:
            fields.append(f"on {short_count(metrics['eval_tokens'])} tokens")
        return fields

    def last_validation(self) -> list[str]:
        metrics = self._validated
        return [f"validation loss {short_loss(metrics['eval_loss'])} at step {metrics['step']}"] if metrics else []

    def alarms(self) -> list[str]:
        alarms = self.router.alarms()
        return ["! skipped: not finite", *alarms] if self.metrics["skipped"] else alarms

    @property
    def _speed(self) -> float:
        return self._tokens.value / self._seconds.value

    def _tokens_seen(self) -> str:
        return f"{short_count(self.metrics['tokens_seen'])} tokens" if "tokens_seen" in self.metrics else ""

    def _forget_pace(self) -> None:
        self._seconds, self._tokens = MovingAverage(PACE_STEPS), MovingAverage(PACE_STEPS)


def _parts(metrics: Metrics, name: str) -> dict[str, float]:
    """Such as {"3": 1.5} for "max_expert_load/3"."""
    return {key.removeprefix(f"{name}/"): value for key, value in metrics.items() if key.startswith(f"{name}/")}
