"""What the engine is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from .errors import InferenceError, Overloaded, ShuttingDown
from .events import DEFERRED
from .request import Series


@dataclass(slots=True)
class Call:
    """Any number of series, side by side, as the caller sent them."""

    model_id: str
    values: Series
    """[targets + covariates, sum(points)]"""
    points: list[int]
    horizons: list[int]
    options: Mapping[str, str] = field(default_factory=dict)
    covariates: int = 0
    future: Series | None = None
    """[covariates, sum(horizons)], with NaN where a covariate's future is not known."""
    quantiles: tuple[float, ...] = ()
    began_s: float | None = None
    """When its timeout began, if that was before it reached the engine."""
    paced: bool = False
    """Whether its caller waits out an overload, and sends it again."""
    repeats: bool = False
    """Whether its series are windows that a later call is likely to ask for again."""

    @classmethod
    def single(
        cls, model_id: str, series: Series, horizon: int, options: Mapping[str, str]
    ) -> Call:
        return cls(model_id, series, [series.shape[1]], [horizon], options)

    def outcome_of(self, error: InferenceError) -> str:
        waits = self.paced and isinstance(error, Overloaded | ShuttingDown)
        return DEFERRED if waits else error.outcome


@dataclass(slots=True)
class Answer:
    values: Series
    """[targets x (1 + quantiles), sum(horizons)], with NaN for a series that failed.

    A lone series gets what its model gave, which for a detector may have another shape.
    """
    failures: dict[int, InferenceError]
    """By series."""


Result: TypeAlias = Answer | InferenceError
"""An error here is the whole call's."""
Reply: TypeAlias = Callable[[Result], None]
