"""The log, and the error log."""

from __future__ import annotations

import logging
from logging.handlers import TimedRotatingFileHandler
from pathlib import Path

from .identity import StartError

_LEVELS = {"log_ainode_batching.log": logging.INFO, "log_ainode_batching_error.log": logging.ERROR}
_DAYS_KEPT = 30

_files: list[logging.Handler] = []


def open_files(folder: Path) -> list[logging.Handler]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, level in _LEVELS.items():
            file = TimedRotatingFileHandler(folder / name, "midnight", 1, _DAYS_KEPT, "utf-8")
            file.setLevel(level)
            _files.append(file)
    except OSError as error:
        raise StartError(f"Cannot write the log (ain_logs_dir): {error}") from None
    return _files


def reopen() -> None:
    """For logrotate. A closed file is opened again by its next line."""
    for file in _files:
        file.close()


def record_error(text: str) -> None:
    """Not on the console, for what the command prints there itself."""
    for file in _files:
        file.handle(logging.LogRecord(__name__, logging.ERROR, "", 0, text, (), None))
