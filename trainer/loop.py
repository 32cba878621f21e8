"""The training loop, with its validation, checkpoints and logging."""

import signal
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from llmtrain.data.lanes import Position
from llmtrain.data.loader import Positions, training_batches
from llmtrain.data.packing import Batch
from llmtrain.data.validation import figures, sampled_batches
from llmtrain.presets.errors import Diverged, UserError
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.cluster.signals import on_stop_signals
from llmtrain.trainer.divergence import DivergenceCheck
from llmtrain.trainer.metrics import Metrics, MetricsLog, step_metrics
from llmtrain.trainer.plan.agreement import check_folder_is_shared
from llmtrain.trainer.plan.flops import flops_per_token, peak_flops
from llmtrain.trainer.runtime.library_log import logged_to
from llmtrain.trainer.runtime.profiler import Profiler
from llmtrain.trainer.start import Start, find_start
from llmtrain.trainer.step import Trainer
from llmtrain.trainer.store.checkpoints import Checkpoints
from llmtrain.trainer.store.progress import Progress
from llmtrain.trainer.store.record import Change, check_resume, read_record, write_record
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.tokenizer_copy import save_tokenizer


class _InFlight(NamedTuple):
    """A step that the devices may still be working on."""

    metrics: dict[str, Any]
    batch: Batch
    input_seconds: float


class Run:
    """A run that is open for training.

    Every host has one, and makes the same calls. The first host holds the folder and writes the logs.
    """

    def __init__(self, trainer: Trainer, folder: RunFolder, hosts: Hosts, resources: ExitStack) -> None:
        plan = trainer.plan
        config = self.config = plan.config
        self.trainer, self.folder, self.hosts = trainer, folder, hosts
        self.stop_signal: int | None = None  # as the hosts have agreed
        self._own_signal: int | None = None
        # Launchers pass on signals that their processes also get directly, so there a second one must do no harm.
        resources.enter_context(on_stop_signals(self._request_stop, once=hosts.client is None))
        self.changes: list[str] = []  # from the record's settings, or the parent's
        if hosts.is_first:
            resources.enter_context(folder.locked())
            self.changes = check_resume(folder, plan.record())
            if not folder.has_trained():
                write_record(folder, plan.record())  # marks the folder as a run before anything else is put in it
                save_tokenizer(plan, folder)
        check_folder_is_shared(folder, hosts, config.run.timeout)
        resources.enter_context(logged_to(folder.local / "logs" / f"host-{hosts.index}.log"))

        _ = trainer.stored_state, trainer.abstract_state  # traced once, before two threads want them
        self._compiler = ThreadPoolExecutor(1)
        resources.callback(self._compiler.shutdown, wait=False)
        self._compiling = self._compiler.submit(trainer.compile_step) if plan.past.step < plan.length.steps else None

        batches = training_batches(config, plan.corpus, plan.cuts, trainer.host_rows, trainer.place)
        self.batches = resources.enter_context(batches)
        self.validation = sampled_batches(plan.validation, config, trainer.host_rows) if plan.validation else []
        self._start(find_start(trainer, folder, hosts))
        self.log = None
        if hosts.is_first and not self.is_finished:
            self.log = resources.enter_context(closing(MetricsLog(folder, config, self.step)))
        # It closes before the log, which may wait for a network.
        self.checkpoints = resources.enter_context(Checkpoints(folder, config.checkpoint, hosts))
        profiler = Profiler(
            folder.tensorboard, config.run.profile_at if hosts.is_first else None, config.run.profile_steps
        )
        self.profiler = resources.enter_context(closing(profiler))

        peak = peak_flops(trainer.device.device_kind) if config.train.dtype == "bfloat16" else None
        flops = flops_per_token(config.model, trainer.params, config.train.seq_len)
        self.peak_tokens_per_second = peak and peak * plan.layout.devices / flops
        self._read_error: Exception | None = None

    def _start(self, start: Start) -> None:
        plan, (state, progress, notes) = self.trainer.plan, start
        self.state, self.notes = state, list(notes)
        self.step = self.first_step = int(jax.block_until_ready(state).step)
        if self.step != plan.past.step and plan.rates != plan.past.rates:
            raise UserError(
                "\n".join([*notes, f"The new schedule must begin at step {self.step}. Run the command again."])
            )
        self.batches.set_state(progress.lanes)
        self._first_positions = progress.lanes
        self._saved_positions = self._gather_positions(progress.lanes)
        self.tokens_seen = progress.tokens_seen
        self.divergence = DivergenceCheck(self.config.model.vocab_size or 0, progress.first_loss, progress.usual_loss)
        self.sound_step: int | None = None  # once the run has diverged, the checkpoint to go back to
        self._sound_batch: Batch | None = None
        self.data_ended = False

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
        train, checkpoint = self.config.train, self.config.checkpoint
        if self._compiling:
            self._compiling.result()  # a signal that comes meanwhile then stops the run before its first step
        if (batch := self._next_batch()) is None:
            return
        train_step = (self._compiling or self._compiler.submit(self.trainer.compile_step)).result()
        self._before_first_step()
        in_flight: _InFlight | None = None
        while batch is not None:
            previous = in_flight
            self.profiler.before_step(self.step + 1, self.state)
            self.hosts.progress += 1
            with jax.profiler.StepTraceAnnotation("step", step_num=self.step + 1):
                self.state, on_device = train_step(self.state, batch)
            in_flight = current = _InFlight(on_device, batch, self._input_seconds)
            self.step += 1
            position = self.batches.get_state()
            if previous:  # read one step late, so that the devices always have work queued
                yield self._record(self._fetch(previous), previous.batch)
            self.checkpoints.check()
            self.folder.check_held()
            batch = self._next_batch() if self.step < last_step else None

            validate = self.data_ended or self.step == train.steps or self.step % train.eval_every == 0
            periods = checkpoint.every, checkpoint.keep_every or checkpoint.every
            save = batch is None or any(self.step % period == 0 for period in periods)
            if validate or save:
                metrics, in_flight = self._fetch(current), None
                if validate and self.validation:
                    metrics |= self._validate()
                self._record(metrics, current.batch)  # before the save, so that a checkpoint never lacks its line
                if save:
                    self._save(position)
                yield metrics
        self._check_last_state(train_step, self._sound_batch or current.batch)
        self.checkpoints.wait()  # an error that is raised next would cut the other hosts' writes short

    def _before_first_step(self) -> None:
        """Only now do changed settings enter the record, so that it tells of nothing that was not trained."""
        plan = self.trainer.plan
        if self.hosts.is_first:
            save_tokenizer(plan, self.folder)
            earlier = read_record(self.folder)
            changes = [
                *(earlier.changes if earlier else ()),
                *([Change(self.step, self.changes)] if self.changes else ()),
            ]
            write_record(self.folder, plan.record()._replace(changes=tuple(changes)))
        if plan.past.handover:  # from here on, the phase does not need its parent
            self._save(self._first_positions)
            self.checkpoints.accept()
        self._last_finish = time.perf_counter()
        self.hosts.training = True

    def _check_last_state(self, train_step: Any, batch: Batch) -> None:
        """No step follows the last checkpoint to show that it is sound, so one more is taken and thrown away."""
        self.hosts.progress += 1
        _, on_device = train_step(self.state, batch)
        del self.state  # the step has used up its arrays
        metrics = step_metrics(on_device, self.config.model)
        if verdict := self.divergence.verdict(has_ended=True):
            self._diverge(verdict)
        if fault := self.divergence.fault(metrics):
            self._diverge(f"after its last update, {fault}")
        if self.divergence.is_usual(metrics):
            self.checkpoints.accept()

    def _diverge(self, verdict: str) -> NoReturn:
        self.sound_step = self.checkpoints.reject()
        if self.sound_step == self.first_step and not self.divergence.any_sound:  # the fault was in that checkpoint
            self.sound_step = max((step for step in self.folder.saved_steps() if step < self.first_step), default=None)
        raise Diverged(f"The run has diverged by step {self._recorded_step:,}: {verdict}.")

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

    def _gather_positions(self, own: Positions) -> Positions:
        told = self.hosts.gather([(row, position.to_json()) for row, position in own.items()])
        return {row: Position.from_json(position) for each in told.values() for row, position in each}

    def _save(self, own: Positions) -> None:
        self._saved_positions = self._gather_positions(own)
        progress = Progress(
            self._saved_positions, self.tokens_seen, self.divergence.first_loss, self.divergence.usual_loss
        )
        self.checkpoints.save(self.step, self.trainer.to_stored(self.state), progress.to_json())

    def _fetch(self, step: _InFlight) -> Metrics:
        metrics = step_metrics(step.metrics, self.config.model)
        self.tokens_seen += metrics["tokens"]
        now = time.perf_counter()
        seconds, self._last_finish = now - self._last_finish, now
        metrics |= {"tokens_seen": self.tokens_seen, "input_seconds": step.input_seconds, "step_seconds": seconds}
        metrics["tokens_per_second"] = metrics["tokens"] / seconds
        if self.peak_tokens_per_second:
            metrics["mfu"] = metrics["tokens_per_second"] / self.peak_tokens_per_second
        return metrics

    def _record(self, metrics: Metrics, batch: Batch) -> Metrics:
        self._recorded_step = metrics["step"]
        if self.log:
            self.log.write(metrics)
        self.divergence.add(metrics)
        if self.divergence.is_usual(metrics):
            self.checkpoints.accept()
            self._sound_batch = batch
        if verdict := self.divergence.verdict():
            self._diverge(verdict)
        return metrics


@contextmanager
def open_run(trainer: Trainer, folder: RunFolder, hosts: Hosts) -> Iterator[Run]:
    """Leaving it waits for the last checkpoint to be written, then frees the folder."""
    with ExitStack() as resources:
        yield Run(trainer, folder, hosts, resources)
    hosts.training = False
    hosts.gather()  # no host reports success while another has an error to raise
