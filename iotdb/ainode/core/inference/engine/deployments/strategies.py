"""Tracks which batching strategies a model may still use."""

from __future__ import annotations

from collections.abc import Sequence

from ...batching.registry import Strategy


class Strategies:
    """A model's strategies that have failed no self-check. All its pools use the first."""

    def __init__(self, strategies: Sequence[Strategy]) -> None:
        self.remaining = tuple(strategies)
        self.takes_extras = True
        """Whether the first strategy may be given "extras", which are quantiles and covariates."""
        self._checked_on: set[str] = set()

    def to_try_on(self, device_id: str) -> tuple[Strategy, ...]:
        """Return the strategies that a new process on this device should try.

        If the first has already passed there, it is the only one, and so it is not checked again.
        """
        return self.remaining[:1] if device_id in self._checked_on else self.remaining

    def would_set_back_others(self, passed: Strategy, takes_extras: bool, device_id: str) -> bool:
        """Return whether this self-check result is worse than what other devices have passed."""
        return self._is_worse(passed, takes_extras) and bool(self._checked_on - {device_id})

    def adopt(self, passed: Strategy, takes_extras: bool, device_id: str) -> bool:
        """Record the strategy that passed on this device. Return whether it is a step down."""
        worse = self._is_worse(passed, takes_extras)
        if worse:
            self.remaining = self.remaining[self.remaining.index(passed) :]
            self.takes_extras = takes_extras
            self._checked_on.clear()
        self._checked_on.add(device_id)
        return worse

    def forget(self, device_id: str) -> None:
        """Forget that a strategy has passed on this device."""
        self._checked_on.discard(device_id)

    def _is_worse(self, passed: Strategy, takes_extras: bool) -> bool:
        return passed != self.remaining[0] or (self.takes_extras and not takes_extras)
