"""Decides from the steps' metrics whether a run has diverged."""

import math
from collections import deque

from llmtrain.trainer.metrics import Metrics

RECENT_STEPS, UNSOUND_LIMIT = 20, 10
LOSS_FACTOR = 2  # over the loss of guessing, or the first step's if that is higher
SPIKE_NATS = 1.0  # above the usual loss
FALL_FRACTION, RISE_FRACTION = 0.5, 0.01  # how far the usual loss moves towards a step's


class DivergenceCheck:
    """A step is *sound* if its loss and gradient are finite, and its loss is not far above that of guessing.

    A step's loss comes from the weights before its update, so only a later step can show that a state is sound.
    """

    def __init__(self, vocab_size: int, first_loss: float | None, usual_loss: float | None = None) -> None:
        self.guessing, self.first_loss = math.log(max(vocab_size, 2)), first_loss
        self.usual_loss = usual_loss
        self.skipped = 0
        self.any_sound = False
        self._recent: deque[str | None] = deque(maxlen=RECENT_STEPS)  # each step's fault

    def fault(self, metrics: Metrics) -> str | None:
        """What is wrong with the step, or None if it is sound."""
        if metrics["skipped"]:
            return "the loss or the gradient was not finite"
        limit = LOSS_FACTOR * max(self.guessing, self.first_loss or 0)
        if self.first_loss is not None and metrics["loss"] > limit:
            return f"the loss was above {limit:.1f}, where guessing gives {self.guessing:.1f}"
        return None

    def is_usual(self, metrics: Metrics) -> bool:
        """Whether a step was sound and in no spike, so that the checkpoints before it may replace older ones."""
        if self.fault(metrics) or not metrics["scored_tokens"]:  # a step that scores nothing shows nothing
            return False
        return self.usual_loss is None or metrics["loss"] <= self.usual_loss + SPIKE_NATS

    def add(self, metrics: Metrics) -> None:
        if self.first_loss is None and not metrics["skipped"] and metrics["scored_tokens"]:
            self.first_loss = metrics["loss"]
        fault = self.fault(metrics)
        self._recent.append(fault)
        self.skipped += metrics["skipped"]
        if not fault:
            self.any_sound = True
        if not fault and metrics["scored_tokens"]:
            usual = self.usual_loss or metrics["loss"]
            gap = metrics["loss"] - usual
            self.usual_loss = usual + gap * (RISE_FRACTION if gap > 0 else FALL_FRACTION)

    def verdict(self, has_ended: bool = False) -> str | None:
        """Why the run has diverged, if it has. A run that has ended is judged on the steps that it has."""
        faults = [fault for fault in self._recent if fault]
        if len(faults) >= UNSOUND_LIMIT or (has_ended and 2 * len(faults) > len(self._recent)):
            return f"in {len(faults)} of the last {len(self._recent)} steps, {faults[-1]}"
        return None
