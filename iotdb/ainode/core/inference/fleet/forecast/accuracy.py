"""How far a backtest's forecasts lie from what came, and the baseline that a model should beat."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...api import Series

METRICS = "mae", "rmse", "mase", "bias", "pinball", "coverage"


def seasonal_naive(values: Series, starts: Sequence[int], horizon: int, season: int) -> Series:
    """[windows, horizon]: each step's latest value at its place in the season, or else at any."""
    places = np.where(np.isnan(values), -1, np.arange(len(values)))
    padded = np.pad(places, (season, -len(values) % season), constant_values=-1)
    in_phase = np.maximum.accumulate(padded.reshape(-1, season)).ravel()
    firsts = np.array(starts)[:, None]
    found = in_phase[firsts + np.arange(horizon) % season]
    latest = np.append(-1, np.maximum.accumulate(places))[firsts]
    return np.append(values, np.nan)[np.where(found < 0, latest, found)]


def scales(values: Series, starts: Sequence[int], season: int) -> Series:
    """For each window: the mean change from one season to the next, in all that came before."""
    changes = np.abs(values[season:] - values[:-season])
    known = np.isfinite(changes)
    sums, counts = (
        np.append(0, np.cumsum(terms)) for terms in (np.where(known, changes, 0), known)
    )
    before = (np.array(starts) - season).clip(0)
    return sums[before] / counts[before]


def metrics(
    actual: Series, forecasts: Series, levels: Sequence[float], scale: Series
) -> list[float]:
    """`actual` is [windows, steps], and `forecasts` has the point and then each level, like it."""
    known = ~np.isnan(actual)
    errors, scored = forecasts[0] - actual, known.any(axis=1)
    each_window = np.where(known, np.abs(errors), 0).sum(axis=1)[scored] / known.sum(axis=1)[scored]
    mase, errors = np.mean(each_window / scale[scored]), errors[known]
    pinball = coverage = np.nan
    if levels:
        above, weights = actual[known] - forecasts[1:, known], np.array(levels)[:, None]
        pinball = np.maximum(weights * above, (weights - 1) * above).mean()
        coverage = np.mean((above[0] >= 0) & (above[-1] <= 0)) if len(levels) > 1 else np.nan
    mae, rmse = np.abs(errors).mean(), np.sqrt(np.square(errors).mean())
    return [mae, rmse, mase if np.isfinite(mase) else np.nan, errors.mean(), pinball, coverage]
