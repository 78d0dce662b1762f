"""Fits sktime's estimators, in float64. Imported in the classic workers only, without torch."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence
from typing import Any

# sktime would import these in the middle of somebody's request.
import hmmlearn.hmm  # noqa: F401
import numpy as np
import pandas as pd
import pmdarima  # noqa: F401
from sklearn.preprocessing import minmax_scale
from sktime.detection.hmm_learn import GMMHMM, GaussianHMM
from sktime.detection.stray import STRAY
from sktime.forecasting.arima import ARIMA
from sktime.forecasting.exp_smoothing import ExponentialSmoothing
from sktime.forecasting.naive import NaiveForecaster
from sktime.forecasting.trend import STLForecaster
from threadpoolctl import threadpool_limits

from ...api import Request, Series
from . import FACTS

_FORECASTERS = ARIMA, ExponentialSmoothing, NaiveForecaster, STLForecaster
_ESTIMATORS = {kind.__name__: kind for kind in (*_FORECASTERS, GaussianHMM, GMMHMM, STRAY)}


class ClassicPipeline:
    """Serves all the classic models, each request by the one that it names."""

    takes_requests = True

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        # The libraries warn of every fit that stops short, and nobody could tell whose it was.
        with warnings.catch_warnings(action="ignore"):
            return [_answer(request) for request in requests]


def open_pipeline(model_id: str, device: str, folder: str) -> ClassicPipeline:
    # Each worker has one core, and BLAS threads that spin would take the others'.
    threadpool_limits(1)
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    return ClassicPipeline()


def _answer(request: Request) -> Series:
    facts, (values,) = FACTS[request.model_id], request.series
    facts.check_values(values, request.options)
    np.random.seed(request.seed % 2**32)
    estimator = _ESTIMATORS[facts.estimator](**facts.arguments(request.options))
    try:
        if facts.labels_rows:
            return _labels(estimator, values)
        return _forecast(estimator, values, request)
    except (ValueError, IndexError, ArithmeticError) as error:
        raise ValueError(
            f"it cannot be fitted to this input. Try more rows or a simpler model ({error})"
        ) from error


def _forecast(forecaster: Any, values: Series, request: Request) -> Series:
    # To sktime, step 0 is the last row of the input.
    steps = range(1, request.horizon + 1)
    columns = [forecaster.fit(pd.Series(values)).predict(steps)]
    if request.quantiles:
        columns.append(forecaster.predict_quantiles(steps, alpha=list(request.quantiles)))
    return np.column_stack(columns).astype(np.float64).T


def _labels(detector: Any, values: Series) -> Series:
    if isinstance(detector, STRAY):
        values = minmax_scale(values)
    return np.asarray(detector.fit_transform(pd.Series(values)), np.float64).reshape(1, -1)
