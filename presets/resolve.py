"""Stacks defaults, presets and key=value overrides into one tree of settings."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from llmtrain.presets.balancing import balance_tiny_model, keep_balancing
from llmtrain.presets.errors import UserError
from llmtrain.presets.interpolation import escaped, interpolate
from llmtrain.presets.preset_file import Settings, load_preset, load_rule_file, parse_yaml, shipped_presets
from llmtrain.presets.schema import Config

DEFAULT_MODEL, DEFAULT_MESH = "llama-tiny", "default"


class Layer(NamedTuple):
    settings: Settings
    origin: Literal["shipped", "stored", "file", "override"]

    @property
    def is_whole_model(self) -> bool:
        model = self.settings.get("model")
        return self.origin != "override" and isinstance(model, dict) and "name" in model


def merge_settings(
    presets: Sequence[str], overrides: Sequence[str], stored: Settings | None = None, base_model: Settings | None = None
) -> Settings:
    """Later layers win: defaults, then a resumed run's `stored` settings, the presets and the overrides.

    A preset that describes a whole model starts from `base_model`, if the weights come with one.
    """
    try:
        layers = _layers(presets, overrides, stored or {}, has_weights=bool(base_model))
        merged = Config().model_dump(mode="json")
        for layer in layers:
            _apply(merged, layer, base_model)
        settings = interpolate(merged)
    except RecursionError:
        raise UserError("The config nests too deeply, or refers to itself. No setting is over 4 levels deep.") from None
    if not base_model:
        balance_tiny_model(settings, _model_keys(layers, "shipped", "stored", "file", "override"))
    if stored and "run" in stored:  # a run's settings, not an imported model's
        keep_balancing(settings, stored, _model_keys(layers, "file", "override"))
    return settings


def _layers(presets: Sequence[str], overrides: Sequence[str], stored: Settings, has_weights: bool) -> list[Layer]:
    shipped = shipped_presets()
    files = [Layer(load_preset(name), "shipped" if name in shipped else "file") for name in presets]
    named = [file.settings.pop("default_model") for file in files if "default_model" in file.settings]
    default_model = named[-1] if named and named[-1] else DEFAULT_MODEL
    # A rule file comes first, so that it never undoes another override.
    ordered = sorted(overrides, key=lambda text: not text.startswith("custom_mesh_and_rule="))
    return [
        Layer(load_preset(DEFAULT_MESH), "shipped"),
        Layer({} if has_weights else load_preset(str(default_model), "models"), "shipped"),
        Layer(escaped(stored), "stored"),
        *files,
        *(Layer(parse_override(override), "override") for override in ordered),
    ]


def _model_keys(layers: list[Layer], *origins: str) -> set[str]:
    """The keys that layers of these origins set, from the last whole model on."""
    keys: set[str] = set()
    for layer in layers:
        if layer.is_whole_model:
            keys.clear()
        if layer.origin in origins:
            keys.update(dict(flatten(layer.settings)))
    return keys


@functools.cache
def default_rules() -> tuple[tuple[str, tuple[str, ...]], ...]:
    return tuple((name, tuple(axes)) for name, axes in load_preset(DEFAULT_MESH)["logical_axis_rules"])


def _apply(merged: Settings, layer: Layer, base_model: Settings | None = None) -> None:
    if rule_file := layer.settings.get("custom_mesh_and_rule"):
        _apply(merged, Layer(load_rule_file(str(rule_file)), "file"))
    if layer.is_whole_model:  # nothing of the previous model stays
        merged["model"] = escaped(base_model or Config().model.model_dump())
    if layer.origin != "override" and isinstance(axes := layer.settings.get("mesh_axes"), list):
        for section in ("parallelism", "dcn_parallelism"):  # a new mesh: earlier sizes stay for the axes it has too
            merged[section] = {axis: size for axis, size in flatten(merged[section]) if axis in axes}
    for key, value in flatten(layer.settings):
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
    """Each value with its dotted key. Anything but a mapping, as a user's file may hold, gives nothing."""
    if not hasattr(settings, "items"):
        return
    for name, value in settings.items():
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
