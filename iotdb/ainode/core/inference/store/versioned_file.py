"""What the node remembers across restarts, in JSON files that stock AINode does not read."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..api.errors import describe
from .durable import write_whole

_log = logging.getLogger(__name__)

_VERSION = 1
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class VersionedFile(Generic[_Value]):
    """`{"version": 1, field: {name: value}}`"""

    path: Path
    field: str
    accepts: Callable[[Any], bool]
    expected: str
    """What the field holds, in words."""
    if_unread: str
    """What follows from that, for the log."""

    def read(self) -> dict[str, _Value]:
        """A file that cannot be understood is set aside, never overwritten."""
        try:
            return self.peek()
        except (OSError, ValueError) as error:
            reason, aside = describe(error), self.path.with_suffix(".unreadable")
        message = "%s: %s is unusable (%s). It moves to %s"
        _log.error(message, self.if_unread, self.path, reason, aside)
        try:
            self.path.replace(aside)
        except OSError as error:
            _log.error("%s cannot be moved: %s", self.path, describe(error))
        return {}

    def peek(self) -> dict[str, _Value]:
        """Changes nothing. Raises OSError or ValueError."""
        if not self.path.exists():
            return {}
        match json.loads(self.path.read_text(encoding="utf-8-sig")):
            case {"version": version} if version != _VERSION:
                raise ValueError(f"it has version {version}, and this node reads {_VERSION}")
            case {"version": _, self.field: dict(items)} if all(map(self.accepts, items.values())):
                return items
        raise ValueError(f'it needs a "version", and in "{self.field}" {self.expected}')

    def write(self, items: Mapping[str, _Value]) -> None:
        """Raises OSError."""
        write_whole(self.path, json.dumps({"version": _VERSION, self.field: items}, indent=2))
