"""Writes that survive a crash of the machine."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def write_whole(file: Path, text: str) -> None:
    """Raises OSError, and then the file is as it was."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        move(draft, file)
    finally:
        draft.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    """Raises OSError, and then nothing has moved."""
    source.replace(target)
    for folder in {source.parent, target.parent}:
        # Not every file system can sync a folder.
        with contextlib.suppress(OSError):
            sync(folder)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
