"""Stacks defaults, presets and key=value overrides into one tree of settings."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmtrain.presets.errors import UserError, suggest
from llmtrain.presets.paths import local_path
from llmtrain.presets.schema import Config

Settings = dict[str, Any]

DEFAULT_PRESETS = ("llama-tiny", "pure-fsdp")
MESH_KEYS = ("mesh_axes", "logical_axis_rules", "data_sharding")
MAX_PRESET_BYTES = 256 * 1024


def shipped_presets(kind: str = "*") -> dict[str, Path]:
    """The presets in the package by name; `kind` is "models" or "meshes"."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob(f"{kind}/*.yml"))}


def merge_settings(presets: Sequence[str], overrides: Sequence[str], stored: Settings | None = None) -> Settings:
    """Later layers win: defaults, then a resumed run's `stored` settings, the presets and the overrides."""
    try:
        layers = [*map(_load_preset, DEFAULT_PRESETS), stored or {}, *map(_load_preset, presets)]
        merged = OmegaConf.create(Config().model_dump(mode="json"))
        for layer in layers:
            if isinstance(layer.get("model"), dict) and "name" in layer["model"]:
                merged.model = Config().model.model_dump()  # a whole model: nothing of the previous one stays
            _apply(merged, layer)
        for override in overrides:
            _apply(merged, _parse_override(override))
        settings: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve {error.full_key or 'the config'}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError("The config nests too deeply, or refers to itself. No setting is over 4 levels deep.") from None
    return settings


def _apply(merged: DictConfig, layer: Settings) -> None:
    """Merges a layer, after the mesh file that it names, so that its own mesh keys win."""
    if mesh_name := layer.get("custom_mesh_and_rule"):
        mesh_file = _load_preset(str(mesh_name), "meshes")
        if strangers := [key for key in mesh_file if key not in MESH_KEYS]:
            raise UserError(f"Unknown key {strangers[0]} in {mesh_name}. {suggest(str(strangers[0]), MESH_KEYS)}")
        _apply(merged, mesh_file)
    for key, value in flatten(layer):
        OmegaConf.update(merged, key, value, merge=False)


def flatten(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _load_preset(name: str, kind: str = "*") -> Settings:
    shipped = shipped_presets(kind)
    path = shipped.get(name) or local_path(name)
    if not path.is_file():
        raise UserError(f"{name} is neither a shipped preset nor a file. {suggest(name, shipped)}")
    if path.stat().st_size > MAX_PRESET_BYTES:
        raise UserError(f"{name} is larger than {MAX_PRESET_BYTES // 1024} KiB, the limit for a preset.")
    try:
        return _parse_yaml(path.read_text(encoding="utf-8-sig"), name)
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None


def _parse_override(override: str) -> Settings:
    key, equals, text = override.partition("=")
    if not equals or not all(part.replace("-", "_").isidentifier() for part in key.split(".")):
        raise UserError(f"{override!r} is not key=value, as in train.steps=100. A preset needs --preset before it.")
    # Scalars stay text until the schema types them, so that run.dir=1.10 does not become 1.1.
    if text == "null" or text.startswith(("[", "{")):
        return _parse_yaml(f"{key}: {text}", key)
    return {key: text}


def _parse_yaml(text: str, origin: str) -> Settings:
    try:
        settings: Any = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, OSError) as error:
        raise UserError(f"{origin} is not a valid preset: {str(error).splitlines()[0]}.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{origin} should hold keys and values, such as 'train: {{steps: 100}}'.")
    return settings
