"""How the interface's functions tell of their progress. The command line subclasses this to draw it."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from llmtrain.data.index import Indexing
from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.metrics import OnStep
from llmtrain.trainer.plan.plan import Plan

if TYPE_CHECKING:
    from llmtrain.data.validation import Figures
    from llmtrain.trainer.run import Run
    from llmtrain.trainer.saved.saved_model import SavedModel
    from llmtrain.trainer.step import Trainer

logger = logging.getLogger("llmtrain")


class Observer:
    """This one logs what the user should know as warnings, and shows nothing else. The calls come in this order."""

    owns_the_terminal = False  # if so, libraries' warnings go only to the run's log
    is_first_host = True

    def joined(self, hosts: Hosts) -> None:
        self.is_first_host = hosts.is_first

    def note(self, text: str) -> None:
        """A choice that was made for the user, or a warning."""
        if self.is_first_host:
            logger.warning(text)

    @contextmanager
    def planning(self, hosts: Hosts) -> Iterator[Indexing]:
        """The data's tokens are counted inside this."""
        yield Indexing(hosts)

    def planned(self, plan: Plan, device_kind: str | None) -> None:
        for text in plan.notes:
            self.note(text)

    def built(self, trainer: "Trainer") -> None:
        for text in trainer.compute.kernels.notes:
            self.note(text)

    def opened(self, saved: "SavedModel", plan: Plan, devices: int, device_kind: str) -> None:
        """For `evaluate` and `generate`, in place of `planned`."""
        for text in plan.data_notes:
            self.note(text)

    @contextmanager
    def training(self, run: "Run") -> Iterator[OnStep]:
        """The steps are taken inside this."""
        for text in [*(f"Changed {change}" for change in run.changes), *run.notes]:
            self.note(text)
        yield lambda metrics: None

    def trained(self, run: "Run") -> None:
        """The last checkpoint has been written."""

    def evaluated(self, so_far: "Figures") -> None:
        """After each batch of `evaluate`."""

    def crashed(self, error: BaseException, may_be_echo: bool) -> None:
        if not may_be_echo:
            with suppress(OSError):
                traceback.print_exception(error)

    def failed(self, message: str, code: int) -> None:
        with suppress(OSError):
            print(f"Error: {message}", file=sys.stderr, flush=True)
