"""Finds and reads YAML presets."""

import io
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmtrain.presets.errors import UserError, suggest
from llmtrain.presets.interpolation import MAX_EXPANDED_CHARACTERS
from llmtrain.presets.paths import local_path
from llmtrain.presets.validate import SettingError, validate

Settings = dict[str, Any]

RULE_FILE_KEYS = ("mesh_axes", "logical_axis_rules", "data_sharding", "context_sharding")
MAX_PRESET_BYTES = 256 * 1024


def shipped_presets(kind: str = "*") -> dict[str, Path]:
    """The presets in the package by name; `kind` is "models" or "meshes"."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob(f"{kind}/*.yml"))}


def load_preset(name: str, kind: str = "*") -> Settings:
    settings, _ = _load(name, kind)
    return settings


def load_rule_file(name: str) -> Settings:
    """Loads only the mesh axes and the rules. A shipped preset's sizes and default model come only with --preset."""
    settings, text = _load(name, "meshes")
    unknown_keys = [key for key in settings if key not in RULE_FILE_KEYS]
    if unknown_keys and name not in shipped_presets("meshes"):
        unknown = unknown_keys[0]
        raise UserError(
            f"{name}, line {_line_of(text, [unknown])}: {unknown} is not a key of a rule file. "
            f"{suggest(str(unknown), RULE_FILE_KEYS)} A file with other settings goes after --preset."
        )
    return {key: value for key, value in settings.items() if key in RULE_FILE_KEYS}


def parse_yaml(text: str, origin: str) -> Settings:
    try:
        _check_aliases(text, origin)
        settings: Any = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, OSError) as error:
        raise UserError(f"{origin} is not a valid preset: {str(error).splitlines()[0]}.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{origin} should hold keys and values, such as 'train: {{steps: 100}}'.")
    return settings


def _check_aliases(text: str, origin: str) -> None:
    """OmegaConf limits the number of values that aliases give, but not their length."""
    nodes: list[Any] = [yaml.compose(text, yaml.SafeLoader)] if "*" in text else []
    size = 0
    while nodes and (node := nodes.pop()):
        size += len(node.value)  # characters, items or pairs
        if size > MAX_EXPANDED_CHARACTERS:
            raise UserError(
                f"The aliases in {origin} expand to over {MAX_EXPANDED_CHARACTERS:,} characters. Repeat fewer of them."
            )
        if isinstance(node, yaml.CollectionNode):
            nodes += chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value


def _load(name: str, kind: str) -> tuple[Settings, str]:
    """Returns a preset's settings and its text."""
    shipped = shipped_presets(kind)
    path = shipped.get(name) or local_path(name)
    if not path.is_file():
        raise UserError(f"{name} is neither a shipped preset nor a file. {suggest(name, shipped)}")
    if path.stat().st_size > MAX_PRESET_BYTES:
        raise UserError(f"{name} is larger than {MAX_PRESET_BYTES // 1024} KiB, the limit for a preset.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    if not (settings := parse_yaml(text, name)):
        raise UserError(f"{name} is empty. Write some settings in it, or leave it out.")
    try:  # the rules are checked here, where an error can name its line
        validate({key: settings[key] for key in RULE_FILE_KEYS if key in settings})
    except SettingError as error:
        raise UserError(f"{name}, line {_line_of(text, error.location)}: {error}") from None
    return settings, text


def _line_of(text: str, location: Sequence[str | int]) -> int:
    """The line of the deepest key or item on the way to `location`."""
    node: Any = yaml.compose(text, yaml.SafeLoader)
    found = node
    for step in location:
        if isinstance(node, yaml.MappingNode):
            matches = ((key, value) for key, value in node.value if key.value == str(step))
            found, node = next(matches, (found, None))
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
            found = node = node.value[step]
    return found.start_mark.line + 1
