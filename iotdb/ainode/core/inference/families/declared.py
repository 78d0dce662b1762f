"""The facts of a model of unknown architecture, which its config.json may declare."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..api import ModelFacts, Request, Series
from ..api.options import one_of
from .padding import pad_to_longest

CONFIG_KEY = "ainode_batching"
_CHOICES = {"inputs": ("same", "any", "left_pad_nan"), "horizons": ("same", "prefix")}
_EXAMPLE_RULE = '{"inputs": "left_pad_nan", "horizons": "prefix"}'


@dataclass(frozen=True, kw_only=True)
class DeclaredFacts(ModelFacts):
    """A user's model. Only equal shapes share a batch, unless its config declares a wider rule."""

    inputs: str = "same"
    """Which input lengths may share a batch.

    With "same", only equal ones do. With "any", the pipeline takes a list of unequal lengths. With
    "left_pad_nan", leading NaNs do not change its answer, so shorter inputs are padded with them.
    """
    horizons: str = "same"
    """Which horizons may share a batch.

    With "same", only equal ones do. With "prefix", all do, since a shorter horizon's answer is the
    start of a longer one's.
    """

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        """Read the declared rule, if there is one. Raise ValueError if it is malformed."""
        rule = config.get(CONFIG_KEY, {})
        if not isinstance(rule, dict) or not set(rule) <= set(_CHOICES):
            raise ValueError(
                f'"{CONFIG_KEY}" must be an object with the keys inputs and horizons, such as '
                f"{_EXAMPLE_RULE}, but it is {rule!r}"
            )
        chosen: dict[str, Any] = {}
        for name, value in rule.items():
            try:
                chosen[name] = one_of(_CHOICES[name])(str(value))
            except ValueError as expected:
                raise ValueError(
                    f'"{CONFIG_KEY}.{name}" must be {expected}, but it is {value!r}'
                ) from None
        if set(chosen.values()) <= {"same"}:
            return cls()
        return cls(**chosen, strategies=("padded", "exact", "single"))

    def forecasts_across_gaps(self, series: Series, options: Mapping[str, Any]) -> bool:
        """Return False, since nothing says that the pipeline takes NaN.

        So the only NaN that reaches it is one that a caller sent.
        """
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
        return pad_to_longest(inputs)

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        # Another horizon and another length put the declared rule to the test.
        return [*super().probes(), (1, 96, 48, {}), (1, 200, 24, {})]
