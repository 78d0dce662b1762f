"""Readers for the classic models' options."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from ...api.options import split_list, whole_number

LONGEST_PERIOD = 5000


def number(lowest: float, highest: float) -> Callable[[str], float]:
    """Return a reader for a number within these bounds."""

    def read(text: str) -> float:
        with contextlib.suppress(ValueError):
            if lowest <= float(text) <= highest:
                return float(text)
        raise ValueError(f"a number from {lowest:g} to {highest:g}")

    return read


def odd(text: str) -> int:
    """Read the length of one of STL's smoothers, which must be odd."""
    with contextlib.suppress(ValueError):
        value = whole_number(3, 2 * LONGEST_PERIOD + 1)(text)
        if value % 2:
            return value
    raise ValueError(f"an odd number from 3 to {2 * LONGEST_PERIOD + 1}")


def orders(example: str, **highest: int) -> Callable[[str], tuple[int, ...]]:
    """Return a reader for a list of whole numbers. Each keyword names one, and gives its limit."""

    def read(text: str) -> tuple[int, ...]:
        with contextlib.suppress(ValueError):
            pairs = zip(split_list(text), highest.values(), strict=True)
            return tuple(whole_number(0, limit)(word) for word, limit in pairs)
        raise ValueError(
            f"the whole numbers {';'.join(highest)} with semicolons between them, "
            f"such as {example}, and at most {';'.join(map(str, highest.values()))}"
        )

    return read
