"""The LOAD MODEL statements in force."""

from __future__ import annotations

from pathlib import Path
from typing import TypeGuard

from .versioned_file import VersionedFile


def loads_file(path: Path) -> VersionedFile[list[str]]:
    """Device ids by model id."""
    return VersionedFile(
        path,
        "loaded",
        _is_device_list,
        expected="a list of devices for each model",
        if_unread="No model is loaded again",
        if_unwritten="A restart will not keep the last LOAD or UNLOAD MODEL",
    )


def _is_device_list(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)
