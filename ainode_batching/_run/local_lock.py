"""Refuses a second start on this machine without asking IoTDB, whose query threads may be busy."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator

from .._cache import cache_folder
from .progress import AlreadyRunning


@contextlib.contextmanager
def local_lock(job: str, name: str) -> Iterator[None]:
    """Hold the job on this machine. Raises AlreadyRunning if another process does."""
    with contextlib.ExitStack() as stack:
        # If the folder is full or cannot be written, the progress table still guards the job.
        with contextlib.suppress(OSError):
            path = cache_folder() / "runs" / job
            path.parent.mkdir(parents=True, exist_ok=True)
            # A buffer would keep what a full disk refused, and fail again when it is closed.
            file = stack.enter_context(path.open("ab", buffering=0))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                holder = f"process {pid}" if (pid := path.read_text()) else "another process"
                raise AlreadyRunning(
                    f"{name} is already running, as {holder} on this machine."
                ) from None
            file.truncate(0)
            file.write(str(os.getpid()).encode())
        yield
