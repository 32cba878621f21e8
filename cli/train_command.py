"""A `train` command as the user typed it, from which the commands to resume, relaunch or roll back are made."""

import shlex
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TrainCommand:
    """It leaves out what holds for one launch only, such as --stop-at."""

    presets: list[str]
    overrides: list[str]
    devices: int | None
    hosts: int | None
    restarts: int

    def with_settings(self, *settings: str) -> "TrainCommand":
        replaced = set(map(_key_of, settings))
        kept = [override for override in self.overrides if _key_of(override) not in replaced]
        return replace(self, overrides=[*kept, *settings])

    def words(self) -> list[str]:
        words = ["train"]
        for preset in self.presets:
            words += ["--preset", preset]
        for option, value in {"--devices": self.devices, "--hosts": self.hosts, "--restarts": self.restarts}.items():
            if value:
                words += [option, str(value)]
        for override in self.overrides:
            key, _, setting = override.partition("=")
            words += ["--from", setting] if key == "run.parent" else [override]
        return words

    def __str__(self) -> str:
        return shlex.join(["llmtrain", *self.words()])


def _key_of(override: str) -> str:
    return override.partition("=")[0]
