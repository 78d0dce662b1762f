"""Fits sktime's estimators, in float64. Imported in the classic workers only, without torch."""

from __future__ import annotations

import logging
import pkgutil
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.preprocessing import minmax_scale
from threadpoolctl import threadpool_limits

from ...api import Request, Series
from . import FACTS
from .detectors import StrayFacts


class ClassicPipeline:
    takes_requests = True

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        # The libraries warn of every fit that stops short, and nobody could tell whose it was.
        with warnings.catch_warnings(action="ignore"):
            return [_answer(request) for request in requests]


def open_pipeline(model_id: str, device: str, folder: str) -> ClassicPipeline:
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    pipeline = ClassicPipeline()
    # A first fit imports what this model needs, which would delay a request or be interrupted.
    pipeline.forecast([Request(-1, model_id, 2 + np.sin(np.arange(32.0))[None], 1)])
    # Each worker has one core, and BLAS threads that spin would take the others'.
    threadpool_limits(1)
    return pipeline


def _answer(request: Request) -> Series:
    facts, (values,) = FACTS[request.model_id], request.series
    facts.check_values(values, request.options)
    estimator = pkgutil.resolve_name(f"sktime.{facts.estimator}")(
        **facts.arguments(request.options)
    )
    if isinstance(facts, StrayFacts):
        values = minmax_scale(values)
    try:
        if facts.labels_rows:
            labels = estimator.fit_transform(pd.Series(values))
            return np.asarray(labels, np.float64).reshape(1, -1)
        return _forecast(estimator, values, request)
    except (ValueError, IndexError, ArithmeticError) as error:
        raise ValueError(
            f"it cannot be fitted to this input. Try more rows or a simpler model ({error})"
        ) from error


def _forecast(forecaster: Any, values: Series, request: Request) -> Series:
    # To sktime, step 0 is the last row of the input.
    steps = range(1, request.horizon + 1)
    point = np.asarray(forecaster.fit(pd.Series(values)).predict(steps), np.float64)
    if not request.quantiles:
        return point[None]
    if (bands := FACTS[request.model_id].own_quantiles(values, point, request)) is None:
        bands = np.transpose(forecaster.predict_quantiles(steps, alpha=list(request.quantiles)))
    return np.vstack([point, bands]).astype(np.float64)
