"""The node's id in its cluster, kept where and how stock AINode keeps it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

from ..tuning.properties import parse_properties
from ..tuning.settings import Settings

_log = logging.getLogger(__name__)


class StartError(Exception):
    """The node cannot start, for a reason that the operator can act on."""


def saved_id(settings: Settings) -> int | None:
    """A damaged file is moved aside, since stock AINode cannot read its settings beside one."""
    file = _file(settings)
    if not file.exists():
        return None
    try:
        return int(
            {each.key: each.value for each in parse_properties(file.read_bytes())}["ainode_id"]
        )
    except (KeyError, ValueError):
        aside = file.replace(file.with_suffix(".damaged"))
        _log.warning("%s held no ainode_id, and is now %s", file, aside.name)
        return None


def save_id(settings: Settings, node_id: int, details: Mapping[str, object]) -> None:
    file = _file(settings)
    draft = file.with_suffix(".tmp")
    lines = (f"{key}={value}\n" for key, value in {"ainode_id": node_id, **details}.items())
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text("".join(lines), encoding="utf-8")
        draft.replace(file)
    except OSError as error:
        raise StartError(f"Cannot save the node's id (ain_system_dir): {error}") from None


def forget_id(settings: Settings) -> None:
    """After REMOVE AINODE the ConfigNode would refuse a restart under the old id."""
    _file(settings).unlink(missing_ok=True)


def _file(settings: Settings) -> Path:
    return settings.path("ain_system_dir") / "system.properties"
