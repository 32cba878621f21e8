"""The training loop, with its validation, checkpoints and logging."""

import math
import signal
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import jax
import numpy as np

from llmtrain.data.lanes import Position
from llmtrain.data.loader import Positions, training_batches
from llmtrain.data.packing import Batch
from llmtrain.data.validation import figures, sampled_batches
from llmtrain.presets.errors import UserError
from llmtrain.trainer.agreement import check_folder_is_shared
from llmtrain.trainer.checkpoints import Checkpoints, restore
from llmtrain.trainer.cost import flops_per_token, peak_flops
from llmtrain.trainer.hosts import Hosts
from llmtrain.trainer.metrics import Metrics, MetricsLog
from llmtrain.trainer.migrations import FORMAT_VERSION, upgrade_position
from llmtrain.trainer.profiler import Profiler
from llmtrain.trainer.record import check_resume, write_record
from llmtrain.trainer.run_folder import RunFolder
from llmtrain.trainer.saved_tokenizer import save_tokenizer
from llmtrain.trainer.signals import on_stop_signals
from llmtrain.trainer.step import Trainer

MAX_SKIPPED_IN_A_ROW = 10


class Run:
    """A run that is open for training: new, or restored from its folder's newest checkpoint.

    Every host has one, and makes the same calls. The first host holds the folder and writes the logs.
    """

    def __init__(self, trainer: Trainer, folder: RunFolder, hosts: Hosts, resources: ExitStack) -> None:
        plan = trainer.plan
        config = self.config = plan.config
        self.trainer, self.hosts = trainer, hosts
        self.stop_signal: int | None = None  # as the hosts have agreed
        self._own_signal: int | None = None
        # Launchers pass on signals that their processes also get directly, so there a second one must do no harm.
        resources.enter_context(on_stop_signals(self._request_stop, once=hosts.client is None))
        record = plan.record()
        self.notes: list[str] = []
        if hosts.is_first:
            resources.enter_context(folder.locked())
            self.notes += [f"Changed {change}" for change in check_resume(folder, record)]
            if not folder.record.exists():
                write_record(folder, record)  # marks the folder as a run before anything else is put in it
        check_folder_is_shared(folder, hosts, config.run.timeout)

        stored_state, _ = trainer.stored_state, trainer.abstract_state  # traced once, before two threads want them
        self._compiler = ThreadPoolExecutor(1)
        resources.callback(self._compiler.shutdown, wait=False)
        has_steps_left = max(folder.saved_steps(), default=0) < plan.length.steps
        self._compiling = self._compiler.submit(trainer.compile_step) if has_steps_left else None

        batches = training_batches(config, plan.corpus, plan.cuts, trainer.host_rows, trainer.place)
        self.batches = resources.enter_context(batches)
        self.validation = sampled_batches(plan.validation, config, trainer.host_rows) if plan.validation else []
        self._saved_positions: Positions = {}  # of all lanes, at the newest checkpoint
        if restored := restore(folder, stored_state, hosts):
            self.state = trainer.from_stored(restored.state)
            self._go_to(restored.position)
            self.notes += restored.notes
        else:
            self.state = trainer.new_state()
        self.step = int(jax.block_until_ready(self.state).step)
        self.checkpoints = Checkpoints(folder, config.checkpoint.keep)
        self.log = None
        if hosts.is_first:
            write_record(folder, record)
            save_tokenizer(plan, folder)
            self.log = resources.enter_context(closing(MetricsLog(folder, config, self.step)))
        resources.callback(self.checkpoints.close)  # before the log's, which may wait for a network
        profiler = Profiler(
            folder.tensorboard, config.run.profile_at if hosts.is_first else None, config.run.profile_steps
        )
        self.profiler = resources.enter_context(closing(profiler))

        peak = peak_flops(trainer.device.device_kind) if config.train.dtype == "bfloat16" else None
        flops = flops_per_token(config.model, trainer.params, config.train.seq_len)
        self.peak_tokens_per_second = peak and peak * plan.layout.devices / flops
        self.data_ended = False
        self._read_error: Exception | None = None
        self._skipped_in_a_row = 0

    def train(self, stop_at: int | None) -> Generator[Metrics, None, None]:
        """Yields each step's metrics. Closing it early, like any other orderly end, saves the last step."""
        last_step = self.trainer.plan.length.last_step
        last_step = min(last_step, stop_at or last_step)
        if self.step >= last_step:
            return
        steps = self._steps(last_step)
        try:
            for metrics in steps:  # noqa: UP028, as `yield from` would close the steps too
                yield metrics
        except GeneratorExit:
            self._request_stop(signal.SIGPIPE)
            deque(steps, maxlen=0)
            raise
        if self._read_error:
            raise self._read_error

    @property
    def is_finished(self) -> bool:
        return self.data_ended or self.step >= self.trainer.plan.length.last_step

    @property
    def trained_tokens(self) -> list[int]:
        """Of each source, up to the newest checkpoint."""
        sources, lanes = range(len(self.trainer.plan.cuts)), self._saved_positions.values()
        return [sum(lane.sources[source].trained for lane in lanes) for source in sources]

    def _steps(self, last_step: int) -> Iterator[Metrics]:
        train = self.config.train
        if self._compiling:
            self._compiling.result()  # a signal that comes meanwhile then stops the run before its first step
        if (batch := self._next_batch()) is None:
            return
        in_flight: Any = None
        train_step = (self._compiling or self._compiler.submit(self.trainer.compile_step)).result()
        self._last_finish = time.perf_counter()
        self.hosts.training = True
        while batch is not None:
            previous = in_flight
            self.profiler.before_step(self.step + 1, self.state)
            self.hosts.progress += 1
            with jax.profiler.StepTraceAnnotation("step", step_num=self.step + 1):
                self.state, in_flight = train_step(self.state, batch)
            in_flight["input_seconds"] = np.float64(self._input_seconds)
            self.step += 1
            position = self.batches.get_state()
            if previous:  # read one step late, so that the devices always have work queued
                yield self._record(self._fetch(previous))
            self.checkpoints.check()
            batch = self._next_batch() if self.step < last_step else None

            validate = self.data_ended or self.step == train.steps or self.step % train.eval_every == 0
            save = self.step % self.config.checkpoint.every == 0
            if validate or save or batch is None:
                metrics, in_flight = self._fetch(in_flight), None
                if validate and self.validation:
                    metrics |= self._validate()
                self._record(metrics)  # before the save, so that a checkpoint never lacks its line
                # While steps are being skipped, the older checkpoints may be the only good ones.
                if batch is None or (save and not metrics["skipped"]):
                    self._save(position)
                yield metrics

    def _request_stop(self, number: int) -> None:
        self._own_signal = self._own_signal or number

    def _next_batch(self) -> Batch | None:
        """None on every host or on none. They agree while the devices are busy with the step before."""
        news: dict[str, int] = {}
        try:
            asked = time.perf_counter()
            batch = next(self.batches)
            self._input_seconds = time.perf_counter() - asked
            shards = batch.real.addressable_shards
            if self.config.data.epochs and not any(np.asarray(shard.data).any() for shard in shards):
                news["empty"] = True
        except (UserError, OSError) as error:
            self._read_error, news["error"] = error, True  # raised once the steps so far are saved
        if self._own_signal:
            news["signal"] = self._own_signal
        told = self.hosts.gather(news or None).values()
        self.stop_signal = next((each["signal"] for each in told if "signal" in each), None)
        self.data_ended = sum("empty" in each for each in told) == self.hosts.count
        return None if self.stop_signal or self.data_ended or any("error" in each for each in told) else batch

    def _validate(self) -> Metrics:
        corpus = self.trainer.plan.validation
        assert corpus
        self.hosts.training = False  # the first batch may compile
        losses = [self.trainer.validation_loss(self.state, self._watched(batches)) for batches in self.validation]
        metrics = {
            f"eval_{name}": value for name, value in figures(corpus, losses)._asdict().items() if value is not None
        }
        if len(losses) > 1:
            metrics |= {
                f"eval_loss/{source.name}": loss.mean for source, loss in zip(corpus.sources, losses, strict=True)
            }
        return metrics

    def _watched(self, batches: list[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            self.hosts.progress += 1
            self.hosts.training = True

    def _go_to(self, stored: dict[str, Any]) -> None:
        plan = self.trainer.plan
        own = {
            row: upgrade_position(stored, row, self.config, plan.corpus, plan.cuts, plan.version_1_files)
            for row in self.trainer.host_rows
        }
        self.batches.set_state(own)
        self._saved_positions = self._gather_positions(own)

    def _gather_positions(self, own: Positions) -> Positions:
        told = self.hosts.gather([(row, position.to_json()) for row, position in own.items()])
        return {row: Position.from_json(position) for each in told.values() for row, position in each}

    def _save(self, own: Positions) -> None:
        self._saved_positions = self._gather_positions(own)
        lanes = {str(row): position.to_json() for row, position in self._saved_positions.items()}
        stored = {"format_version": FORMAT_VERSION, "lanes": lanes}
        self.checkpoints.save(self.step, self.trainer.to_stored(self.state), stored)

    def _fetch(self, on_device: dict[str, jax.Array]) -> Metrics:
        metrics = {name: value.item() for name, value in jax.device_get(on_device).items()}
        if not metrics["scored_tokens"]:
            metrics["loss"] = math.nan  # a mean of nothing, which 0 would misreport
        now = time.perf_counter()
        seconds, self._last_finish = now - self._last_finish, now
        metrics |= {"step_seconds": seconds, "tokens_per_second": metrics["tokens"] / seconds}
        if self.peak_tokens_per_second:
            metrics["mfu"] = metrics["tokens_per_second"] / self.peak_tokens_per_second
        return {"step": metrics["step"], "loss": metrics["loss"]} | metrics

    def _record(self, metrics: Metrics) -> Metrics:
        if self.log:
            self.log.write(metrics)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if metrics["skipped"] else 0
        if self._skipped_in_a_row == MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"The loss or gradient was not finite for {MAX_SKIPPED_IN_A_ROW} steps up to step {metrics['step']}; "
                "none of them changed the weights. Lower optimizer.learning_rate, or check the data."
            )
        return metrics


@contextmanager
def open_run(trainer: Trainer, folder: RunFolder, hosts: Hosts) -> Iterator[Run]:
    """Leaving it waits for the last checkpoint to be written, then frees the folder."""
    with ExitStack() as resources:
        yield Run(trainer, folder, hosts, resources)
    hosts.training = False
    hosts.gather()  # no host reports success while another has an error to raise
