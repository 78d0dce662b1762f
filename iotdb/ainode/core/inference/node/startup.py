"""What every command does first: read the settings, and pick the host."""

from __future__ import annotations

import importlib.util
import logging
import sys
from pathlib import Path

from ..batching.registry import find_batcher
from ..scheduler.registry import find_scheduler
from ..tuning import keys
from ..tuning.derive import CheckValue, load_settings
from ..tuning.probe import Resources
from ..tuning.settings import Settings
from .log_files import open_files


def read_settings(home: Path, resources: Resources) -> Settings:
    """Raises SettingsError."""
    checks: dict[str, CheckValue] = {
        keys.SCHEDULER: find_scheduler,
        keys.BATCHER: _check_batcher,
        keys.RAY_ADDRESS: _check_ray,
    }
    return load_settings(home, resources, checks)


def _check_ray(_: str) -> None:
    if importlib.util.find_spec("ray") is None:
        raise ValueError("Ray is not installed; install this package with its `ray` extra")


def _check_batcher(name: str) -> None:
    if name != "auto":
        find_batcher(name)


def stock_is_present() -> bool:
    return importlib.util.find_spec("iotdb.ainode.core.ai_node") is not None


def start_logging(folder: Path | None) -> None:
    handlers = [logging.StreamHandler(sys.stdout), *(open_files(folder) if folder else ())]
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    ours = logging.getLogger("iotdb.ainode.core.inference")
    ours.setLevel(logging.INFO)
    # asyncio's is where an exception in one of our callbacks is reported.
    for log in (ours, logging.getLogger("asyncio")):
        log.propagate, log.handlers = False, list(handlers)
