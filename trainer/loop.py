"""The training loop, with its validation, checkpoints and logging."""

import signal
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from llmtrain.data.loader import training_batches
from llmtrain.data.packing import Batch, validation_batches
from llmtrain.presets.errors import UserError
from llmtrain.trainer.checkpoints import Checkpoints
from llmtrain.trainer.cost import flops_per_token, peak_flops
from llmtrain.trainer.metrics import Metrics, MetricsLog
from llmtrain.trainer.run_folder import RunFolder
from llmtrain.trainer.step import Trainer

MAX_SKIPPED_IN_A_ROW = 10


class Run:
    """A run that is open for training: new, or restored from its folder's newest checkpoint."""

    def __init__(self, trainer: Trainer, folder: RunFolder, resources: ExitStack) -> None:
        plan = trainer.plan
        config = self.config = plan.config
        self.trainer = trainer
        self.stop_signal: int | None = None
        resources.enter_context(self._stop_on_signals())
        resources.enter_context(folder.locked())
        record = plan.record()
        self.changes = folder.check_resume(record)
        if not folder.record.exists():
            folder.write_record(record)  # marks the folder as a run before anything else is put in it

        batches = training_batches(config, plan.corpus, plan.tokenizer, trainer.host_rows, trainer.place)
        self.batches = resources.enter_context(closing(batches))
        self.validation = plan.validation and validation_batches(
            plan.validation, plan.tokenizer, config, trainer.host_rows
        )
        self.checkpoints = resources.enter_context(closing(Checkpoints(folder.checkpoints, config.checkpoint.keep)))
        if restored := self.checkpoints.restore(trainer.stored_state):
            stored, position = restored
            self.state = trainer.from_stored(stored)
            self.batches.set_state(position)
        else:
            self.state = trainer.new_state()
        self.step = int(self.state.step)
        folder.write_record(record)
        self.log = resources.enter_context(closing(MetricsLog(folder, self.step)))

        peak = peak_flops(trainer.device.device_kind) if config.train.dtype == "bfloat16" else None
        flops = flops_per_token(config.model, trainer.params, config.train.seq_len)
        self.peak_tokens_per_second = peak and peak * plan.layout.devices / flops
        self.data_ended = False
        self._read_error: Exception | None = None
        self._skipped_in_a_row = 0

    def train(self, stop_at: int | None) -> Generator[Metrics, None, None]:
        """Yields each step's metrics. Closing it early, like any other orderly end, saves the last step."""
        train = self.config.train
        last_step = min(train.steps, stop_at or train.steps)
        batch = self._next_batch() if self.step < last_step else None
        if batch is not None:
            train_step = self.trainer.compile_step()
        self._last_finish = time.perf_counter()
        in_flight = None
        try:
            while batch is not None:
                previous = in_flight
                self.state, in_flight = train_step(self.state, batch)
                self.step += 1
                position = self.batches.get_state()
                if previous:  # read one step late, so that the devices always have work queued
                    yield self._record(self._fetch(previous))
                batch = self._next_batch() if self.step < last_step and not self.stop_signal else None

                validate = self.data_ended or self.step == train.steps or self.step % train.eval_every == 0
                save = self.step % self.config.checkpoint.every == 0
                if validate or save or batch is None:
                    metrics, in_flight = self._fetch(in_flight), None
                    if validate and self.validation:
                        metrics["eval_loss"] = self.trainer.validation_loss(self.state, self.validation)
                    self._record(metrics)  # before the save, so that a checkpoint never lacks its line
                    # While steps are being skipped, the older checkpoints may be the only good ones.
                    if batch is None or (save and not metrics["skipped"]):
                        self._save(position)
                    yield metrics
        except GeneratorExit:
            if in_flight:
                self._record(self._fetch(in_flight))
            self._save(position)
            raise
        if self._read_error:
            raise self._read_error

    def _next_batch(self) -> Batch | None:
        try:
            batch = next(self.batches)
            if self.config.data.epochs:  # asked of every host, so that all stop at the same step
                has_tokens = any(np.asarray(shard.data).any() for shard in batch.real.addressable_shards)
                self.data_ended = not multihost_utils.process_allgather(has_tokens).any()
            return None if self.data_ended else batch
        except (UserError, OSError) as error:
            self._read_error = error  # raised once the steps so far are saved
            return None

    def _save(self, position: dict[str, Any]) -> None:
        self.checkpoints.save(self.step, self.trainer.to_stored(self.state), position)

    def _fetch(self, on_device: dict[str, jax.Array]) -> Metrics:
        metrics = {name: value.item() for name, value in jax.device_get(on_device).items()}
        now = time.perf_counter()
        seconds, self._last_finish = now - self._last_finish, now
        metrics |= {"step_seconds": seconds, "tokens_per_second": metrics["tokens"] / seconds}
        if self.peak_tokens_per_second:
            metrics["mfu"] = metrics["tokens_per_second"] / self.peak_tokens_per_second
        return {"step": metrics["step"], "loss": metrics["loss"]} | metrics

    def _record(self, metrics: Metrics) -> Metrics:
        self.log.write(metrics)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if metrics["skipped"] else 0
        if self._skipped_in_a_row == MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"The loss or gradient was not finite for {MAX_SKIPPED_IN_A_ROW} steps up to step {metrics['step']}; "
                "none of them changed the weights. Lower optimizer.learning_rate, or check the data."
            )
        return metrics

    @contextmanager
    def _stop_on_signals(self) -> Iterator[None]:
        """The first signal asks for a checkpoint and a stop; a second one has its usual effect."""

        def restore_handlers() -> None:
            for number, handler in previous.items():
                signal.signal(number, handler)

        def request_stop(number: int, _frame: object) -> None:
            self.stop_signal = number
            restore_handlers()

        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (not under_nohup)
        previous = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            restore_handlers()


@contextmanager
def open_run(trainer: Trainer, folder: RunFolder) -> Iterator[Run]:
    """Leaving it waits for the last checkpoint to be written, then frees the folder."""
    with ExitStack() as resources:
        yield Run(trainer, folder, resources)
