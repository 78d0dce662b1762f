"""The node's version, and its id in the cluster, kept where and how stock AINode keeps it."""

from __future__ import annotations

import contextlib
import importlib.metadata
import logging
from collections.abc import Mapping
from pathlib import Path

from ...api import InferenceError
from ...store.durable import write_whole
from ...tuning.properties import parse_properties
from ...tuning.settings import Settings
from ..errors import StartError

_log = logging.getLogger(__name__)


def version() -> str:
    """UNKNOWN in a checkout that is not installed."""
    try:
        return importlib.metadata.version("ainode-batching")
    except importlib.metadata.PackageNotFoundError:
        return "UNKNOWN"


def saved_id(settings: Settings) -> int | None:
    """A damaged file is moved aside, since stock AINode cannot read its settings beside one."""
    file = _file(settings)
    try:
        if not file.exists():
            return None
        with contextlib.suppress(KeyError, ValueError):
            saved = {each.key: each.value for each in parse_properties(file.read_bytes())}
            return int(saved["ainode_id"])
        aside = file.replace(file.with_suffix(".damaged"))
    except OSError as error:
        raise StartError(f"Cannot read the node's id (ain_system_dir): {error}") from None
    _log.warning("%s held no ainode_id, and is now %s", file, aside.name)
    return None


def save_id(settings: Settings, node_id: int, details: Mapping[str, object]) -> None:
    lines = (f"{key}={value}\n" for key, value in {"ainode_id": node_id, **details}.items())
    try:
        write_whole(_file(settings), "".join(lines))
    except OSError as error:
        raise StartError(f"Cannot save the node's id (ain_system_dir): {error}") from None


def forget_id(settings: Settings) -> None:
    """After REMOVE AINODE the ConfigNode would refuse a restart under the old id."""
    try:
        _file(settings).unlink(missing_ok=True)
    except OSError as error:
        raise InferenceError(f"Cannot delete the node's id (ain_system_dir): {error}") from None


def _file(settings: Settings) -> Path:
    return settings.path("ain_system_dir") / "system.properties"
