"""What the engine is given, and what it gives back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from .batch import Batch, Params
from .errors import InferenceError, Overloaded, ShuttingDown
from .events import DEFERRED
from .ragged import Ragged
from .request import Series


@dataclass(slots=True)
class Call:
    """A batch as its caller sent it, and how that caller waits for the answer."""

    batch: Batch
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
        targets, points = series.shape
        params = Params(model_id, targets, 0, options)
        return cls(Batch(params, Ragged(series, [0, points]), _single_future(horizon)))

    @property
    def model_id(self) -> str:
        return self.batch.params.model_id

    @property
    def options(self) -> Mapping[str, str]:
        return self.batch.params.options

    @property
    def covariates(self) -> int:
        return self.batch.params.covariates

    @property
    def quantiles(self) -> tuple[float, ...]:
        return self.batch.params.quantiles

    @property
    def values(self) -> Series:
        return self.batch.history.values

    @property
    def points(self) -> list[int]:
        return self.batch.points

    @property
    def horizons(self) -> list[int]:
        return self.batch.horizons

    def with_params(self, **changes: Any) -> Call:
        """The same call, with these fields of its `Params` replaced."""
        params = replace(self.batch.params, **changes)
        return replace(self, batch=replace(self.batch, params=params))

    def outcome_of(self, error: InferenceError) -> str:
        waits = self.paced and isinstance(error, Overloaded | ShuttingDown)
        return DEFERRED if waits else error.outcome


@functools.lru_cache(maxsize=64)
def _single_future(horizon: int) -> Ragged:
    # A negative horizon is for the engine to refuse, but numpy would raise on it here.
    return Ragged(np.empty((0, max(horizon, 0))), [0, horizon])


@dataclass(slots=True)
class Answer:
    forecasts: Ragged
    """It has `Params.outputs` rows, and NaN for a series that failed.

    A lone series gets what its model gave, which for a detector may have another shape.
    """
    failures: dict[int, InferenceError]
    """By the index of the series."""

    @classmethod
    def concat(cls, parts: Sequence[Answer]) -> Answer:
        """The answer to a call, from the answers to its consecutive slices."""
        failures: dict[int, InferenceError] = {}
        start = 0
        for part in parts:
            failures |= {start + index: error for index, error in part.failures.items()}
            start += len(part.forecasts)
        return cls(Ragged.concat([part.forecasts for part in parts]), failures)

    @property
    def values(self) -> Series:
        return self.forecasts.values


Result: TypeAlias = Answer | InferenceError
"""An error here is the whole call's."""
Reply: TypeAlias = Callable[[Result], None]
