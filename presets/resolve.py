"""Stacks defaults, presets and key=value overrides into one tree of settings."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from llmtrain.presets.errors import UserError
from llmtrain.presets.interpolation import escaped, interpolate
from llmtrain.presets.preset_file import Settings, load_preset, load_rule_file, parse_yaml, shipped_presets
from llmtrain.presets.schema import Config, MoeConfig

DEFAULT_MODEL, DEFAULT_MESH = "llama-tiny", "default"
BALANCING_KEYS = ("bias_rate", "balance_weight")


def merge_settings(
    presets: Sequence[str], overrides: Sequence[str], stored: Settings | None = None, base_model: Settings | None = None
) -> Settings:
    """Later layers win: defaults, then a resumed run's `stored` settings, the presets and the overrides.

    A preset that describes a whole model starts from `base_model`, if the weights come with one.
    """
    try:
        files = [load_preset(name) for name in presets]
        default_model = [DEFAULT_MODEL, *(file.pop("default_model") for file in files if "default_model" in file)][-1]
        merged = Config().model_dump(mode="json")
        for layer in (
            load_preset(DEFAULT_MESH),
            {} if base_model else load_preset(str(default_model or DEFAULT_MODEL), "models"),
            escaped(stored or {}),
            *files,
        ):
            _apply(merged, layer, base_model=base_model)
        # A rule file comes first, so that it never undoes another override.
        ordered = sorted(overrides, key=lambda text: not text.startswith("custom_mesh_and_rule="))
        typed = [parse_override(override) for override in ordered]
        for layer in typed:
            _apply(merged, layer, from_file=False)
        settings = interpolate(merged)
    except RecursionError:
        raise UserError("The config nests too deeply, or refers to itself. No setting is over 4 levels deep.") from None
    if stored and "run" in stored:  # a run's settings, not an imported model's
        _keep_balancing(settings, stored, _keys_set_by_user(presets, files, typed))
    return settings


def _keys_set_by_user(presets: Sequence[str], files: list[Settings], overrides: list[Settings]) -> set[str]:
    """Those of the overrides, and of the user's own files from the last whole model on."""
    shipped = shipped_presets()
    keys: set[str] = set()
    for name, file in zip(presets, files, strict=True):
        if _is_whole_model(file):
            keys.clear()
        if name not in shipped:
            keys.update(dict(flatten(file)))
    return keys.union(*(dict(flatten(override)) for override in overrides))


def _keep_balancing(settings: Settings, stored: Settings, set_by_user: set[str]) -> None:
    """Defaults and shipped presets change between releases, and must not change how a run balances its experts."""
    try:
        was, now = (MoeConfig.model_validate(side["model"]["moe"]) for side in (stored, settings))
    except (KeyError, TypeError, ValidationError):  # no experts, or a fault that validation will explain
        return
    # A run that has not trained yet may be given another model, which brings its own values.
    if (was.experts, was.width, was.scoring) == (now.experts, now.width, now.scoring):
        for key in BALANCING_KEYS:
            if f"model.moe.{key}" not in set_by_user:
                settings["model"]["moe"][key] = getattr(was, key)


@functools.cache
def default_rules() -> tuple[tuple[str, tuple[str, ...]], ...]:
    return tuple((name, tuple(axes)) for name, axes in load_preset(DEFAULT_MESH)["logical_axis_rules"])


def _is_whole_model(file: Settings) -> bool:
    return isinstance(file.get("model"), dict) and "name" in file["model"]


def _apply(merged: Settings, layer: Settings, from_file: bool = True, base_model: Settings | None = None) -> None:
    if rule_file := layer.get("custom_mesh_and_rule"):
        _apply(merged, load_rule_file(str(rule_file)))
    if from_file and _is_whole_model(layer):  # nothing of the previous one stays
        merged["model"] = escaped(base_model or Config().model.model_dump())
    if from_file and isinstance(axes := layer.get("mesh_axes"), list):
        for section in ("parallelism", "dcn_parallelism"):  # a new mesh: earlier sizes stay for the axes it has too
            merged[section] = {axis: size for axis, size in flatten(merged[section]) if axis in axes}
    for key, value in flatten(layer):
        _set(merged, key, value)


def _set(section: Settings, key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for depth, parent in enumerate(parents, 1):
        if isinstance(section.get(parent), list):
            listed = ".".join(parents[:depth])
            raise UserError(f"{listed} is a list, so {key} cannot be set. Give the whole list, as {listed}=[...].")
        if not isinstance(section.get(parent), dict):
            section[parent] = {}
        section = section[parent]
    section[name] = value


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
