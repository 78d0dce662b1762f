"""Measure how far the forecasts of our own classic fits lie from those of statsmodels.

python benchmarks/classic_differences.py ETTh1.csv

Each model is fitted to 336 rows, and forecasts the next 24. Differences and errors are in standard
deviations of the input.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from statsmodels.tsa.holtwinters import ExponentialSmoothing
from statsmodels.tsa.statespace.sarimax import SARIMAX

from ainode_batching._harness.local.fleet import sensor
from iotdb.ainode.core.inference.api import Request
from iotdb.ainode.core.inference.families.classic.pipeline import ClassicPipeline

ROWS = 336
HORIZON = 24
WINDOWS_PER_COLUMN = 20


def fit_smoothing(history):
    return ExponentialSmoothing(history).fit(use_brute=False)


def fit_seasonal_smoothing(history):
    return ExponentialSmoothing(history, seasonal="add", seasonal_periods=24).fit(use_brute=False)


def fit_autoregression(history):
    return SARIMAX(history, trend="c").fit(disp=False)


# Each has our model's id and options, and the same model in statsmodels.
MODELS = [
    ("exponential_smoothing", {}, fit_smoothing),
    ("holtwinters", {"sp": 24}, fit_seasonal_smoothing),
    ("arima", {}, fit_autoregression),
]


def make_windows(file):
    """Return each set of windows by name, as [windows, ROWS + HORIZON]."""
    length = ROWS + HORIZON
    columns = pd.read_csv(file, index_col=0).to_numpy(float).T
    starts = np.linspace(0, columns.shape[1] - length, WINDOWS_PER_COLUMN).astype(int)
    sensors = np.array([sensor(number, length) for number in range(200)])
    return {
        "generated sensors": sensors,
        "the file": np.concatenate([columns[:, start : start + length] for start in starts]),
        "sensors near a million": 1e6 + 1e3 * sensors[:50],
    }


def compare(windows, model_id, options, fit):
    """Return the largest difference between the forecasts, and the change in their mean error."""
    histories, actual = np.split(windows, [ROWS], axis=1)
    requests = [Request(0, model_id, history[None], HORIZON, options) for history in histories]
    ours = np.concatenate(ClassicPipeline().forecast(requests))
    theirs = np.array([fit(history).forecast(HORIZON) for history in histories])
    spread = histories.std(axis=1, keepdims=True)
    our_error = (np.abs(ours - actual) / spread).mean()
    their_error = (np.abs(theirs - actual) / spread).mean()
    return (np.abs(ours - theirs) / spread).max(), our_error / their_error - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a CSV with a time column and then series, as ETTh1 has")
    warnings.simplefilter("ignore")
    for name, windows in make_windows(parser.parse_args().file).items():
        for model_id, options, fit in MODELS:
            difference, change = compare(windows, model_id, options, fit)
            print(f"{name}, {model_id}: largest difference {difference:.4f}, error {change:+.2%}")
