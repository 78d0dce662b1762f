"""Writes that survive a crash of the machine."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..api.errors import describe

_log = logging.getLogger(__name__)

_VERSION = 1
_Value = TypeVar("_Value")


def write_atomically(file: Path, text: str) -> None:
    """Replace a file's text atomically. If this raises OSError, the file is as it was."""
    file.parent.mkdir(parents=True, exist_ok=True)
    # The draft's name is fixed, so the next write reuses one that a crash left behind.
    replace_through_draft(file, file.with_suffix(".tmp"), text.encode())


def replace_through_draft(file: Path, draft: Path, contents: bytes) -> None:
    """Write `draft`, which must be in the file's folder, and rename it to `file` once on disk.

    If this raises OSError, the file is as it was. The new file's mode follows the umask.
    """
    try:
        draft.write_bytes(contents)
        sync(draft)
        move(draft, file)
    finally:
        draft.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    """Rename a file or folder, and sync that to disk. If this raises OSError, nothing has moved."""
    source.replace(target)
    for folder in {source.parent, target.parent}:
        # Not every file system can sync a folder.
        with contextlib.suppress(OSError):
            sync(folder)


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class VersionedFile(Generic[_Value]):
    """A JSON file that the node keeps across restarts, and that stock AINode does not read.

    Its format is `{"version": 1, field: {name: value}}`.
    """

    path: Path
    field: str
    accepts: Callable[[Any], bool]
    """Says whether one value is valid."""
    expected: str
    """What the field should hold, in words, for an error message."""
    consequence_if_unreadable: str
    """The consequence of an unreadable file, in words, for the log."""

    def read(self) -> dict[str, _Value]:
        """Return the stored items. An unreadable file is renamed, and counts as empty."""
        try:
            return self.peek()
        except (OSError, ValueError) as error:
            reason = describe(error)
        set_aside = self.path.with_suffix(".unreadable")
        message = "%s: %s is unusable (%s). It moves to %s"
        _log.error(message, self.consequence_if_unreadable, self.path, reason, set_aside)
        try:
            self.path.replace(set_aside)
        except OSError as error:
            _log.error("%s cannot be moved: %s", self.path, describe(error))
        return {}

    def peek(self) -> dict[str, _Value]:
        """Return the stored items without changing the file. Raises OSError or ValueError."""
        if not self.path.exists():
            return {}
        match json.loads(self.path.read_text(encoding="utf-8-sig")):
            case {"version": version} if version != _VERSION:
                raise ValueError(f"it has version {version}, and this node reads {_VERSION}")
            case {"version": _, self.field: dict(items)} if all(map(self.accepts, items.values())):
                return items
        raise ValueError(f'it needs a "version", and in "{self.field}" {self.expected}')

    def write(self, items: Mapping[str, _Value]) -> None:
        """Replace the stored items atomically. Raises OSError."""
        write_atomically(self.path, json.dumps({"version": _VERSION, self.field: items}, indent=2))
