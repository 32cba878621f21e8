"""Resolves OmegaConf's ${...} within a budget, since values that each repeat the one before grow exponentially."""

import re
from collections.abc import Callable
from typing import Any

from omegaconf import Container, Node, OmegaConf, grammar_parser
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from llmtrain.presets.errors import UserError

MAX_EXPANDED_CHARACTERS = 2**20
MAX_EXPANDED_ITEMS = 20_000
MAX_REFERENCES = 32  # in one value
RESOLVER = "llmtrain.expand"


def interpolate(settings: dict[str, Any]) -> dict[str, Any]:
    expander = Expander()
    OmegaConf.register_resolver(RESOLVER, expander.expand, replace=True)
    try:
        deferred = OmegaConf.create(_map_interpolations(expander.defer, settings))
        resolved: Any = OmegaConf.to_container(deferred, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve {error.full_key or 'the config'}: {str(error).splitlines()[0]}") from None
    return resolved


def escaped(settings: dict[str, Any]) -> dict[str, Any]:
    """Escapes each ${ in settings that are already resolved, so that it stays plain text."""
    return _map_interpolations(lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), settings)


class Expander:
    """OmegaConf has no limit of its own, so each value goes through a resolver that expands it once and measures it."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.values: dict[int, Any] = {}
        self.begun: set[int] = set()
        self.characters = self.items = 0

    def defer(self, text: str) -> str:
        """Stores `text`, and returns an interpolation that has OmegaConf call `expand` for it."""
        self.texts.append(text)
        return f"${{{RESOLVER}:{len(self.texts) - 1}}}"

    def expand(self, number: int, *, _parent_: Container, _node_: Node) -> Any:
        if number in self.values:
            return self.values[number]
        if number in self.begun:
            raise InterpolationResolutionError("it refers to itself. Write the value out.")
        self.begun.add(number)
        value = _parent_.resolve_parse_tree(_parse(self.texts[number]), node=_node_)
        self._measure(OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value)
        self.values[number] = value
        return value

    def _measure(self, value: Any) -> None:
        text = str(value)
        self.characters += len(text)
        self.items += text.count(",") if isinstance(value, list | dict) else 0
        if self.characters > MAX_EXPANDED_CHARACTERS or self.items > MAX_EXPANDED_ITEMS:
            raise InterpolationResolutionError(
                f"the values with ${{...}} expand to over {MAX_EXPANDED_CHARACTERS:,} characters or "
                f"{MAX_EXPANDED_ITEMS:,} items. Repeat fewer of them."
            )


def _parse(text: str) -> Any:
    if text.count("${") > MAX_REFERENCES:
        raise InterpolationResolutionError(f"it has over {MAX_REFERENCES} of ${{...}}. Write some of them out.")
    try:
        return grammar_parser.parse(text)
    except OmegaConfBaseException:
        raise InterpolationResolutionError(f"{text!r:.80} is no valid ${{...}}. Write \\${{ for plain text.") from None


def _map_interpolations(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_interpolations(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_interpolations(function, item) for item in value]
    return function(value) if isinstance(value, str) and "${" in value else value
