"""Reads options, which all arrive as text. A reader raises ValueError(what it expects)."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from .errors import InvalidRequest, printable
from .request import Priority

Reader: TypeAlias = Callable[[str], Any]


def whole(lowest: int, highest: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if re.fullmatch(r"[+-]?[0-9]{1,20}", text) and lowest <= int(text) <= highest:
            return int(text)
        raise ValueError(f"a whole number from {lowest} to {highest}")

    return read


def flag(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return text.lower() in ("true", "1")


def one_of(names: Sequence[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        for name in names:
            if name.lower() == text.lower():
                return name
        raise ValueError(f"one of {', '.join(names)}")

    return read


ENGINE_OPTIONS: dict[str, Reader] = {
    "priority": one_of([priority.name.lower() for priority in Priority]),
    "timeout_ms": whole(1, 2**63 - 1),
    "seed": whole(0, 2**63 - 1),
}
"""Those that every model takes."""


def plain_name(key: str) -> str:
    # CALL INFERENCE leaves the quotes around a name too.
    return key.strip().strip("`'\"").lower()


def find_option(options: Mapping[str, str], name: str) -> str | None:
    """Its text, whatever the case of its name. Raises InvalidRequest if it has two."""
    # CALL INFERENCE leaves the quotes around a string.
    texts = {
        text.strip().strip("'\"")
        for key, text in options.items()
        if plain_name(key) == name.lower()
    }
    if len(texts) > 1:
        raise InvalidRequest(f"Option {name} is given twice, with different values.")
    return texts.pop() if texts else None


def without(options: Mapping[str, str], *names: str) -> dict[str, str]:
    unwanted = {name.lower() for name in names}
    return {key: text for key, text in options.items() if plain_name(key) not in unwanted}


def typed_options(options: Mapping[str, str], readers: Mapping[str, Reader]) -> dict[str, Any]:
    """The values of the options that these readers know. Raises InvalidRequest."""
    typed = {}
    for name, read in readers.items():
        if (text := find_option(options, name)) is not None:
            try:
                typed[name] = read(text)
            except ValueError as expected:
                message = f"Option {name} must be {expected}, not '{printable(text)}'."
                raise InvalidRequest(message) from None
    return {name: value for name, value in typed.items() if value is not None}
