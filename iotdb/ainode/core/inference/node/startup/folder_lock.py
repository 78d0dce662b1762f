"""One node at a time in a home folder: a start deletes what looks left over there."""

from __future__ import annotations

import contextlib
import fcntl
import os

import psutil

from ...tuning.settings import Settings
from ..errors import StartError
from .logs import LOG_FILE

_ADVICE = "Stop that node, or give this one its own."


def lock_folders(settings: Settings) -> None:
    """Until this process ends, however it does. Raises StartError.

    The locks are on the folders themselves, so they hold by any path, and leave no file behind.
    """
    folders = {settings.path(key).resolve(): key for key in ("ain_system_dir", "ain_models_dir")}
    folders[settings.home.resolve()] = "the home folder"
    _refuse_shared_log(settings)
    # Those that exist come first, so that a node which is refused has made none.
    for folder in sorted(folders, key=lambda folder: not os.path.exists(folder)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            what = f"{folder} ({folders[folder]})"
            raise StartError(f"Another AINode is using {what}. {_ADVICE}") from None
        except OSError:
            # A read-only disk, or one without locks. The first write to it names any fault.
            continue


def _refuse_shared_log(settings: Settings) -> None:
    """A node of an earlier release takes no lock, but keeps its log open."""
    log = os.path.realpath(settings.path("ain_logs_dir") / LOG_FILE)
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(psutil.Error, OSError):
            files = process.open_files() if "start" in (process.info["cmdline"] or ()) else []
            # The first three may be this node's own console, sent there by a shell.
            if any(file.path == log and file.fd > 2 for file in files):
                raise StartError(
                    f"Another AINode is using this home folder, or its ain_logs_dir: "
                    f"process {process.pid} writes {log}. {_ADVICE}"
                )
