"""Opens a run for training: takes its folder, restores its state, and sets up what hangs on the loop."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import jax

from llmtrain.data.lanes import Position
from llmtrain.data.loader import Positions, training_batches
from llmtrain.data.packing import Batch
from llmtrain.presets.errors import UserError
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.cluster.signals import on_stop_signals
from llmtrain.trainer.divergence import DivergenceCheck
from llmtrain.trainer.feed import Feed
from llmtrain.trainer.metrics import Meter
from llmtrain.trainer.plan.agreement import check_folder_is_shared
from llmtrain.trainer.plan.flops import peak_tokens_per_second
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.runtime.library_log import logged_to
from llmtrain.trainer.runtime.profiler import Profiler
from llmtrain.trainer.start import find_start
from llmtrain.trainer.step import Trainer, TrainState
from llmtrain.trainer.store.checkpoints import Checkpoints
from llmtrain.trainer.store.metrics_log import MetricsLog
from llmtrain.trainer.store.progress import Progress
from llmtrain.trainer.store.record import SettingsChange, check_resume, read_record, write_record
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.tokenizer_copy import save_tokenizer
from llmtrain.trainer.validation import Validation


@dataclass
class Run:
    """Every host has one, and makes the same calls. The first host holds the folder and writes the logs."""

    trainer: Trainer
    folder: RunFolder
    hosts: Hosts
    compiling: Future[jax.stages.Compiled] | None  # the training step, if the schedule has steps left
    feed: Feed
    meter: Meter
    divergence: DivergenceCheck
    validation: Validation
    checkpoints: Checkpoints
    profiler: Profiler
    log: MetricsLog | None
    changes: list[str]  # how the settings differ from the record's, or from the parent's
    notes: list[str]  # on damaged checkpoints that were passed over
    first_step: int  # how many steps were finished when the run was opened
    first_positions: Positions  # of this host's lanes
    # These advance with training.
    state: TrainState
    step: int
    saved_positions: Positions  # of all hosts' lanes, at the newest checkpoint
    usual_batch: Batch | None = None  # the last one with a usual loss

    @property
    def plan(self) -> Plan:
        return self.trainer.plan

    @property
    def is_finished(self) -> bool:
        return self.feed.data_ended or self.step >= self.plan.length.last_step

    @property
    def has_checkpoint(self) -> bool:
        """A phase stands at its parent's step before it has one of its own."""
        return self.step > self.first_step or (self.step > 0 and not self.plan.past.handover)

    @property
    def trained_tokens(self) -> list[int]:
        """Of each source, up to the newest checkpoint."""
        sources, lanes = range(len(self.plan.cuts)), self.saved_positions.values()
        return [sum(lane.sources[source].trained for lane in lanes) for source in sources]

    def begin_training(self) -> None:
        """Only now do changed settings enter the record, so that it tells of nothing that was not trained."""
        if self.hosts.is_first:
            save_tokenizer(self.plan.tokenizer_files, self.folder)
            record = read_record(self.folder)
            changes = record.changes if record else ()
            if self.changes:
                changes += (SettingsChange(self.step, self.changes),)
            write_record(self.folder, self.plan.record()._replace(changes=changes))
        if self.plan.past.handover:  # with a checkpoint of its own, a phase does not need its parent
            self.save(self.first_positions)
            self.checkpoints.accept()
        self.meter.start()
        self.hosts.training = True

    def save(self, own_positions: Positions) -> None:
        self.saved_positions = _gather_positions(own_positions, self.hosts)
        divergence = self.divergence
        progress = Progress(self.saved_positions, self.meter.tokens_seen, divergence.first_loss, divergence.usual_loss)
        self.checkpoints.save(self.step, self.trainer.to_stored(self.state), progress.to_json())


@contextmanager
def open_run(trainer: Trainer, folder: RunFolder, hosts: Hosts, quiet_libraries: bool = False) -> Iterator[Run]:
    """Leaving it waits for the last checkpoint to be written, and then frees the folder.

    With `quiet_libraries`, their warnings go only to the run's log, and are not printed.
    """
    with ExitStack() as resources:
        yield _open(trainer, folder, hosts, quiet_libraries, resources)
    hosts.training = False
    hosts.gather()  # no host reports success while another has an error to raise


def _open(trainer: Trainer, folder: RunFolder, hosts: Hosts, quiet_libraries: bool, resources: ExitStack) -> Run:
    """`resources` closes what is opened here in the reverse order."""
    plan, config, keep = trainer.plan, trainer.config, resources.enter_context
    feed = Feed(hosts, has_epochs=bool(config.data.epochs))
    # Launchers pass on signals that their processes also get directly, so there a second one must do no harm.
    keep(on_stop_signals(feed.stop_for_signal, once=hosts.client is None))
    changes = _take_folder(plan, folder, resources) if hosts.is_first else []
    check_folder_is_shared(folder, hosts, config.run.timeout)
    keep(logged_to(folder.local / "logs" / f"host-{hosts.index}.log", and_not_printed=quiet_libraries))

    # The step compiles in the background while the state is read.
    compiling = _start_compiling(trainer, resources) if plan.past.step < plan.length.steps else None
    feed.batches = keep(training_batches(config, plan.corpus, plan.cuts, trainer.host_rows, trainer.place))
    validation = Validation(trainer, hosts)
    state, progress, notes = find_start(trainer, folder, hosts)
    step = int(jax.block_until_ready(state).step)
    fell_back = step != plan.past.step  # to an older checkpoint, as the newest was damaged
    has_new_schedule = plan.rates != plan.past.rates
    if fell_back and has_new_schedule:
        raise UserError("\n".join([*notes, f"The new schedule must begin at step {step}. Run the command again."]))
    feed.batches.set_state(progress.lanes)
    saved_positions = _gather_positions(progress.lanes, hosts)

    # The log is opened first, so that the checkpoints close first. Closing the log may wait for a network.
    has_log = hosts.is_first and step < plan.length.last_step
    log = keep(closing(MetricsLog(folder, config, step))) if has_log else None
    checkpoints = keep(Checkpoints(folder, config.checkpoint, hosts))
    profile_at = config.run.profile_at if hosts.is_first else None
    peak_speed = peak_tokens_per_second(config, trainer.weights, trainer.device.device_kind, plan.layout.devices)
    return Run(
        trainer=trainer,
        folder=folder,
        hosts=hosts,
        compiling=compiling,
        feed=feed,
        meter=Meter(config.model, progress.tokens_seen, peak_speed),
        divergence=DivergenceCheck(config.model.vocab_size or 0, progress.first_loss, progress.usual_loss),
        validation=validation,
        checkpoints=checkpoints,
        profiler=keep(closing(Profiler(folder.tensorboard, profile_at, config.run.profile_steps))),
        log=log,
        changes=changes,
        notes=list(notes),
        first_step=step,
        first_positions=progress.lanes,
        state=state,
        step=step,
        saved_positions=saved_positions,
    )


def _take_folder(plan: Plan, folder: RunFolder, resources: ExitStack) -> list[str]:
    """Locks the folder, and refuses one that holds another run. Returns the settings that have changed."""
    resources.enter_context(folder.locked())
    changes = check_resume(folder, plan.record())
    if not folder.has_trained():
        write_record(folder, plan.record())  # marks the folder as a run before anything else is put in it
        save_tokenizer(plan.tokenizer_files, folder)
    return changes


def _start_compiling(trainer: Trainer, resources: ExitStack) -> Future[jax.stages.Compiled]:
    _ = trainer.stored_shapes, trainer.state_shapes  # traced now, or both threads would trace them
    compiler = ThreadPoolExecutor(1)
    resources.callback(compiler.shutdown, wait=False)
    return compiler.submit(trainer.compile_step)


def _gather_positions(own: Positions, hosts: Hosts) -> Positions:
    told = hosts.gather([(row, position.to_json()) for row, position in own.items()])
    return {row: Position.from_json(position) for each in told.values() for row, position in each}
