"""The training loop, with its validation, checkpoints and logging."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import jax

from llmtrain.data.loader import training_batches
from llmtrain.data.packing import validation_batches
from llmtrain.presets.errors import UserError
from llmtrain.trainer.checkpoints import Checkpoints
from llmtrain.trainer.cost import flops_per_token, peak_flops
from llmtrain.trainer.metrics import Metrics, MetricsLog
from llmtrain.trainer.plan import Plan
from llmtrain.trainer.run_folder import RunFolder
from llmtrain.trainer.step import Trainer

MAX_SKIPPED_IN_A_ROW = 10


class Run:
    """A run that is open for training: new, or restored from its folder's newest checkpoint."""

    def __init__(self, plan: Plan, trainer: Trainer, folder: RunFolder, resources: ExitStack) -> None:
        config = self.config = plan.config
        self.trainer = trainer
        resources.enter_context(folder.locked())
        record = config.model_dump(mode="json"), plan.identity()
        self.changes = folder.check_resume(*record)
        if not folder.record.exists():
            folder.write_record(*record)  # marks the folder as a run before anything else is put in it

        batches = training_batches(config, plan.corpus, plan.tokenizer, trainer.host_rows, trainer.place)
        self.batches = resources.enter_context(closing(batches))
        self.validation = plan.validation and validation_batches(
            plan.validation, plan.tokenizer, config.train, trainer.host_rows
        )
        self.checkpoints = resources.enter_context(closing(Checkpoints(folder.checkpoints, config.checkpoint.keep)))
        if restored := self.checkpoints.restore(trainer.abstract_state):
            self.state, position = restored
            self.batches.set_state(position)
        else:
            self.state = trainer.new_state()
        self.step = int(self.state.step)
        folder.write_record(*record)
        self.log = resources.enter_context(closing(MetricsLog(folder, self.step)))

        peak = peak_flops(trainer.device.device_kind) if config.train.dtype == "bfloat16" else None
        flops = flops_per_token(config.model, trainer.params, config.train.seq_len)
        self.peak_tokens_per_second = peak and peak * plan.layout.devices / flops
        self.stop_signal: int | None = None
        self.data_ended = False
        self._skipped_in_a_row = 0

    def train(self, stop_at: int | None) -> Iterator[Metrics]:
        """Yields each step's metrics. However it ends, other than by a crash, its last step has a checkpoint."""
        train = self.config.train
        last_step = min(train.steps, stop_at or train.steps)
        batch = next(self.batches, None) if self.step < last_step else None
        self.data_ended = batch is None and self.step < last_step
        if batch is None:
            return
        train_step = self.trainer.compile_step()
        self._last_finish = time.perf_counter()
        in_flight, read_error, stopping = None, None, False
        with self._stop_on_signals():
            while not stopping:
                self.state, on_device = train_step(self.state, batch)
                self.step += 1
                position = self.batches.get_state()
                if in_flight:  # read one step late, so that the devices always have work queued
                    yield self._record(self._fetch(in_flight))
                in_flight = on_device
                try:
                    self.data_ended = (batch := next(self.batches, None)) is None
                except (UserError, OSError) as error:
                    read_error = error

                finished = self.step == train.steps or self.data_ended
                stopping = finished or self.step == last_step or bool(self.stop_signal or read_error)
                validate = self.validation and (finished or self.step % train.eval_every == 0)
                save = stopping or self.step % self.config.checkpoint.every == 0
                if validate or save:
                    metrics, in_flight = self._fetch(in_flight), None
                    if validate and self.validation:
                        metrics["eval_loss"] = self.trainer.validation_loss(self.state, self.validation)
                    self._record(metrics)  # before the save, so that a checkpoint never lacks its line
                    if save:
                        self.checkpoints.save(self.step, self.state, position)
                    yield metrics
        if read_error:
            raise read_error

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
        """The first Ctrl-C or SIGTERM asks for a checkpoint and a stop; a second one has its usual effect."""

        def restore_handlers() -> None:
            for number, handler in previous.items():
                signal.signal(number, handler)

        def request_stop(number: int, _frame: object) -> None:
            self.stop_signal = number
            restore_handlers()

        previous = {number: signal.signal(number, request_stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            restore_handlers()


@contextmanager
def open_run(plan: Plan, trainer: Trainer, folder: RunFolder) -> Iterator[Run]:
    """Leaving it waits for the last checkpoint to be written, then frees the folder."""
    with ExitStack() as resources:
        yield Run(plan, trainer, folder, resources)
