"""Integer arithmetic that every part of the package uses."""

from typing import Any, TypeVar

Integers = TypeVar("Integers", bound=Any)  # one integer, or an array of them


def ceil_div(numerator: Integers, denominator: int) -> Integers:
    return -(-numerator // denominator)
