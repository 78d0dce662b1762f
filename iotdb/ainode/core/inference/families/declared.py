from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..api import ModelFacts, Request, Series
from ..api.options import one_of
from .padding import to_the_longest

CONFIG_KEY = "ainode_batching"
_CHOICES = {"inputs": ("same", "any", "left_pad_nan"), "horizons": ("same", "prefix")}


@dataclass(frozen=True, kw_only=True)
class DeclaredFacts(ModelFacts):
    """A user's model: identical shapes, unless its config.json declares a wider rule."""

    inputs: str = "same"
    horizons: str = "same"

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        rule = config.get(CONFIG_KEY, {})
        if not isinstance(rule, dict) or not set(rule) <= set(_CHOICES):
            raise ValueError(f'"{CONFIG_KEY}" must be an object with the keys inputs and horizons')
        chosen: dict[str, Any] = {}
        for name, value in rule.items():
            try:
                chosen[name] = one_of(_CHOICES[name])(str(value))
            except ValueError as expected:
                raise ValueError(f'"{CONFIG_KEY}.{name}" must be {expected}') from None
        if set(chosen.values()) <= {"same"}:
            return cls()
        return cls(**chosen, strategies=("padded", "exact", "single"))

    def forecasts_across_gaps(self, series: Series, options: Mapping[str, Any]) -> bool:
        """Nothing says that its pipeline takes NaN, so only NaN that a caller sent reaches it."""
        return False

    def merge_key(self, request: Request) -> Hashable:
        return (
            request.targets,
            request.points if self.inputs == "same" else None,
            request.horizon if self.horizons == "same" else None,
        )

    def pad(self, inputs: Sequence[Series]) -> list[Series]:
        if self.inputs != "left_pad_nan":
            return list(inputs)
        return to_the_longest(inputs)

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        return [*super().probes(), (1, 96, 48, {}), (1, 200, 24, {})]
