"""Parses options, which all arrive as text.

A reader turns an option's text into its value. For bad text it raises a ValueError that says what
it expects, such as "true or false". Its caller puts that phrase into a whole message.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from .errors import InvalidRequest, printable
from .request import Priority

Reader: TypeAlias = Callable[[str], Any]


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    """Return a reader of whole numbers from `lowest` to `highest`, both included."""

    def read(text: str) -> int:
        if re.fullmatch(r"[+-]?[0-9]{1,20}", text) and lowest <= int(text) <= highest:
            return int(text)
        raise ValueError(f"a whole number from {lowest} to {highest}")

    return read


def flag(text: str) -> bool:
    """Read true, false, 1 or 0, in any letter case."""
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return text.lower() in ("true", "1")


def one_of(names: Sequence[str]) -> Callable[[str], str]:
    """Return a reader that accepts these names in any letter case, and gives them as listed."""

    def read(text: str) -> str:
        for name in names:
            if name.lower() == text.lower():
                return name
        raise ValueError(f"one of {', '.join(names)}")

    return read


def split_list(text: str) -> list[str]:
    """Return the items of an option that is a list, with or without brackets around it."""
    # FORECAST splits its options at commas, so other separators must work too.
    return re.findall(r"[^\s,;|\[\]()]+", text)


ENGINE_OPTIONS: dict[str, Reader] = {
    "priority": one_of([priority.name.lower() for priority in Priority]),
    "timeout_ms": whole_number(1, 2**63 - 1),
    "seed": whole_number(0, 2**63 - 1),
}
"""The readers of the options that every model takes."""


def plain_name(key: str) -> str:
    """Return an option's name in lower case, with no spaces or quotes around it."""
    # CALL INFERENCE passes on the quotes that the user wrote around a name.
    return key.strip().strip("`'\"").lower()


def find_option(options: Mapping[str, str], name: str) -> str | None:
    """Return the option's text, or None if it is absent. The name's letter case is ignored.

    Raises InvalidRequest if the option is given twice with different values.
    """
    # CALL INFERENCE passes on the quotes that the user wrote around a value.
    texts = {
        text.strip().strip("'\"")
        for key, text in options.items()
        if plain_name(key) == name.lower()
    }
    if len(texts) > 1:
        values = " and ".join(f"'{printable(text)}'" for text in sorted(texts))
        raise InvalidRequest(
            f"Option {name} is given twice, with different values: {values}. Keep only one."
        )
    return texts.pop() if texts else None


def without_options(options: Mapping[str, str], *names: str) -> dict[str, str]:
    """Return the options without those that have these names, in any letter case."""
    unwanted = {name.lower() for name in names}
    return {key: text for key, text in options.items() if plain_name(key) not in unwanted}


def typed_options(options: Mapping[str, str], readers: Mapping[str, Reader]) -> dict[str, Any]:
    """Parse the options that have a reader, and return their values by name.

    An option whose reader returns None is left out. Raises InvalidRequest for a bad value.
    """
    values = {}
    for name, read in readers.items():
        if (text := find_option(options, name)) is not None:
            try:
                values[name] = read(text)
            except ValueError as expected:
                message = f"Option {name} must be {expected}, not '{printable(text)}'."
                raise InvalidRequest(message) from None
    return {name: value for name, value in values.items() if value is not None}
