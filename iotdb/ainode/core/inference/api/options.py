"""Readers for option values, which all arrive as text. Each raises ValueError(what it expects)."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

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
