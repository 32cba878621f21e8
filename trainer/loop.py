"""The training loop."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn

import jax

from llmtrain.data.loader import Positions
from llmtrain.data.packing import Batch
from llmtrain.presets.errors import Diverged, StopTraining
from llmtrain.trainer.metrics import DeviceMetrics, Metrics, OnStep, fetch_metrics
from llmtrain.trainer.run import Run
from llmtrain.trainer.step import TrainState
from llmtrain.trainer.store.run_reference import Checkpoint

TrainStep = Callable[[TrainState, Batch], tuple[TrainState, DeviceMetrics]]


class _Step(NamedTuple):
    """One that has been queued. The devices may still be working on it."""

    batch: Batch
    metrics: DeviceMetrics
    input_seconds: float
    positions: Positions  # of this host's lanes, after the batch


def train_steps(run: Run, stop_at: int | None, on_step: OnStep) -> None:
    """Trains to the end of the run, or to `stop_at`. Every orderly end saves the last step."""
    last_step = run.plan.length.last_step
    if stop_at:
        last_step = min(last_step, stop_at)
    if run.step >= last_step:
        return
    if run.compiling:
        run.compiling.result()  # a signal that comes meanwhile stops the run before its first step
    first_batch = run.feed.next_batch()
    if first_batch is not None:
        # A run whose data was not counted may go on past its schedule, and then nothing has been compiled yet.
        train_step = run.compiling.result() if run.compiling else run.trainer.compile_step()
        run.begin_training()
        _loop(run, train_step, first_batch, last_step, on_step)
    if run.feed.error:
        raise run.feed.error


def _loop(run: Run, train_step: TrainStep, first_batch: Batch, last_step: int, on_step: OnStep) -> None:
    batch: Batch | None = first_batch
    unreported: _Step | None = None
    while batch is not None:
        run.profiler.before_step(run.step + 1, run.state)
        step = _take_step(run, train_step, batch)
        if unreported:  # metrics are read one step late, so that the devices always have work queued
            _call_back(run, on_step, _report(run, unreported, validate=False))
        unreported = step
        run.checkpoints.raise_if_failed()
        run.folder.check_held()
        batch = run.feed.next_batch() if run.step < last_step else None

        validate = run.feed.data_ended or run.validation.is_due(run.step)
        save = batch is None or run.checkpoints.is_due(run.step)
        if validate or save:  # both wait for the step anyway
            metrics, unreported = _report(run, step, validate), None
            if save:  # after the report, so that a checkpoint never lacks its line in the log
                run.save(step.positions)
            _call_back(run, on_step, metrics)

    # On a batch that gave a usual loss, so that a bad loss is the weights' fault.
    _judge_last_state(run, train_step, run.usual_batch or step.batch)
    run.checkpoints.wait()  # an error that is raised next would cut the other hosts' writes short
    run.feed.finish()


def _take_step(run: Run, train_step: TrainStep, batch: Batch) -> _Step:
    run.hosts.progress += 1  # the hosts compare these counts to find one that is behind
    run.step += 1
    with jax.profiler.StepTraceAnnotation("step", step_num=run.step):
        run.state, metrics = train_step(run.state, batch)
    return _Step(batch, metrics, run.feed.wait_seconds, run.feed.batches.get_state())


def _report(run: Run, step: _Step, validate: bool) -> Metrics:
    """Waits for the step, logs its metrics and checks it for divergence."""
    metrics = run.meter.measure(step.metrics, step.input_seconds)
    if validate:
        metrics |= run.validation.measure(run.state)
    if run.log:
        run.log.write(metrics)
    run.divergence.add(metrics)
    # A sound step outside a loss spike vouches for the checkpoints before it, so that older ones may be deleted.
    if run.divergence.is_usual(metrics):
        run.checkpoints.accept()
        run.usual_batch = step.batch
    if verdict := run.divergence.verdict():
        _diverge(run, metrics["step"], verdict)
    return metrics


def _call_back(run: Run, on_step: OnStep, metrics: Metrics) -> None:
    """If the callback raises, the run is saved before its error goes on to the caller."""
    if run.feed.was_stopped:
        return
    try:
        on_step(metrics)
    except StopTraining:
        run.feed.stop()
    except (Exception, SystemExit) as error:  # rich raises SystemExit when the reader of its pipe has left
        run.feed.stop(error)


def _judge_last_state(run: Run, train_step: TrainStep, batch: Batch) -> None:
    """No step follows the last checkpoint to show that it is sound, so one more is taken and thrown away."""
    run.hosts.progress += 1
    _, on_device = train_step(run.state, batch)
    del run.state  # the step has used up its arrays
    metrics = fetch_metrics(on_device, run.plan.config.model)
    if verdict := run.divergence.verdict(has_ended=True):
        _diverge(run, run.step, verdict)
    if fault := run.divergence.fault(metrics):
        _diverge(run, run.step, f"after its last update, {fault}")
    if run.divergence.is_usual(metrics):
        run.checkpoints.accept()


def _diverge(run: Run, step: int, verdict: str) -> NoReturn:
    sound_step = run.checkpoints.reject()
    if sound_step == run.first_step and not run.divergence.any_sound:  # the fault was already in that checkpoint
        sound_step = max((saved for saved in run.folder.saved_steps() if saved < run.first_step), default=None)
    last_sound = None if sound_step is None else str(Checkpoint(str(run.folder.path), sound_step))
    raise Diverged(f"The run has diverged by step {step:,}: {verdict}.", last_sound)
