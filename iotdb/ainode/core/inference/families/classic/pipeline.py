"""Runs the classic models' fits, in float64. Only their workers import it, and without torch."""

from __future__ import annotations

import functools
import pkgutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from ...api import Batch, Request, Series
from . import FACTS


class ClassicPipeline:
    """Answers requests for any of the classic models."""

    takes_requests = True

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        """Return each request's answer."""
        # The libraries warn of each fit that does not converge, but cannot say for which request.
        with warnings.catch_warnings(action="ignore"):
            return [_answer(request) for request in requests]

    def forecast_batch(self, batch: Batch) -> Series:
        """Return the forecasts of all the batch's series, side by side."""
        if len(batch) > 1 and FACTS[batch.params.model_id].fits_whole_arrays:
            return self._forecast_by_shape(batch)
        requests = [batch.request(index, index) for index in range(len(batch))]
        return np.concatenate(self.forecast(requests), axis=1)

    def _forecast_by_shape(self, batch: Batch) -> Series:
        """Forecast the series of equal length and horizon together, as one request's targets."""
        by_shape: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for index, shape in enumerate(zip(batch.points, batch.horizons, strict=True)):
            by_shape[shape].append(index)
        outputs = batch.params.outputs
        forecasts = np.empty(batch.answer_shape)
        for (points, horizon), members in by_shape.items():
            indices = np.array(members)
            values = batch.values[0, batch.history.positions(indices)].reshape(-1, points)
            (answer,) = self.forecast([replace(batch.request(0, members[0]), series=values)])
            by_output = answer.reshape(-1, outputs, horizon).swapaxes(0, 1)
            forecasts[:, batch.future.positions(indices)] = by_output.reshape(outputs, -1)
        return forecasts


def open_pipeline(model_id: str, device: str, folder: str) -> ClassicPipeline:
    """Return the pipeline, with this model's libraries loaded."""
    pipeline = ClassicPipeline()
    # A trial fit imports what this model needs. During a request, the imports would delay it, and
    # could be interrupted.
    pipeline.forecast([Request(-1, model_id, 2 + np.sin(np.arange(32.0))[None], 1)])
    # Each worker has one core, and BLAS threads that spin would take the others'.
    threadpool_limits(1)
    return pipeline


@functools.cache
def _fit_function(model_id: str) -> Callable[[Request], Series]:
    return pkgutil.resolve_name(f"{__package__}.fits.{FACTS[model_id].fit_function}")


def _answer(request: Request) -> Series:
    FACTS[request.model_id].check_values(request.series, request.options)
    fit = _fit_function(request.model_id)
    try:
        return fit(request)
    except (ValueError, IndexError, ArithmeticError) as error:
        raise ValueError(
            f"it cannot be fitted to this input. Try more rows or a simpler model ({error})"
        ) from error
