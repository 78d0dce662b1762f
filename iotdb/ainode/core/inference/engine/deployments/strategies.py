from __future__ import annotations

from collections.abc import Sequence

from ...batching.registry import Strategy


class Strategies:
    """A model's strategies that have failed no self-check. All its pools use the first."""

    def __init__(self, ladder: Sequence[Strategy]) -> None:
        self.remaining = tuple(ladder)
        self.extras = True
        """Whether it may be given quantiles and covariates."""
        self._checked_on: set[str] = set()

    def to_try_on(self, device_id: str) -> tuple[Strategy, ...]:
        """One that has passed on a device is not checked there again after a crash."""
        return self.remaining[:1] if device_id in self._checked_on else self.remaining

    def would_set_back_others(self, passed: Strategy, extras: bool, device_id: str) -> bool:
        return self._is_worse(passed, extras) and bool(self._checked_on - {device_id})

    def adopt(self, passed: Strategy, extras: bool, device_id: str) -> bool:
        """Returns whether that was a step down."""
        if worse := self._is_worse(passed, extras):
            self.remaining = self.remaining[self.remaining.index(passed) :]
            self.extras = extras
            self._checked_on.clear()
        self._checked_on.add(device_id)
        return worse

    def forget(self, device_id: str) -> None:
        self._checked_on.discard(device_id)

    def _is_worse(self, passed: Strategy, extras: bool) -> bool:
        return passed != self.remaining[0] or (self.extras and not extras)
