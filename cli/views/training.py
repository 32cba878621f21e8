"""What `train` shows, from its plan to its last line."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

from llmtrain.cli.output import make_console, plural, say
from llmtrain.cli.train_command import TrainCommand
from llmtrain.cli.views.data import print_data_briefly
from llmtrain.cli.views.job import print_job
from llmtrain.cli.views.mesh import print_mesh_briefly
from llmtrain.cli.views.observer import TerminalObserver
from llmtrain.cli.views.run import print_end, print_start
from llmtrain.data.index import Indexing
from llmtrain.presets.errors import Diverged, UserError
from llmtrain.presets.layout import DeviceCountError
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.cluster.launcher import move_output_to, tell_launcher
from llmtrain.trainer.metrics import Metrics, OnStep
from llmtrain.trainer.plan.plan import Plan, default_rate
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import Checkpoint

if TYPE_CHECKING:
    from llmtrain.trainer.run import Run
    from llmtrain.trainer.step import Trainer


class TrainingObserver(TerminalObserver):
    """A host that was `launched` by the local launcher prints into its own log."""

    def __init__(self, command: TrainCommand, launched: bool) -> None:
        super().__init__(stderr=False)
        self.command, self.launched = command, launched

    def joined(self, hosts: Hosts) -> None:
        super().joined(hosts)
        self.console.quiet = not (hosts.is_first or self.launched)

    @contextmanager
    def planning(self, hosts: Hosts) -> Iterator[Indexing]:
        try:
            with super().planning(hosts) as indexing:
                yield indexing
        except DeviceCountError as error:
            here = self.command.with_settings(*error.fitting)
            simulated = replace(self.command, devices=math.lcm(error.fewest, self.command.hosts or hosts.count))
            raise UserError(f"{error}\nOn these devices:\n  {here}\nSimulated, as it is:\n  {simulated}") from None

    def planned(self, plan: Plan, device_kind: str | None) -> None:
        noun = f"{device_kind} device" if device_kind else "device"
        print_mesh_briefly(self.console, plan, plural(plan.layout.devices, noun))
        print_data_briefly(self.console, plan)

    def built(self, trainer: "Trainer") -> None:
        print_job(self.console, trainer)

    @contextmanager
    def training(self, run: "Run") -> Iterator[OnStep]:
        from llmtrain.cli.views.progress import step_lines, training_display  # slow to import, and a dry run needs none

        console, plan, hosts = self.console, run.plan, run.hosts
        if self.launched:
            move_output_to(run.folder.local / "logs" / f"host-{hosts.index}.log", display=hosts.is_first)
        print_start(console, run)
        if not plan.config.run.dir or (self.launched and not run.step):
            say(console, self._resume_advice(run))
        if not plan.validation:
            say(console, "Set data.eval_path to get a validation loss.", "dim")

        try:
            with ExitStack() as stack:
                total = plan.length.steps
                displays = [stack.enter_context(training_display(console, run.step, total, run.folder.metrics))]
                if self.launched and hosts.is_first:  # its standard error is its log
                    displays.insert(0, stack.enter_context(step_lines(make_console(stderr=True), total)))

                def show(metrics: Metrics) -> None:
                    for display in displays:
                        display(metrics)

                yield show
        except Diverged as error:
            raise Diverged(f"{error}\n{self._rollback_advice(run, error.checkpoint)}", error.checkpoint) from None

    def trained(self, run: "Run") -> None:
        print_end(self.console, run, self._resume_advice(run))

    def crashed(self, error: BaseException, may_be_echo: bool) -> None:
        super().crashed(error, may_be_echo and not self.launched)  # a log has room for every traceback

    def failed(self, message: str, code: int) -> None:
        super().failed(message, code)
        if self.launched:
            tell_launcher(message, code)

    def _resume_advice(self, run: "Run") -> str:
        resume = f"Resume with: {self.command.with_settings(f'run.dir={run.folder.path}')}"
        return f"Launch the hosts as before.\n{resume}" if run.hosts.count > 1 and not self.launched else resume

    def _rollback_advice(self, run: "Run", checkpoint: str | None) -> str:
        path, config = run.folder.path, run.plan.config
        rate = min((config.optimizer.learning_rate or 0) / 2, default_rate(config.model))
        command = self.command.with_settings(f"optimizer.learning_rate={rate:.3g}")
        if not checkpoint and not run.first_step:
            again = command.with_settings(f"run.dir={path}")
            return f"There is no sound checkpoint. To start again at a lower rate:\n  {again}"
        if not checkpoint:
            return (
                f"No checkpoint of {path} is sound. Begin anew at a lower rate, with its settings and another run.dir."
            )
        siblings = (RunFolder(f"{path}-{number}") for number in count(2))
        free = next(folder for folder in siblings if not folder.is_run())
        command = command.with_settings(f"run.dir={free.path}", f"run.parent={checkpoint}")
        step = Checkpoint.parse(checkpoint).step
        return f"The last sound checkpoint is of step {step:,}. To go on from it at a lower rate:\n  {command}"
