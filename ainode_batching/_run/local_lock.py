"""Turns away a second start on this machine without IoTDB, whose query threads may all be busy."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator

from .._cache import cache_folder
from .progress import AlreadyRunning


@contextlib.contextmanager
def local_lock(job: str, name: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # Without a folder to write to, the progress table still does it.
        with contextlib.suppress(OSError):
            (folder := cache_folder() / "runs").mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((folder / job).open("a+"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                holder = f"process {(folder / job).read_text()} on this machine"
                raise AlreadyRunning(f"{name} is already running, as {holder}.") from None
            file.truncate(0)
            print(os.getpid(), end="", file=file, flush=True)
        yield
