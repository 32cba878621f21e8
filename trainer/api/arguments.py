"""The arguments that the interface's functions share."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from llmtrain.presets.errors import UserError
from llmtrain.presets.resolve import flatten
from llmtrain.trainer.cluster.job import Place, find_place

PathLike = str | os.PathLike[str]
SettingsLike = Mapping[str, object] | Iterable[str]  # {"train.steps": 100}, nested or not, or ["train.steps=100"]


@dataclass(frozen=True)
class Cluster:
    """A process's place in a job, as the commands' options of the same names give it. A scheduler's job needs none."""

    hosts: int | None = None
    coordinator: str | None = None
    host_id: int | None = None

    def place(self) -> Place | None:
        return find_place(self.hosts, self.coordinator, self.host_id)


def as_overrides(settings: SettingsLike) -> list[str]:
    if isinstance(settings, Mapping):
        return [f"{key}={_as_text(value)}" for key, value in flatten(settings)]
    return as_list(settings)


def as_list(names: PathLike | Iterable[PathLike]) -> list[str]:
    """One name stands for a list of one."""
    return [os.fspath(names)] if isinstance(names, str | os.PathLike) else [os.fspath(name) for name in names]


def check_count(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise UserError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}.")


def _as_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return str(Path(value).expanduser().absolute())  # so that a name such as [v2] is not read as YAML
    if value is None or isinstance(value, bool | list | tuple):
        return json.dumps(value, default=_as_text, ensure_ascii=False)
    return str(value)
