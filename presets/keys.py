"""The schema's dotted keys, and the traits on them."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple, get_args

from llmtrain.presets.schema import Config, Section
from llmtrain.presets.traits import Change, Tag


class Key(NamedTuple):
    type: Any
    change: Change
    tags: list[Tag]
    is_section: bool


@cache
def schema_keys() -> dict[str, Key]:
    """Every dotted key, sections included."""
    return dict(_keys_of(Config, "", Change.ON_RESUME))


def _keys_of(section: type[Section], prefix: str, inherited: Change) -> Iterator[tuple[str, Key]]:
    for name, field in section.model_fields.items():
        change = next((trait for trait in field.metadata if isinstance(trait, Change)), inherited)
        tags = [trait for trait in field.metadata if isinstance(trait, Tag)]
        options = field.annotation, *get_args(field.annotation)  # a section that may be null is a union
        sections = [option for option in options if isinstance(option, type) and issubclass(option, Section)]
        yield prefix + name, Key(field.annotation, change, tags, is_section=bool(sections))
        for inner in sections:
            yield from _keys_of(inner, f"{prefix}{name}.", change)


def keys_with(*traits: Change | Tag) -> list[str]:
    """The keys that have any of these traits. A section counts only if all of its keys do."""
    keys = schema_keys()
    chosen = [name for name, key in keys.items() if key.change in traits or any(tag in traits for tag in key.tags)]
    others = keys.keys() - set(chosen)
    return [name for name in chosen if not any(is_under(other, [name]) for other in others)]


def data_keys(tag: Tag) -> set[str]:
    """The names within the `data` section that have this tag."""
    return {key.removeprefix("data.") for key in keys_with(tag) if key.startswith("data.")}


def is_under(key: str, keys: Iterable[str]) -> bool:
    """Whether `key` is one of `keys`, or lies in a section that is."""
    return any(key == other or key.startswith(f"{other}.") for other in keys)
