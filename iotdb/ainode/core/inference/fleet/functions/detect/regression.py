"""Explains a column by the other columns of the same row, with a line fitted to earlier rows."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from ....api import Series
from ....api.ragged import Counts, Flags
from .profile import gather
from .running import latest, lower_median, running_reduce

# With more inputs, the fit would need more rows than it has, and LAPACK would start threads.
_MAX_INPUTS = 32
_MEMORY_STEPS = 2048
_MIN_ROWS = 24
_ROWS_FOR_AN_INPUT = 3
# An input that begins late is used once it has this many steps.
_MIN_LATE_STEPS = 32
# A slope within this many standard errors of 0 is chance, and would only add noise.
_CHANCE_SLOPE = 2.5
# For Gaussian noise, the standard deviation is this many times the median error.
_DEVIATIONS_IN_A_MEDIAN = 1.48
# This keeps the correlations invertible where two columns are the same.
_RIDGE = 1e-6
# A value this many central ranges outside its column's central range is a glitch.
_CENTRAL_SHARE = 0.98
_GLITCH_RANGES = 3
# Rows whose error is this many times the median are left out of the second fit.
_OUTLYING_ERRORS = 6
# They are left out of later fits too, unless they are more than this share of the rows.
_LARGEST_OUTLYING_SHARE = 0.15
# Beyond the inputs that it has seen, a line may be wrong by this many times its own rise.
_DOUBT_BEYOND_RANGE = 2.0
# But the target must follow by this share of that rise at least.
_MIN_RESPONSE = 0.25
# A process takes a while to settle after its inputs were new.
_SETTLING_STEPS = 8
_MAX_CATEGORIES = 8


class _Line(NamedTuple):
    """A target as a line in some inputs. The arrays of the inputs are [inputs, 1]."""

    inputs: Counts
    """The numbers of the inputs that it uses."""
    slopes: Series
    lowest: Series
    """With `highest`, the range of each input in the rows that were fitted."""
    highest: Series
    intercept: float
    usual_error: float

    @classmethod
    def fit(cls, columns: Series, changes: Series, inputs: Counts) -> _Line | None:
        """Fit the first column to the others, or return None if there are too few rows.

        `changes` are those since the last like day. They correct the slopes, since a line through
        the values alone would put the daily pattern down to an input such as the temperature.
        """
        past = _clean_rows(columns)
        if past is None:
            return None
        slopes = _significant_slopes(past)
        past_changes = _clean_rows(changes)
        if past_changes is not None:
            past_changes[0] -= (slopes * past_changes[1:]).sum(axis=0)
            slopes += _significant_slopes(past_changes)
        residuals = past[0] - (slopes * past[1:]).sum(axis=0)
        intercept = float(np.median(residuals))
        usual_error = float(np.median(np.abs(residuals - intercept)))
        lowest = past[1:].min(axis=1, keepdims=True)
        highest = past[1:].max(axis=1, keepdims=True)
        return cls(inputs, slopes, lowest, highest, intercept, usual_error)

    def rise(self, distances: Series) -> Series:
        """Return how far the target moves if the inputs move by these distances."""
        rise: Series = (self.slopes * distances).sum(axis=0)
        return rise

    @property
    def steepest(self) -> Series:
        """The largest size that each slope may have, given the error of the fit over its range."""
        ranges = self.highest - self.lowest
        return np.abs(self.slopes) + np.where(ranges > 0, self.usual_error / ranges, np.inf)


def numeric_inputs(covariates: Series, categories: int) -> Series:
    """Return one series' covariates as numbers, with the last value held over each gap.

    The last `categories` covariates are text. Each of their first few categories becomes an input
    of 0 or 1.
    """
    held = np.take_along_axis(covariates, latest(~np.isnan(covariates)).clip(0), axis=1)
    numbers = len(held) - categories
    inputs = [held[:numbers]]
    for ranks in held[numbers:]:
        # Categories go by first appearance, since a later text changes the ranks of earlier ones.
        distinct, firsts = np.unique(ranks, return_index=True)
        flags = np.zeros((_MAX_CATEGORIES, len(ranks)))
        earliest = distinct[firsts.argsort()][:_MAX_CATEGORIES]
        flags[: len(earliest)] = ranks == earliest[:, None]
        inputs.append(flags)
    return np.vstack(inputs)[:_MAX_INPUTS]


def covariate_effect(
    target: Series, inputs: Series, like_day: Counts, periods: Sequence[slice]
) -> Generator[None, None, tuple[Series, Series]]:
    """Return how far the inputs move the target from its usual value, and the doubt about that.

    Each period gets a line that is fitted to the steps before it. `like_day` has each step's
    counterpart on the last like day. The doubt is [downward and upward, steps]. An input that
    changes for the first time can explain anything, so its doubt is infinite.
    """
    effect = np.full(len(target), np.nan)
    doubt = np.zeros(len(target))
    extrapolated_effect = np.zeros(len(target))
    was_outlying = np.zeros(len(target), bool)
    columns = np.vstack([target, inputs])
    daily_changes = columns - gather(columns, like_day)[0]
    # The inputs are held over gaps, so only the steps before their first value are NaN.
    first_steps = np.isnan(inputs).sum(axis=1)
    origins = np.full((len(inputs), 1), np.nan)
    line = None
    for period in periods:
        yield None
        # An input that begins late, or never, must not keep the target from being judged.
        usable = np.flatnonzero((first_steps == 0) | (first_steps + _MIN_LATE_STEPS < period.start))
        past = np.ix_(np.append(0, 1 + usable), _steps_to_fit(period, was_outlying))
        line = _Line.fit(columns[past], daily_changes[past], usable) or line
        if line is None:
            continue
        # The effect is counted from a fixed point, so that a new fit does not shift the target.
        middles = (line.lowest + line.highest) / 2
        is_first_use = np.isnan(origins[line.inputs])
        origins[line.inputs] = np.where(is_first_use, middles, origins[line.inputs])
        current = inputs[line.inputs, period]
        effect[period] = line.rise(current - origins[line.inputs])

        beyond_range = current - current.clip(line.lowest, line.highest)
        extrapolated_effect[period] = line.rise(beyond_range)
        largest_rises = np.where(beyond_range == 0, 0, line.steepest * np.abs(beyond_range))
        doubt[period] = _DOUBT_BEYOND_RANGE * largest_rises.sum(axis=0)

        errors = target[period] - line.intercept - line.rise(current)
        is_outlying = np.abs(errors) > _OUTLYING_ERRORS * line.usual_error
        was_outlying[period] = is_outlying & np.isfinite(doubt[period])
    return effect, _doubt_by_direction(doubt, extrapolated_effect)


def _steps_to_fit(period: slice, was_outlying: Flags) -> Counts:
    """Return the earlier steps to which a period's line is fitted."""
    memory = _memory(period)
    steps = np.arange(memory.start, memory.stop)
    # A short spell that the line did not explain must not bend it. One that goes on will.
    if was_outlying[memory].mean() <= _LARGEST_OUTLYING_SHARE:
        steps = steps[~was_outlying[memory]]
    return steps


def _doubt_by_direction(doubt: Series, extrapolated_effect: Series) -> Series:
    """Return the doubt downward and upward. It lasts while a process settles.

    Once the process has had that time, it must have moved in the direction of the effect.
    """
    rise_and_fall = np.array([extrapolated_effect, -extrapolated_effect]).clip(0)
    settled_effect = running_reduce(np.fmin, rise_and_fall, _SETTLING_STEPS)
    recent_doubt = running_reduce(np.fmax, doubt, _SETTLING_STEPS)
    return recent_doubt - (_DOUBT_BEYOND_RANGE - 1 + _MIN_RESPONSE) * settled_effect


def relation_errors(targets: Series, periods: Sequence[slice]) -> Generator[None, None, Series]:
    """Return the part of each of one series' targets that its other targets do not explain."""
    errors = np.full_like(targets, np.nan)
    for first in range(0, len(targets), _MAX_INPUTS):
        related = slice(first, first + _MAX_INPUTS)
        for period in periods:
            past = _clean_rows(targets[related, _memory(period)])
            if past is not None:
                weights, means, _ = _robust_fit(past, explained=slice(None))
                centered = targets[related, period] - means
                errors[related, period] = np.einsum("ij,jt->it", weights, centered)
            yield None
    return errors


def _significant_slopes(columns: Series) -> Series:
    """Return the slopes of the first column on the others, with 0 for any that may be chance."""
    weights, _, usual_errors = _robust_fit(columns, explained=slice(1))
    slopes = -weights[0, 1:, None]
    # A slope's standard error is the residuals' deviation over this spread of its input.
    spreads = columns[1:].std(axis=1, keepdims=True) * np.sqrt(columns.shape[1])
    chance = _CHANCE_SLOPE * _DEVIATIONS_IN_A_MEDIAN * usual_errors[0] / spreads
    return np.where(np.abs(slopes) > chance, slopes, 0)


def _memory(period: slice) -> slice:
    """Return the steps before a period that its fit may read."""
    return slice(max(0, period.start - _MEMORY_STEPS), period.start)


def _clean_rows(past: Series) -> Series | None:
    """Return the complete rows that hold no glitch, if there are enough."""
    past = past[:, ~np.isnan(past).any(axis=0)]
    min_rows = max(_MIN_ROWS, _ROWS_FOR_AN_INPUT * len(past))
    if past.shape[1] < min_rows:
        return None
    ordered = np.sort(past, axis=1)
    outside = 1 + int((1 - _CENTRAL_SHARE) / 2 * past.shape[1])
    low = ordered[:, outside, None]
    high = ordered[:, -1 - outside, None]
    margin = _GLITCH_RANGES * (high - low)
    past = past[:, ((past >= low - margin) & (past <= high + margin)).all(axis=0)]
    return past if past.shape[1] > len(past) else None


def _robust_fit(past: Series, explained: slice) -> tuple[Series, Series, Series]:
    """Fit twice, since an earlier fault in the `explained` columns must not bend the line.

    Returns the weights that turn the columns, less their means, into each column's error. It
    also returns those means, and the usual error of the explained columns.
    """
    weights, means = _least_squares(past)
    errors = np.abs(np.einsum("ij,jt->it", weights[explained], past - means))
    usual_errors = lower_median(errors)
    is_usual = (errors <= _OUTLYING_ERRORS * usual_errors[:, None]).all(axis=0)
    if not is_usual.all() and is_usual.mean() > 1 / 2:
        weights, means = _least_squares(past[:, is_usual])
    return weights, means, usual_errors


def _least_squares(past: Series) -> tuple[Series, Series]:
    """Regress every column on all others at once, by the inverse of their correlations."""
    means = past.mean(axis=1, keepdims=True)
    centered = past - means
    # Unlike `@`, einsum starts no BLAS threads.
    products = np.einsum("it,jt->ij", centered, centered)
    # A constant column gets an infinite size, and so no weight.
    sizes = np.where(np.ptp(past, axis=1) > 0, np.sqrt(products.diagonal()), np.inf)
    correlations = np.nan_to_num(products / sizes / sizes[:, None])
    np.fill_diagonal(correlations, 1 + _RIDGE)
    precision = np.linalg.inv(correlations)
    weights = precision / precision.diagonal()[:, None] * sizes[:, None] / sizes
    weights = np.nan_to_num(weights, posinf=0, neginf=0)
    np.fill_diagonal(weights, 1)
    return weights, means
