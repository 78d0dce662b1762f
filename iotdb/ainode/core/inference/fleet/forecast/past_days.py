"""Views a model's input as whole days, to learn from them what holidays mean for a series."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..resample.gaps import interpolate_gaps
from ..timegrid import habits
from ..timegrid.regions import DayKinds

# A weekly pattern is looked for over each of these spans of recent days. A few weeks have less
# drift, and more weeks show a fainter pattern.
_PATTERN_SPANS_IN_DAYS = 28, 84
# Days are compared by their means over this many parts.
_PARTS_OF_A_DAY = 8
# A usual day is the mean of the nearest days of its kind, with these weights.
_WEIGHTS_OF_NEAREST_DAYS = np.array([8, 4, 2, 1])
# A series observed a holiday if it went at least this share of the way towards a day of rest.
_MIN_SHARE_IF_OBSERVED = 1 / 3


class PastDays:
    """The histories of some series that cover the same steps, as [series, days, steps of a day].

    A day is known by its index in `kinds`, which may go on into the days to forecast.
    """

    def __init__(
        self, values: Series, first_step_of_day: int, steps_per_day: int, kinds: DayKinds
    ) -> None:
        """`values` is [series, steps], and begins `first_step_of_day` steps into the first day."""
        end = first_step_of_day + values.shape[1]
        self._unpadded = slice(first_step_of_day, end)
        padding = first_step_of_day, -end % steps_per_day
        padded = np.pad(values, [(0, 0), padding], constant_values=np.nan)
        self._days = padded.reshape(len(values), -1, steps_per_day)
        self._kinds = kinds
        day_count = self._days.shape[1]
        self._is_holiday = kinds.unusual[:day_count]
        self._is_working_day = ~(kinds.weekends | kinds.unusual)[:day_count]

    def have_weekly_pattern(self) -> Flags:
        """Return whether each series' days of rest clearly differ from its working days."""
        series_count, day_count, steps_per_day = self._days.shape
        is_rest_day = self._kinds.rest_days[:day_count]
        compared_days = np.flatnonzero(self._is_working_day | (is_rest_day & ~self._is_holiday))
        compared_days = compared_days[compared_days >= day_count - max(_PATTERN_SPANS_IN_DAYS)]

        values = self._days[:, compared_days]
        is_known = ~np.isnan(values)
        part_starts = np.unique(np.arange(_PARTS_OF_A_DAY) * steps_per_day // _PARTS_OF_A_DAY)
        part_sums = np.add.reduceat(np.where(is_known, values, 0), part_starts, axis=2)
        part_means = part_sums / np.add.reduceat(is_known, part_starts, axis=2, dtype=np.int64)

        has_pattern = np.zeros(series_count, bool)
        for span in _PATTERN_SPANS_IN_DAYS:
            is_recent = compared_days >= day_count - span
            days_off = np.tile(is_rest_day[compared_days[is_recent]], (series_count, 1))
            has_pattern |= habits.days_off_differ(part_means[:, is_recent], [days_off])
        return has_pattern

    def usual_day(self, weekday: int, near_day: int) -> Series:
        """Return what an ordinary day of this weekday was like around `near_day`.

        The result is [series, steps of a day]. `near_day` itself is not among the days it averages.
        """
        kinds = self._kinds
        is_similar = (kinds.weekdays[: len(self._is_holiday)] == weekday) & ~self._is_holiday
        # This is a slice because the day may lie in the future, beyond the end of the array.
        is_similar[near_day : near_day + 1] = False
        if not is_similar.any() and not kinds.weekends[kinds.weekdays == weekday].any():
            # Any working day can stand in for another.
            is_similar = self._is_working_day
        candidates = np.flatnonzero(is_similar)
        nearest_first = np.argsort(np.abs(candidates - near_day), kind="stable")
        nearest = self._days[:, candidates[nearest_first[: len(_WEIGHTS_OF_NEAREST_DAYS)]]]
        weights = _WEIGHTS_OF_NEAREST_DAYS[: nearest.shape[1], None] * ~np.isnan(nearest)
        means = np.nansum(nearest * weights, axis=1) / weights.sum(axis=1)
        lengths: Counts = np.full(len(means), means.shape[1])
        return interpolate_gaps(means.reshape(1, -1), lengths).reshape(means.shape)

    def without_holidays(self, has_pattern: Flags, as_gaps: bool) -> Series:
        """Return the values as [series, steps], without the holidays that a series observed.

        Each such holiday becomes a gap or an ordinary day. Only series with a pattern change.
        """
        kinds = self._kinds
        days = self._days.copy()
        all_steps = self._days.reshape(len(days), -1)
        lowest = np.fmin.reduce(all_steps, axis=1, keepdims=True)
        highest = np.fmax.reduce(all_steps, axis=1, keepdims=True)
        for day in np.flatnonzero(self._is_holiday).tolist():
            ordinary_day = self.usual_day(kinds.weekdays[day], day)
            rest_day = self.usual_day(kinds.stand_ins[day], day)
            share = share_of_change(days[:, day] - ordinary_day, rest_day - ordinary_day)
            # An unknown share is NaN, and counts as observed.
            was_observed = has_pattern & ~(share < _MIN_SHARE_IF_OBSERVED)
            if as_gaps:
                days[was_observed, day] = np.nan
                continue
            if day > 0:
                # The ordinary day continues at the level of the day before it.
                offsets = days[:, day - 1] - self.usual_day(kinds.weekdays[day - 1], day - 1)
                counts = np.count_nonzero(~np.isnan(offsets), axis=1, keepdims=True)
                ordinary_day += np.nansum(offsets, axis=1, keepdims=True) / counts.clip(1)
            days[was_observed, day] = ordinary_day.clip(lowest, highest)[was_observed]
        return days.reshape(len(days), -1)[:, self._unpadded]


def share_of_change(change: Series, expected: Series) -> Series:
    """Return how much of an expected change came about, or NaN if that is unknown.

    This is the least-squares factor from `expected` to `change`, along the last axis.
    """
    products = change * expected
    expected_squares = np.where(np.isnan(products), 0, expected**2).sum(axis=-1)
    return np.nansum(products, axis=-1) / expected_squares
