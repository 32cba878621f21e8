"""Draws the progress of the trainer's functions on the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llmtrain.cli.output import make_console, plural, say
from llmtrain.cli.views.data import shown_indexing
from llmtrain.data.index import Indexing
from llmtrain.data.validation import Figures
from llmtrain.trainer.api.observer import Observer
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.plan.plan import Plan
from llmtrain.trainer.saved.saved_model import SavedModel


class TerminalObserver(Observer):
    """Only the first host prints."""

    owns_the_terminal = True

    def __init__(self, stderr: bool) -> None:
        self.console = make_console(stderr)

    def joined(self, hosts: Hosts) -> None:
        super().joined(hosts)
        self.console.quiet = not hosts.is_first

    def note(self, text: str) -> None:
        say(self.console, text, "yellow")

    @contextmanager
    def planning(self, hosts: Hosts) -> Iterator[Indexing]:
        with shown_indexing(self.console, hosts) as indexing:
            yield indexing

    def failed(self, message: str, code: int) -> None:
        with suppress(OSError, SystemExit):  # rich raises SystemExit for a closed pipe
            make_console().show_cursor()
        with suppress(OSError, SystemExit):
            say(make_console(stderr=True), f"Error: {message}", "red")


class SavedModelObserver(TerminalObserver):
    """For `eval` and `generate`, whose standard output holds only their result."""

    def __init__(self) -> None:
        super().__init__(stderr=True)
        self.status = self.console.status("Reading the weights")

    def opened(self, saved: SavedModel, plan: Plan, devices: int, device_kind: str) -> None:
        step = f" at step {saved.step:,}" if saved.step else ""
        mesh = "".join(f", {axis}={size}" for axis, size in plan.layout.mesh if size > 1)
        say(self.console, f"Model: {plan.config.model.name}{step}, on {plural(devices, f'{device_kind} device')}{mesh}")
        if corpus := plan.validation:
            train = plan.config.train
            files = corpus.files[0].name if len(corpus.files) == 1 else plural(len(corpus.files), "file")
            pieces = f"in pieces of up to {train.seq_len:,} tokens, in {train.dtype}"
            say(self.console, f"Data: {plural(corpus.rows, 'row')} of {files}, {pieces}")
            super().opened(saved, plan, devices, device_kind)
            self.status.start()

    def evaluated(self, so_far: Figures) -> None:
        self.status.update(f"{so_far.tokens:,} tokens, loss {so_far.loss:.4f}")
