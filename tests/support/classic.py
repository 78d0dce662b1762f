"""sktime, called directly, with the defaults of stock AINode's classic models."""

import pkgutil
import warnings

import numpy as np
import pandas as pd

FORECASTERS = {
    "arima": "arima:ARIMA",
    "holtwinters": "exp_smoothing:ExponentialSmoothing",
    "exponential_smoothing": "exp_smoothing:ExponentialSmoothing",
    "naive_forecaster": "naive:NaiveForecaster",
    "stl_forecaster": "trend:STLForecaster",
}
DETECTORS = {
    "gaussian_hmm": "hmm_learn:GaussianHMM",
    "gmm_hmm": "hmm_learn:GMMHMM",
    "stray": "stray:STRAY",
}
CLASSIC = [*FORECASTERS, *DETECTORS]


def estimator_class(model):
    if model in DETECTORS:
        return pkgutil.resolve_name(f"sktime.detection.{DETECTORS[model]}")
    return pkgutil.resolve_name(f"sktime.forecasting.{FORECASTERS[model]}")


def by_sktime(model, series, horizon=None, quantiles=(), **arguments):
    """A row of labels, or a row of forecasts and one for each quantile."""
    kind, series = estimator_class(model), pd.Series(series)
    if kind.__name__ == "ExponentialSmoothing":
        arguments = {"use_brute": False, **arguments}
    if model == "stray":
        series = (series - series.min()) / (series.max() - series.min())
    np.random.seed(2021)
    with warnings.catch_warnings(action="ignore"):
        if model in DETECTORS:
            return np.array([np.ravel(kind(**arguments).fit_transform(series))], float)
        fitted = kind(**arguments).fit(series, fh=np.arange(horizon) + 1)
        bands = [np.ravel(fitted.predict_quantiles(alpha=level)) for level in quantiles]
        return np.array([fitted.predict(), *bands], float)
