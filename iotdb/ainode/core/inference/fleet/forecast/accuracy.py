"""Computes the error metrics of a backtest, for one target of one series.

Steps without an actual value are not scored. MASE divides each window's mean absolute error by the
mean change from one season to the next in the history before that window.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...api import Series
from ...api.ragged import Counts
from .reset_cycles import StepTimes
from .running_totals import find_running_totals, was_reset, without_resets

METRICS = "mae", "rmse", "mase", "bias", "pinball", "coverage"

# A change that is no larger than rounding cannot scale MASE. These two are shares of the largest
# value. The second is well above a double's precision, since computed values gather errors.
_FLOAT_ROUNDING = 2.0**-24
_DOUBLE_ROUNDING = 1e-13
# A formula such as sin(t) loses precision as t grows, up to about this share of the values' range.
_FORMULA_ROUNDING = 1e-7


class Backtest(NamedTuple):
    """What the forecasts of one target are compared with."""

    actual: Series
    """[windows, steps], with NaN where there is nothing to score."""
    scales: Series
    """What MASE divides each window's error by, or NaN if there is no such scale."""

    @classmethod
    def from_values(cls, values: Series, starts: Counts, lengths: Counts, season: int) -> Backtest:
        """Cut the windows that begin at `starts` from a target. Shorter ones are padded."""
        steps = np.arange(lengths.max())
        actual = values.take(starts[:, None] + steps, mode="clip")
        actual[steps >= lengths[:, None]] = np.nan
        return cls(actual, _mase_scales(values, starts, season))

    def without_unforeseen_resets(
        self, values: Series, step_times: StepTimes, lengths: Counts, season: int
    ) -> Backtest:
        """Return the backtest of a running total as if the total had not been reset.

        No model can know of such a reset, and its error would drown all others. A window whose
        reset can be foreseen keeps its actual values. If nothing changes, this returns `self`.
        """
        if not was_reset(values):
            return self
        starts = step_times.starts
        known = np.flatnonzero(~np.isnan(values))
        history_ends = known[known.searchsorted(starts) - 1][None] + 1
        history_begins = np.full_like(history_ends, known[0])
        totals = find_running_totals(
            values[None], history_begins, history_ends, starts + lengths, step_times
        )
        is_foreseen = totals.reset_is_due[0, :, None]
        if is_foreseen.all():
            return self

        continued = without_resets(values)
        # Each forecast starts from the last real reading, so its window is shifted to match.
        readings = np.flatnonzero(~np.isnan(continued))
        last_readings = readings[readings.searchsorted(starts) - 1]
        shifts = (values - continued)[last_readings, None]
        actual, scales = Backtest.from_values(continued, starts, lengths, season)
        return Backtest(np.where(is_foreseen, self.actual, actual + shifts), scales)

    def metrics(self, forecasts: Series, levels: Sequence[float]) -> list[float]:
        """Return the value of each of METRICS, or NaN where it does not exist.

        `forecasts` is [1 + levels, windows, steps]: the point forecast, and then each quantile.
        """
        is_known = ~np.isnan(self.actual)
        errors = forecasts[0] - self.actual
        window_maes = np.where(is_known, np.abs(errors), 0).sum(axis=1) / is_known.sum(axis=1)
        is_scored = is_known.any(axis=1)
        mase = np.mean(window_maes[is_scored] / self.scales[is_scored])
        if not np.isfinite(mase):
            mase = np.nan

        pinball = np.nan
        coverage = np.nan
        if levels:
            excess = self.actual[is_known] - forecasts[1:, is_known]
            weights = np.array(levels)[:, None]
            pinball = np.maximum(weights * excess, (weights - 1) * excess).mean()
            if len(levels) > 1:
                coverage = np.mean((excess[0] >= 0) & (excess[-1] <= 0))

        errors = errors[is_known]
        mae = np.abs(errors).mean()
        rmse = np.sqrt(np.square(errors).mean())
        bias = errors.mean()
        return [mae, rmse, mase, bias, pinball, coverage]


def _mase_scales(values: Series, starts: Counts, season: int) -> Series:
    """Return the mean change from one season to the next, in all the steps before each window.

    It is NaN where the values changed by no more than rounding.
    """
    changes = np.abs(values[season:] - values[:-season])
    is_known = np.isfinite(changes)
    running_sums = np.append(0, np.where(is_known, changes, 0).cumsum())
    running_counts = np.append(0, is_known.cumsum())
    changes_before = (starts - season).clip(0)
    scales = running_sums[changes_before] / running_counts[changes_before]
    return np.where(scales > _rounding_errors(values)[starts - 1], scales, np.nan)


def _rounding_errors(values: Series) -> Series:
    """Return how much values that are meant to be equal may differ, up to each step."""
    lows = np.fmin.accumulate(values)
    highs = np.fmax.accumulate(values)
    # A FLOAT column rounds more coarsely. Whole numbers are exact in any column.
    fits_float32 = (values.astype(np.float32) == values) | np.isnan(values)
    all_fit_float32 = np.logical_and.accumulate(fits_float32)
    has_fractions = np.logical_or.accumulate(values % 1 > 0)
    share = np.where(all_fit_float32 & has_fractions, _FLOAT_ROUNDING, _DOUBLE_ROUNDING)
    return np.maximum(share * np.maximum(-lows, highs), _FORMULA_ROUNDING * (highs - lows))
