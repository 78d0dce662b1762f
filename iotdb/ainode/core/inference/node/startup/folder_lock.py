"""One node at a time in a home folder: a start deletes what looks left over there."""

from __future__ import annotations

import fcntl
import os

from ...tuning.settings import Settings
from ..errors import StartError

_ADVICE = "Stop that node, or give this one its own."


def lock_folders(settings: Settings) -> None:
    """Until this process ends, however it does. Raises StartError.

    The locks are on the folders themselves, so they hold by any path, and leave no file behind.
    """
    folders = {settings.path(key).resolve(): key for key in ("ain_system_dir", "ain_models_dir")}
    folders[settings.home.resolve()] = "the home folder"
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
