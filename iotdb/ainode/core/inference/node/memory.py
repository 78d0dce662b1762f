from __future__ import annotations

from collections.abc import Callable

from ..api.errors import Overloaded
from ..api.units import size_text
from ..fleet.limits import MAX_OPEN_BYTES


class FleetMemory:
    """Keeps what open fleet calls hold within one limit."""

    def __init__(self) -> None:
        self._held_bytes = 0

    def reserve(self, size_bytes: int) -> Callable[[], None]:
        """Returns how to give it back, once. Raises Overloaded."""
        if self._held_bytes + size_bytes > MAX_OPEN_BYTES:
            raise Overloaded(
                f"open fleet calls fill their {size_text(MAX_OPEN_BYTES)}. Retry in 1 s."
            )
        self._held_bytes += size_bytes

        def release() -> None:
            self._held_bytes -= size_bytes

        return release
