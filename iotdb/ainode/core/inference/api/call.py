"""The engine's input, a `Call`, and its output, an `Answer` or an error."""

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
    """When its timeout started to run, if that was before it reached the engine."""
    from_fleet: bool = False
    """Whether it comes from a fleet function, whose client waits out an overload and resends it.

    Such a call has no batch deadline to miss, and the metrics count it apart from single calls.
    """
    repeats: bool = False
    """Whether its series are windows that a later call is likely to ask for again."""

    @classmethod
    def single(
        cls, model_id: str, series: Series, horizon: int, options: Mapping[str, str]
    ) -> Call:
        """Build a call for one series of shape [targets, points], with no covariates."""
        targets, points = series.shape
        params = Params(model_id, targets, 0, options)
        return cls(Batch(params, Ragged(series, [0, points]), _single_future(horizon)))

    @property
    def model_id(self) -> str:
        """The id of the model to run."""
        return self.batch.params.model_id

    @property
    def options(self) -> Mapping[str, str]:
        """The options, as the text that the caller sent."""
        return self.batch.params.options

    @property
    def covariates(self) -> int:
        """The number of covariate columns."""
        return self.batch.params.covariates

    @property
    def quantiles(self) -> tuple[float, ...]:
        """The quantile levels to forecast."""
        return self.batch.params.quantiles

    @property
    def values(self) -> Series:
        """The input of all series, side by side."""
        return self.batch.history.values

    @property
    def points(self) -> list[int]:
        """The input length of each series."""
        return self.batch.points

    @property
    def horizons(self) -> list[int]:
        """The number of steps to forecast for each series."""
        return self.batch.horizons

    def with_params(self, **changes: Any) -> Call:
        """Return a copy of the call with these fields of its `Params` replaced."""
        params = replace(self.batch.params, **changes)
        return replace(self, batch=replace(self.batch, params=params))

    def outcome_label(self, error: InferenceError) -> str:
        """Return the `outcome` label under which the metrics count this error of the call."""
        will_retry = self.from_fleet and isinstance(error, Overloaded | ShuttingDown)
        return DEFERRED if will_retry else error.outcome


@functools.lru_cache(maxsize=64)
def _single_future(horizon: int) -> Ragged:
    # numpy would raise on a negative horizon. It is let through, so that the engine refuses it.
    return Ragged(np.empty((0, max(horizon, 0))), [0, horizon])


@dataclass(slots=True)
class Answer:
    """The forecasts of a call's series, and the errors of those that failed."""

    forecasts: Ragged
    """The forecasts, with `Params.outputs` rows. A series that failed has NaN.

    A call of one series gets the model's output as it is. A detector's may have another shape.
    """
    failures: dict[int, InferenceError]
    """The error of each failed series, by its index in the call."""

    @classmethod
    def concat(cls, parts: Sequence[Answer]) -> Answer:
        """Join the answers to consecutive slices of a call into the answer to the whole call."""
        failures: dict[int, InferenceError] = {}
        start = 0
        for part in parts:
            failures |= {start + index: error for index, error in part.failures.items()}
            start += len(part.forecasts)
        return cls(Ragged.concat([part.forecasts for part in parts]), failures)

    @property
    def values(self) -> Series:
        """The forecasts of all series, side by side."""
        return self.forecasts.values


Result: TypeAlias = Answer | InferenceError
"""The end of a call. An error here means that the whole call failed."""
Reply: TypeAlias = Callable[[Result], None]
