"""Forecasts a running total that was reset as its last reading plus the use that is to come.

A model that reads such a total itself takes the reset for a swing, and forecasts the way back.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ...api import Series
from ...api.ragged import Counts, Flags, spans, starts_of
from ..resample.rises import Rises, find_rises
from ..timegrid.times import runs
from ..timegrid.wall_clock import WallClock
from .reset_cycles import StepTimes, find_restarts, rough_reset_is_due

_LEAST_CLIMBS = 9
_CLIMBS_FOR_EACH_FALL = 8
# A smaller fall, in mean rises, is noise on a trend.
_LEAST_RESET = 5
_MOST_VALUES = 200_000
# How alike the errors of two steps' use are. Real loads err on one side for hours at a time.
_ERROR_CORRELATION = 0.5


@dataclass(frozen=True)
class RunningTotals:
    """What was found in some ranges of steps. Each array has one item for each range."""

    last_readings: Series
    """NaN unless the range holds a running total that is forecast by its use."""
    mean_use: Series
    """In one step."""
    unsettled: Flags
    """Whether it ends in a fall or a jump that may last, or may be a fault that will pass."""
    reset_is_due: Flags
    """Whether it is reset at even intervals, and will be again during its forecast."""
    restarts: npt.NDArray[np.object_]
    """The `Restarts` of a total that is reset at fixed times, or else None."""

    @classmethod
    def none(cls, shape: tuple[int, ...]) -> RunningTotals:
        last_readings, mean_use = np.full((2, *shape), np.nan)
        unsettled, reset_is_due = np.zeros((2, *shape), bool)
        return cls(last_readings, mean_use, unsettled, reset_is_due, np.empty(shape, object))

    @property
    def found(self) -> Flags:
        return ~np.isnan(self.last_readings)


def find_running_totals(
    targets: Series, begins: Counts, ends: Counts, until: Counts, step_times: StepTimes
) -> RunningTotals:
    """Looks at each range alone. `begins` and `ends` are [targets, ranges], as is the result.

    A range begins and ends with a value, and its forecast is to end at the position `until`.
    """
    result = RunningTotals.none(begins.shape)
    for target, values in enumerate(targets):
        candidates = _rarely_falling(values, begins[target], ends[target])
        for run in runs((ends[target] - begins[target])[candidates], _MOST_VALUES):
            indices = candidates[run]
            ranges = target, indices
            lengths = ends[ranges] - begins[ranges]
            totals = values[spans(begins[ranges], lengths)]
            resets = _examine(totals, lengths, result, ranges)
            firsts = starts_of(lengths)
            bounds = resets.searchsorted(np.append(firsts, len(totals)))
            for n in np.flatnonzero((np.diff(bounds) >= 2) & result.found[ranges]).tolist():
                at = target, int(indices[n])
                wall_times = step_times.wall_times(at[1], np.arange(begins[at], until[at[1]]))
                series_resets = resets[bounds[n] : bounds[n + 1]] - firsts[n]
                series = values[begins[at] : ends[at]]
                _foresee(series, series_resets, wall_times, step_times.clock, result, at)
    return result


def _examine(
    totals: Series, lengths: Counts, result: RunningTotals, ranges: tuple[int, Counts]
) -> Counts:
    """Fills in the result for series that lie side by side, and returns where they were reset."""
    use, rises = _use(totals, lengths)
    owners = np.arange(len(lengths)).repeat(lengths)
    lasts = lengths.cumsum() - 1
    found = _were_reset(totals, owners)
    known = ~np.isnan(use)
    mean_use = np.bincount(owners, np.nan_to_num(use)) / np.bincount(owners, known)
    last_changes = totals[lasts] - totals[rises.previous[lasts]]
    # A single 0 is just what a reset gives.
    odd = np.where(totals[lasts], np.abs(last_changes) > _LEAST_RESET * mean_use, last_changes == 0)
    result.last_readings[ranges] = np.where(found, totals[lasts], np.nan)
    result.mean_use[ranges] = mean_use
    result.unsettled[ranges] = found & odd & np.isnan(rises.amounts[lasts])
    return rises.resets


def _foresee(
    totals: Series,
    resets: Counts,
    wall_times: Counts,
    clock: WallClock,
    result: RunningTotals,
    at: tuple[int, int],
) -> None:
    """Fills in what is known of the next resets of one total."""
    if restarts := find_restarts(totals, resets, wall_times, clock):
        result.restarts[at] = restarts
        result.reset_is_due[at] = len(restarts.steps_to_end) > 0
    elif rough_reset_is_due(resets, len(totals), len(wall_times) - len(totals)):
        # A model can learn so many cycles from the readings themselves.
        result.reset_is_due[at] = True
        result.last_readings[at] = np.nan
        result.unsettled[at] = False


def totals_as_use(values: Series, points: Counts, is_total: Flags) -> Series:
    """Returns a copy of the model's inputs. `is_total` is [targets, windows]."""
    values = values.copy()
    for target, windows in zip(values, is_total, strict=False):
        for run in runs(points[windows], _MOST_VALUES):
            lengths = points[windows][run]
            positions = spans(starts_of(points)[windows][run], lengths)
            use, _ = _use(target[positions], lengths)
            # No reading lies before the first, and not every model takes a gap there.
            firsts = starts_of(lengths)
            use[firsts] = use[firsts + 1]
            target[positions] = use
    return values


def use_as_totals(
    answer: Series, horizons: Counts, last_readings: Series, restarts: npt.NDArray[np.object_]
) -> Series:
    """Adds up a model's answer, [targets, 1 + levels, steps], from each window's last reading."""
    answer = answer.copy()
    ends = horizons.cumsum()
    for target, window in np.argwhere(~np.isnan(last_readings)).tolist():
        steps = answer[target, :, ends[window] - horizons[window] : ends[window]]
        coming = restarts[target, window]
        first, *cycles = np.split(
            steps, horizons[window] - coming.steps_to_end if coming else [], 1
        )
        first[:] = last_readings[target, window] + _accumulated(first)
        for cycle in cycles:
            cycle[:, 0] = 0
            cycle[:] = coming.reading + _accumulated(cycle)
    return answer


def _accumulated(use: Series) -> Series:
    """The running sums of a point forecast, and of the quantiles in the rows below it."""
    use = use.clip(0)
    # The errors of many steps partly cancel, so a band grows more slowly than their sum.
    offsets = use - use[0]
    together = offsets.cumsum(axis=1)
    apart = np.square(offsets).cumsum(axis=1)
    variances = _ERROR_CORRELATION * together**2 + (1 - _ERROR_CORRELATION) * apart
    sums = use[0].cumsum() + np.sign(together) * np.sqrt(variances)
    return np.maximum.accumulate(sums, axis=1)


def was_reset(values: Series) -> bool:
    """Whether one series is a running total that was reset."""
    if not len(_rarely_falling(values, np.array([0]), np.array([len(values)]))):
        return False
    return bool(_were_reset(values, np.zeros(len(values), np.int64))[0])


def without_resets(totals: Series) -> Series:
    """Returns one running total as it would have gone on without its resets and its faults."""
    _, rises = _use(totals, np.array([len(totals)]))
    known = ~np.isnan(rises.amounts)
    steps = np.arange(len(totals)) - rises.previous
    mean_use = rises.amounts[known].sum() / steps[known].sum()
    continued = np.where(known, rises.amounts, mean_use * steps).cumsum()
    was_read = steps > 0
    was_read[rises.previous[was_read]] = True
    return np.where(was_read, continued, np.nan)


def _rarely_falling(values: Series, begins: Counts, ends: Counts) -> Counts:
    """The ranges that fall at least once, and rarely. It clears most series in two passes."""
    rare = _CLIMBS_FOR_EACH_FALL * _count_falls(values, begins, ends) < ends - begins
    if not len(ranges := np.flatnonzero(rare)):
        return ranges
    # Only for these is it worth looking across the gaps.
    known = np.flatnonzero(~np.isnan(values))
    begins, ends = known.searchsorted(begins[ranges]), known.searchsorted(ends[ranges])
    falls = _count_falls(values[known], begins, ends)
    return ranges[(falls > 0) & (_CLIMBS_FOR_EACH_FALL * falls < ends - begins)]


def _count_falls(values: Series, begins: Counts, ends: Counts) -> Counts:
    """In each range. Ranges may overlap, or be empty."""
    falls = np.append(values[1:] < values[:-1], False).view(np.uint8)
    edges = np.column_stack([begins, ends - 1]).ravel().clip(0, len(falls) - 1)
    counts = np.add.reduceat(falls, edges, dtype=np.int32)[::2]
    return np.where(ends - begins > 1, counts, 0).astype(np.int64)


def _use(totals: Series, lengths: Counts) -> tuple[Series, Rises]:
    """Returns the use in each step of totals that lie side by side."""
    owners, steps = np.arange(len(lengths)).repeat(lengths), spans(0, lengths)
    rises = find_rises(totals, owners, steps.astype(float))
    known = ~np.isnan(rises.amounts)
    covered = np.where(known, steps - steps[rises.previous], 0)
    usual = np.bincount(owners, covered) / np.bincount(owners, known)
    # The mean over a long gap says little about the step at its end.
    use = np.where(covered <= 2 * usual[owners], rises.amounts / covered, np.nan)
    # A reset may have wiped out a part of its step's use.
    use[rises.resets] = np.nan
    return use, rises


def _were_reset(totals: Series, owners: Counts) -> Flags:
    """Whether each series rises often, and hardly ever falls but by a lot."""
    count = owners[-1] + 1
    known = ~np.isnan(totals)
    totals, owners = totals[known], owners[known]
    changes = np.where(np.diff(owners, prepend=-1), 0, np.diff(totals, prepend=0))

    def total(weights: Series | Flags) -> Series:
        return np.bincount(owners, weights, count).astype(float)

    climbs, falls = total(changes > 0), total(changes < 0)
    # The way back from a dropout is as large as the fall, and would hide it.
    largest_fall = np.zeros(count)
    np.maximum.at(largest_fall, owners, -changes)
    ordinary = (changes > 0) & (changes < largest_fall[owners] / 2)
    mean_rise = total(np.where(ordinary, changes, 0)) / total(ordinary)
    resets = -changes > _LEAST_RESET * mean_rise[owners]
    dips = total(np.where((changes < 0) & ~resets, -changes, 0))
    return (
        (total(resets) > 0)
        & (100 * dips <= mean_rise * climbs)
        & (climbs >= np.maximum(_LEAST_CLIMBS, _CLIMBS_FOR_EACH_FALL * falls))
        & (2 * total(ordinary) > climbs)
        & (total((totals < 0) | np.isinf(totals)) == 0)
    )
