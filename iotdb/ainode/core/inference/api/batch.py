"""Many series in one array, which is how they travel and are computed."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from .request import DEFAULT_SEED, Request, Series


@dataclass(frozen=True, eq=False)
class Params:
    """What the series of one batch have in common."""

    model_id: str
    targets: int = 1
    covariates: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    seed: int = DEFAULT_SEED
    quantiles: tuple[float, ...] = ()

    @property
    def columns(self) -> int:
        return self.targets + self.covariates

    @property
    def outputs(self) -> int:
        """The rows of an answer: for each target, the point forecast and then its quantiles."""
        return self.targets * (1 + len(self.quantiles))

    @cached_property
    def key(self) -> Hashable:
        """Equal for parameters that mean the same."""
        options = tuple(sorted(self.options.items()))
        return self.model_id, self.targets, self.covariates, options, self.seed, self.quantiles

    def request(
        self, request_id: int, values: Series, horizon: int, future: Series | None = None
    ) -> Request:
        past = values[self.targets :] if self.covariates else None
        return Request(
            request_id,
            self.model_id,
            values[: self.targets],
            horizon,
            self.options,
            self.seed,
            self.quantiles,
            past,
            future,
        )


@dataclass(slots=True, eq=False)
class Batch:
    """Series side by side. The lengths are lists, which cost a batch of one nothing."""

    params: Params
    values: Series
    """[targets + covariates, sum(points)]"""
    points: list[int]
    horizons: list[int]
    future: Series | None = None
    """[covariates, sum(horizons)], with NaN where a covariate's future is not known."""

    @classmethod
    def of(cls, request: Request) -> Batch:
        values, past = request.series, request.past_covariates
        params = Params(
            request.model_id,
            request.targets,
            request.columns - request.targets,
            request.options,
            request.seed,
            request.quantiles,
        )
        values = values if past is None else np.concatenate([values, past])
        return cls(params, values, [request.points], [request.horizon], request.future_covariates)

    @classmethod
    def join(cls, batches: Sequence[Batch]) -> Batch:
        """Batches with equal parameters."""
        if len(batches) == 1:
            return batches[0]
        params = batches[0].params
        return cls(
            params,
            np.concatenate([batch.values for batch in batches], axis=1),
            [points for batch in batches for points in batch.points],
            [horizon for batch in batches for horizon in batch.horizons],
            np.concatenate([b.known_future() for b in batches], axis=1)
            if params.covariates
            else None,
        )

    def __len__(self) -> int:
        return len(self.points)

    def split(self, counts: Sequence[int]) -> list[Batch]:
        """Consecutive views that hold these many series."""
        if len(counts) == 1:
            return [self]
        ends, bounds = list(accumulate(counts)), self.bounds()
        return [self.cut(end - count, end, bounds) for count, end in zip(counts, ends, strict=True)]

    def bounds(self) -> tuple[list[int], list[int]]:
        """Where each series begins in the values and in an answer, and where the last one ends."""
        return list(accumulate(self.points, initial=0)), list(accumulate(self.horizons, initial=0))

    def cut(self, start: int, stop: int, bounds: tuple[list[int], list[int]]) -> Batch:
        inputs, outputs = bounds
        return Batch(
            self.params,
            self.values[:, inputs[start] : inputs[stop]],
            self.points[start:stop],
            self.horizons[start:stop],
            None if self.future is None else self.future[:, outputs[start] : outputs[stop]],
        )

    def known_future(self) -> Series:
        if self.future is None:
            return np.full((self.params.covariates, sum(self.horizons)), np.nan)
        return self.future

    def request(self, request_id: int) -> Request:
        """A batch of one, as a `Batcher` sees it."""
        (horizon,) = self.horizons
        return self.params.request(request_id, self.values, horizon, self.future)
