"""Reads the argument `null_values`."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from ...api.errors import printable
from .invocation import BadArgument, Invocation, number

_NONE = "none"


class NullValues(NamedTuple):
    texts: list[str]
    """The numbers, and in Python the texts, that the caller has said to be NULL."""
    finds_sentinels: bool
    """Whether sentinels that are not listed are looked for too. `none` turns that off."""


def read_null_values(invocation: Invocation) -> NullValues:
    """Raises BadArgument."""
    argument = invocation.arguments.get("null_values", "")
    if not isinstance(argument, str):
        # In a list, "None" is a text that the data may hold.
        texts = [text.strip() for text in argument]
        return NullValues(texts, _NONE not in texts)
    texts = [text for item in re.split("[,;]", argument) for text in _values_in(item)]
    for text in texts if invocation.sql else ():
        if not _is_number_or_none(text):
            raise BadArgument(f"null_values must be numbers or 'none', not '{printable(text)}'.")
    finds_sentinels = _NONE not in map(str.lower, texts)
    if not all(map(_is_number_or_none, texts)):
        # A text may have a comma of its own.
        texts.append(argument.strip())
    return NullValues(texts, finds_sentinels)


def _values_in(item: str) -> list[str]:
    """Spaces and brackets may stand between numbers, but they are part of a text."""
    words = re.findall(r"[^\s\[\]()]+", item)
    return words if all(map(_is_number_or_none, words)) else [item.strip()]


def _is_number_or_none(text: str) -> bool:
    return text.lower() in (_NONE, "nan") or not math.isnan(number(text))
