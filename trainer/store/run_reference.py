"""The ways to name a run or one of its checkpoints: RUN, RUN@STEP, and the checkpoint's own folder."""

import posixpath
import re
from typing import NamedTuple

from llmtrain.presets.errors import UserError
from llmtrain.trainer.store.run_folder import RunFolder

WITH_STEP = re.compile(r"(?P<run>.+)(@|/checkpoints/)(?P<step>[0-9]{1,10})", re.DOTALL)
LISTED_STEPS = 12


class Checkpoint(NamedTuple):
    path: str  # of its run, absolute
    step: int

    def __str__(self) -> str:
        return f"{self.path}@{self.step}"

    @classmethod
    def parse(cls, text: str) -> "Checkpoint":
        """The reverse of `str`."""
        path, _, step = text.rpartition("@")
        return cls(path, int(step))

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path)

    def is_named_by(self, text: str) -> bool:
        """Whether `text` can mean this checkpoint, even if its run has since been deleted or has newer checkpoints."""
        return any(
            posixpath.normpath(str(reading.folder.path)) == posixpath.normpath(self.path)
            and reading.step in (None, self.step)
            for reading in _readings(text)
        )


class RunReference(NamedTuple):
    folder: RunFolder
    step: int | None  # None for the newest

    def checkpoint(self) -> Checkpoint:
        path, steps = self.folder.path, self.folder.saved_steps()
        if not steps:
            raise UserError(f"{path} has no checkpoint yet. Train there first, or name another run.")
        if self.step is not None and self.step not in steps:
            wanted = self.step
            by_distance = sorted(steps, key=lambda step: abs(step - wanted))
            nearest = sorted(by_distance[:LISTED_STEPS])
            raise UserError(
                f"{path} has no checkpoint of step {self.step}. Choose from: {', '.join(map(str, nearest))}. "
                "checkpoint.keep_every keeps older ones."
            )
        return Checkpoint(str(path), steps[-1] if self.step is None else self.step)


def find_run(text: str) -> RunReference | None:
    """None if `text` names no run, as when it names a Hugging Face model."""
    found = [reading for reading in _readings(text) if reading.folder.is_run()]
    if len(found) > 1 and names_a_checkpoint(text):
        raise UserError(
            f"{text} is a run, and it also names step {found[1].step} of {found[1].folder.path}. "
            "Rename one of those two folders."
        )
    if found:
        return found[0]
    run, _, step = text.rpartition("@")
    if run and "/" not in step and RunFolder(run).is_run():
        raise UserError(f"In {text}, a step must follow the @, as in {run}@500. Without one, the newest is taken.")
    return None


def names_a_checkpoint(text: str) -> bool:
    with_a_step = (reading for reading in _readings(text) if reading.step is not None)
    return any(reading.step in reading.folder.saved_steps() for reading in with_a_step)


def find_checkpoint(text: str) -> Checkpoint:
    if not (run := find_run(text)):
        raise UserError(f"{text} is not a run: it has no run.json. Give the folder that train named as the run folder.")
    return run.checkpoint()


def _readings(text: str) -> list[RunReference]:
    """What `text` could mean. The literal path comes first, because a folder's own name may end like a step."""
    readings = [RunReference(RunFolder(text), None)]
    if parts := WITH_STEP.fullmatch(str(readings[0].folder.path)):
        readings.append(RunReference(RunFolder(parts["run"]), int(parts["step"])))
    return readings
