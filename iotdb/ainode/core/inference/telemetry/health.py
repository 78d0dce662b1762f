from __future__ import annotations

import time
from collections.abc import Callable

_STALLED_AFTER_S = 10


class Health:
    """The node's event loop writes it, and the probes read it from another thread."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._beat_s: float | None = None
        self._unready: str | None = "starting"

    def beat(self, unready: str | None) -> None:
        """The event loop is turning. `unready` is why the node is not ready, if it is not."""
        self._beat_s, self._unready = self._clock(), unready

    def why_unhealthy(self) -> str | None:
        silent_s = 0 if self._beat_s is None else self._clock() - self._beat_s
        return f"stalled for {silent_s:.0f} s" if silent_s > _STALLED_AFTER_S else None

    def why_unready(self) -> str | None:
        return self.why_unhealthy() or self._unready
