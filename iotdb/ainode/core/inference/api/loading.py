from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from typing import TypeVar

from .errors import describe

T = TypeVar("T", bound=type)


def find_class(name: str, base: T, built_in: Mapping[str, T]) -> T:
    """A built-in name, or a user's `module:Class`. Raises ValueError with the reason."""
    if name in built_in:
        return built_in[name]
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise ValueError(f"cannot import {name} ({describe(error)})") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"{name} is not a subclass of {base.__name__}")
    if missing := getattr(found, "__abstractmethods__", None):
        raise ValueError(f"{name} does not implement {', '.join(sorted(missing))}")
    return found  # type: ignore[return-value]
