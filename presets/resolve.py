"""Stacks defaults, presets and key=value overrides into one tree of settings."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from llmtrain.presets.errors import UserError
from llmtrain.presets.preset_file import Settings, load_preset, load_rule_file, parse_yaml
from llmtrain.presets.schema import Config

DEFAULT_MODEL, DEFAULT_MESH = "llama-tiny", "default"


def merge_settings(
    presets: Sequence[str], overrides: Sequence[str], stored: Settings | None = None, base_model: Settings | None = None
) -> Settings:
    """Later layers win: defaults, then a resumed run's `stored` settings, the presets and the overrides.

    A preset that describes a whole model starts from `base_model`, if the weights come with one.
    """
    try:
        files = [load_preset(name) for name in presets]
        default_model = [DEFAULT_MODEL, *(file.pop("default_model") for file in files if "default_model" in file)][-1]
        merged = OmegaConf.create(Config().model_dump(mode="json"))
        for layer in (
            load_preset(DEFAULT_MESH),
            {} if base_model else load_preset(str(default_model or DEFAULT_MODEL), "models"),
            stored or {},
            *files,
        ):
            _apply(merged, layer, base_model=base_model)
        # A rule file comes first, so that it never undoes another override.
        for override in sorted(overrides, key=lambda text: not text.startswith("custom_mesh_and_rule=")):
            _apply(merged, parse_override(override), from_file=False)
        settings: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve {error.full_key or 'the config'}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError("The config nests too deeply, or refers to itself. No setting is over 4 levels deep.") from None
    return settings


@functools.cache
def default_rules() -> tuple[tuple[str, tuple[str, ...]], ...]:
    return tuple((name, tuple(axes)) for name, axes in load_preset(DEFAULT_MESH)["logical_axis_rules"])


def _apply(merged: DictConfig, layer: Settings, from_file: bool = True, base_model: Settings | None = None) -> None:
    if rule_file := layer.get("custom_mesh_and_rule"):
        _apply(merged, load_rule_file(str(rule_file)))
    if from_file and isinstance(layer.get("model"), dict) and "name" in layer["model"]:
        merged.model = base_model or Config().model.model_dump()  # a whole model: nothing of the previous one stays
    if from_file and isinstance(axes := layer.get("mesh_axes"), list):
        for section in ("parallelism", "dcn_parallelism"):  # a new mesh: earlier sizes stay for the axes it has too
            merged[section] = {axis: size for axis, size in flatten(merged[section]) if axis in axes}
    for key, value in flatten(layer):
        parents = (key[: dot.start()] for dot in re.finditer(r"\.", key))
        if listed := next((parent for parent in parents if OmegaConf.is_list(_peek(merged, parent))), None):
            raise UserError(f"{listed} is a list, so {key} cannot be set. Give the whole list, as {listed}=[...].")
        OmegaConf.update(merged, key, value, merge=False)


def _peek(merged: DictConfig, key: str) -> Any:
    return OmegaConf.select(merged, key, throw_on_resolution_failure=False)


def flatten(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items() if hasattr(settings, "items") else ():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def parse_override(override: str) -> Settings:
    key, equals, text = override.partition("=")
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key):
        raise UserError(f"{override!r} is not key=value, as in train.steps=100. A preset needs --preset before it.")
    # Scalars stay text until the schema types them, so that run.dir=1.10 does not become 1.1.
    if text == "null" or text.startswith(("[", "{")):
        return parse_yaml(f"{key}: {text}", key)
    return {key: text}
