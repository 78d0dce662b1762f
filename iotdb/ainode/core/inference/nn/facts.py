from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..api import Footprint, ModelFacts, Request

FLOAT_BYTES = 4
ALL_STRATEGIES = ("packed", "padded", "exact", "single")


@dataclass(frozen=True, kw_only=True)
class PackableFacts(ModelFacts):
    """A transformer for which we have an executor."""

    fills_horizon: bool = True
    strategies: tuple[str, ...] = ALL_STRATEGIES
    layers: int
    width: int
    heads: int
    executor: str = ""
    """`module:Class`, which the family fills in."""
    unsupported: str | None = None
    """Why the executor cannot run this checkpoint's config."""

    def footprint(self, request: Request) -> Footprint:
        """Under the packed strategy. It depends on the request's shape, never on its values."""
        passes, held_bytes = self.passes(request), self.held_bytes(request)
        return Footprint((), request.columns, passes, held_bytes=held_bytes, slices=self.layers)

    def held_bytes(self, request: Request) -> int:
        """The hidden states of a pass that pauses between layers."""
        return max(self.passes(request)) * self.width * FLOAT_BYTES


def packable(facts: ModelFacts) -> PackableFacts:
    if not isinstance(facts, PackableFacts):
        raise TypeError("this model has no packed executor")
    return facts


def first_unmet(requirements: Mapping[str, bool]) -> str | None:
    return next((f"it needs {text}" for text, met in requirements.items() if not met), None)
