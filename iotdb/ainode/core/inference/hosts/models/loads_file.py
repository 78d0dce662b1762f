"""The LOAD MODEL statements in force, in a file that stock AINode does not read."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...api.errors import describe

_log = logging.getLogger(__name__)

_VERSION = 1


def read_loads(file: Path) -> dict[str, list[str]]:
    """Device ids by model id. A file that cannot be understood is set aside, never overwritten."""
    try:
        return _parse(file.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        reason, aside = describe(error), file.with_suffix(".unreadable")
    _log.error("No model is loaded again: %s is unusable (%s). It moves to %s", file, reason, aside)
    try:
        file.replace(aside)
    except OSError as error:
        _log.error("%s cannot be moved: %s", file, describe(error))
    return {}


def write_loads(file: Path, loads: Mapping[str, Sequence[str]]) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with (draft := file.with_suffix(".tmp")).open("w", encoding="utf-8") as opened:
            json.dump({"version": _VERSION, "loaded": loads}, opened, indent=2)
            opened.flush()
            os.fsync(opened.fileno())
        draft.replace(file)
    except OSError as error:
        _log.error("A restart will not keep the last LOAD or UNLOAD MODEL: %s", describe(error))


def _parse(text: str) -> dict[str, list[str]]:
    match json.loads(text):
        case {"version": version} if version != _VERSION:
            raise ValueError(f"it has version {version}, and this node reads {_VERSION}")
        case {"version": _, "loaded": dict(loads)} if all(map(_is_device_list, loads.values())):
            return loads
    raise ValueError('it needs a "version", and in "loaded" a list of devices for each model')


def _is_device_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)
