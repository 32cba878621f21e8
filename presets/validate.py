"""Checks merged settings against the schema, and words each fault for the user."""

import difflib
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llmtrain.presets.errors import UserError, suggest
from llmtrain.presets.keys import schema_keys
from llmtrain.presets.schema import Config

FORMS = {
    "mesh_axes": "a list of 1 to 24 names, such as [data, fsdp]",
    "logical_axis_rules": "a list of [logical_name, [mesh_axis, ...]]",
    "data_sharding": "one list of axes inside another, such as [[data, fsdp]]",
}


class SettingError(UserError):
    def __init__(self, fault: ErrorDetails) -> None:
        super().__init__(_explain(fault))
        self.location = fault["loc"]


def validate(settings: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise SettingError(error.errors()[0]) from None


def _explain(fault: ErrorDetails) -> str:
    types = {name: key.type for name, key in schema_keys().items()}
    key, value = ".".join(map(str, fault["loc"])), fault["input"]
    if fault["type"] in ("extra_forbidden", "invalid_key"):
        while isinstance(value, dict) and value:  # the typo may be in a section's name: show the whole key
            name, value = next(iter(value.items()))
            key += f".{name}"
        return f"Unknown key {key}. {_suggest_key(key, list(types))}"
    if fault["type"] == "literal_error":
        choices = get_args(types[key])
        choices = get_args(choices[0]) or choices  # an optional setting's type is Literal[...] | None
        return f"{key} cannot be {value!r}. {suggest(str(value), choices)}"
    if fault["type"] in ("model_type", "dict_type"):
        example = next((name for name in types if name.startswith(f"{key}.")), f"{key}.<axis>")
        return f"{key} is a section, not a value. Set a key in it, such as {example}."
    reason = fault["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
    if fault["type"] == "value_error" and isinstance(value, dict):
        return f"In {key}, {reason}." if key else f"{reason}."
    if fault["type"] == "string_pattern_mismatch":
        return f"{value!r:.80} is not an axis name. Use letters, digits, _ and -, with commas between axes."
    section, _, _ = key.partition(".")
    if section in FORMS and fault["type"] != "value_error":
        return f"{section} cannot hold {value!r:.80}. Write it as {FORMS[section]}."
    return f"{key.removesuffix('.constrained-str')} cannot be {value!r:.80}: it {reason.removeprefix('String ')}."


def _suggest_key(key: str, keys: list[str]) -> str:
    section, _, name = key.lower().rpartition(".")
    same_name = [known for known in keys if known.split(".")[-1] == name]
    deep_enough = [known for known in keys if known.count(".") >= key.count(".")]
    near = difflib.get_close_matches(key.lower(), same_name or deep_enough, n=1, cutoff=0 if same_name else 0.85)
    if near:
        return f"Did you mean {near[0]}?"
    siblings = [known for known in keys if known.rpartition(".")[0] == section]
    return f"Choose from: {', '.join(siblings or Config.model_fields)}."
