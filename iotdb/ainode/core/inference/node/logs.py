"""The log, and the error log."""

from __future__ import annotations

import logging
import sys
from logging.handlers import TimedRotatingFileHandler
from pathlib import Path

from .identity import StartError

LOG_FILE = "log_ainode_batching.log"
_LEVELS = {LOG_FILE: logging.INFO, "log_ainode_batching_error.log": logging.ERROR}
_DAYS_KEPT = 30

_files: list[logging.Handler] = []


def start(folder: Path | None) -> None:
    """On the console, and in the folder if there is one."""
    if folder:
        _open_files(folder)
    handlers = [logging.StreamHandler(sys.stdout), *_files]
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    ours = logging.getLogger("iotdb.ainode.core.inference")
    ours.setLevel(logging.INFO)
    # asyncio's is where an exception in one of our callbacks is reported.
    for log in (ours, logging.getLogger("asyncio")):
        log.propagate, log.handlers = False, list(handlers)


def _open_files(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, level in _LEVELS.items():
            file = TimedRotatingFileHandler(folder / name, "midnight", 1, _DAYS_KEPT, "utf-8")
            file.setLevel(level)
            _files.append(file)
    except OSError as error:
        raise StartError(f"Cannot write the log (ain_logs_dir): {error}") from None


def reopen() -> None:
    """For logrotate. A closed file is opened again by its next line."""
    for file in _files:
        file.close()


def record_error(text: str) -> None:
    """Not on the console, for what the command prints there itself."""
    for file in _files:
        file.handle(logging.LogRecord(__name__, logging.ERROR, "", 0, text, (), None))
