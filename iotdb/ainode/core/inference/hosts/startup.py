"""What every command does first: read the settings, and pick the host."""

from __future__ import annotations

import importlib.util
import logging
import sys
from logging.handlers import TimedRotatingFileHandler
from pathlib import Path

from ..batching.registry import find_batcher
from ..scheduler.registry import find_scheduler
from ..tuning import keys
from ..tuning.derive import load_settings
from ..tuning.probe import Resources
from ..tuning.settings import Settings
from .identity import StartError

LOG_FILE = "log_ainode_batching.log"
_LOG_DAYS = 30


def read_settings(home: Path, resources: Resources) -> Settings:
    """Raises SettingsError."""
    return load_settings(
        home, resources, {keys.SCHEDULER: find_scheduler, keys.BATCHER: _check_batcher}
    )


def _check_batcher(name: str) -> None:
    if name != "auto":
        find_batcher(name)


def stock_is_present() -> bool:
    return importlib.util.find_spec("iotdb.ainode.core.ai_node") is not None


def start_logging(folder: Path | None) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stdout)]
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = TimedRotatingFileHandler(folder / LOG_FILE, "midnight", 1, _LOG_DAYS, "utf-8")
        except OSError as error:
            raise StartError(f"Cannot write the log (ain_logs_dir): {error}") from None
        handlers.append(file)
    log = logging.getLogger("iotdb.ainode.core.inference")
    log.setLevel(logging.INFO)
    log.propagate = False
    log.handlers = handlers
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
