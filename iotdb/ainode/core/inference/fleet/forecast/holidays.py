"""Applies holidays around any model, to the series that have a weekly pattern.

The model reads no past holiday, so it forecasts an ordinary week. A coming holiday is then replaced
by a day of rest, such as a Sunday, in two stages:

1. It takes the mean of the series' last days of rest.
2. A pretrained model is called again, up to the next day of rest, and with the holiday's covariates
   on that day. The holiday takes that forecast instead, if it looks like the series' past days of
   rest. That check rules out a model that has seen only the daily pattern, and not the weekly one.

A weekend day that is worked to make up for a holiday, as in China, is treated in the same way, with
a Wednesday as its stand-in. Each target is judged by itself.

All of this works on the model's own steps, where every day has equally many.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple, TypeAlias

import numpy as np

from ...api import ModelFacts, Ragged, Series
from ...api.facts import FittedFacts
from ...api.ragged import Counts, Flags
from ..quality.status import StatusReport
from ..request.function import Routine
from ..resample.resampled import Resampled
from ..timegrid.regions import DayKinds, HolidayCalendar
from .local_days import LocalDays
from .past_days import PastDays, share_of_change
from .windows import Windows, takes_gaps

CallModel: TypeAlias = Callable[[Ragged, Ragged], Routine[tuple[Series, dict[int, str]]]]
"""Gives the model a history and a future, and returns its forecasts and its failures."""

# A weekly pattern cannot show in less than a week.
_MIN_DAYS = 7
# If the model reads fewer days than this, earlier ones help to show what the weeks are like.
_PREFERRED_DAYS = 21
# The model's day of rest is used if its drop from a working day is about the usual one.
_MIN_TRUSTED_SHARE = 0.8
_MAX_TRUSTED_SHARE = 1.5

_APPLIED_NOTE = "A holiday is forecast as a day of rest."
_NO_PATTERN_NOTE = "It shows no weekly pattern, so holidays change nothing."
_UNEVEN_DAYS_NOTE = (
    "holidays changes nothing here, since it needs the same steps on every day of the week. "
    "output_interval can set them."
)
_TOO_SHORT_NOTE = f"holidays changes nothing here, since it needs {_MIN_DAYS} days of history."


class _Period(NamedTuple):
    """The steps that a window covers. Windows with equal periods are handled together."""

    calendar: HolidayCalendar
    steps_per_day: int
    origin: int
    """The first step that the model forecasts, counted from 1970."""
    earlier_steps: int
    """How many steps are looked at before those which the model reads."""
    points: int
    """How many steps the model reads."""
    horizon: int

    @property
    def past_steps(self) -> int:
        return self.earlier_steps + self.points

    @property
    def first_step(self) -> int:
        return self.origin - self.past_steps

    @property
    def first_day(self) -> int:
        return self.first_step // self.steps_per_day

    def day_kinds(self) -> DayKinds:
        """Return the kind of each day, from the first that is looked at to the last to forecast."""
        last_day = (self.origin + self.horizon - 1) // self.steps_per_day
        return self.calendar.kinds(np.arange(self.first_day, last_day + 1))


@dataclass(frozen=True)
class _Holiday:
    """One coming holiday in windows of one period. Steps count from the first that is forecast."""

    windows: Counts
    """The indices of the windows in which it applies to any target."""
    applies: Flags
    """Whether it applies, as [targets, windows]."""
    steps: Counts
    stand_in_steps: Counts
    """The same times of day on the next day of rest."""
    usual_rest_day: Series
    """The usual values on past days of rest, as [targets, windows, steps]."""
    usual_ordinary_day: Series
    """The usual values on the holiday's own weekday, in the same shape."""

    @property
    def stand_in_horizon(self) -> int:
        """How many steps the model must forecast to cover the next day of rest."""
        return int(self.stand_in_steps[-1]) + 1


class HolidayAdjuster:
    """Applies holidays to one call of a model: first `adjust_history`, then `adjust_forecasts`."""

    def __init__(self, facts: ModelFacts, max_horizon: int, report: StatusReport) -> None:
        self._facts = facts
        self._is_classic = isinstance(facts, FittedFacts)
        # A classic model would bridge a gap with the day before it, whatever day that is.
        self._takes_holidays_as_gaps = takes_gaps(facts) and not self._is_classic
        self._max_horizon = max_horizon
        self._report = report
        self._holidays_by_period: list[list[_Holiday]] = []

    def adjust_history(
        self,
        history: Ragged,
        horizons: Counts,
        windows: Windows,
        resampled: Resampled,
        days: LocalDays,
    ) -> Routine[Ragged]:
        """Return the history without its holidays, and remember the holidays to come."""
        adjusted = Ragged(history.values.copy(), history.offsets)
        for period, indices in _windows_by_period(horizons, windows, resampled, days):
            yield None
            self._adjust_period(adjusted, period, indices, windows, resampled)
        return adjusted

    def adjust_forecasts(
        self, forecasts: Series, history: Ragged, future: Ragged, call_model: CallModel
    ) -> Routine[Series]:
        """Return the forecasts, [targets, 1 + levels, steps], with their holidays replaced."""
        if not any(self._holidays_by_period):
            return forecasts
        forecasts = forecasts.copy()
        for holidays in self._holidays_by_period:
            for holiday in holidays:
                _use_past_rest_days(forecasts, future, holiday)
            yield None
        for groups in self._further_calls(len(forecasts), has_covariates=len(future.values) > 0):
            yield from _use_forecast_rest_days(forecasts, history, future, groups, call_model)
        return forecasts

    def _adjust_period(
        self,
        history: Ragged,
        period: _Period,
        indices: Counts,
        windows: Windows,
        resampled: Resampled,
    ) -> None:
        """Take the holidays out of the windows at these indices, by writing to `history`."""
        series = resampled.ids[windows.members[indices]]
        if not period.steps_per_day:
            self._report.note(series, _UNEVEN_DAYS_NOTE, warning="holidays")
            return
        kinds = period.day_kinds()
        if not kinds.unusual.any():
            return
        min_steps = _MIN_DAYS * period.steps_per_day
        if period.past_steps < min_steps:
            self._report.note(series, _TOO_SHORT_NOTE, warning="holidays")
            return

        target_count = len(windows.targets)
        input_positions = history.offset_array[indices, None] + np.arange(period.points)
        earlier_positions = windows.begins[indices, None] + np.arange(-period.earlier_steps, 0)
        earlier_values = resampled.values[windows.targets[:, indices, None], earlier_positions]
        input_values = history.values[:target_count, input_positions]
        # To PastDays, each target of each window is one series.
        values = np.concatenate([earlier_values, input_values], axis=-1)
        past = PastDays(
            values.reshape(-1, period.past_steps),
            period.first_step % period.steps_per_day,
            period.steps_per_day,
            kinds,
        )
        has_pattern = past.have_weekly_pattern()
        applies = has_pattern.reshape(target_count, -1)
        is_changed = applies.any(axis=0)
        first_forecast_day = period.origin // period.steps_per_day - period.first_day
        if kinds.unusual[first_forecast_day:].any():
            self._report.note(series[is_changed], _APPLIED_NOTE)
            self._report.note(series[~is_changed], _NO_PATTERN_NOTE)
        if not is_changed.any():
            return

        # In a short context, a gap of a day or more could be all that the model sees.
        as_gaps = self._takes_holidays_as_gaps and period.points >= min_steps
        adjusted = past.without_holidays(has_pattern, as_gaps)[:, period.earlier_steps :]
        history.values[:target_count, input_positions] = adjusted.reshape(input_values.shape)
        self._holidays_by_period.append(_coming_holidays(period, kinds, past, indices, applies))

    def _further_calls(
        self, target_count: int, has_covariates: bool
    ) -> Iterator[list[list[_Holiday]]]:
        """Yield the holidays for each further call of the model, in groups that share windows."""
        if self._is_classic:
            return
        groups_by_period = []
        for holidays in self._holidays_by_period:
            reachable = [holiday for holiday in holidays if self._can_reach(holiday, target_count)]
            if has_covariates:
                # Two holidays may share a day of rest, which can have the covariates of only one.
                groups_by_period.append([[holiday] for holiday in reachable])
            elif reachable:
                groups_by_period.append([reachable])
        # Each call takes the next group of every period.
        for groups in zip_longest(*groups_by_period):
            yield [group for group in groups if group]

    def _can_reach(self, holiday: _Holiday, target_count: int) -> bool:
        """Return whether the model can forecast as far as the holiday's day of rest."""
        horizon = holiday.stand_in_horizon
        takes_targets = target_count == 1 or self._facts.forecasts_jointly(horizon)
        return takes_targets and horizon <= self._max_horizon


def _windows_by_period(
    horizons: Counts, windows: Windows, resampled: Resampled, days: LocalDays
) -> Iterator[tuple[_Period, Counts]]:
    """Yield each period with the indices of its windows. Those without a calendar are left out."""
    members = windows.members
    steps_per_day = days.steps_per_day[members]
    windows_per_series = days.start_steps.shape[1]
    start_steps = days.start_steps[members, windows.numbers % windows_per_series]
    origins = start_steps - (windows.horizons - windows.lengths)
    available_steps = windows.begins - resampled.begins[members]
    earlier_steps = (_PREFERRED_DAYS * steps_per_day - windows.points).clip(0, available_steps)
    # The model reads a running total as its use, but the earlier steps hold its readings.
    earlier_steps[~np.isnan(windows.last_readings).all(axis=0)] = 0

    period_fields = np.column_stack(
        [steps_per_day, origins, earlier_steps, windows.points, horizons]
    ).tolist()
    indices_by_period = defaultdict(list)
    for index, member in enumerate(members.tolist()):
        if calendar := days.calendars[member]:
            indices_by_period[_Period(calendar, *period_fields[index])].append(index)
    for period, indices in indices_by_period.items():
        yield period, np.array(indices)


def _coming_holidays(
    period: _Period, kinds: DayKinds, past: PastDays, windows: Counts, applies: Flags
) -> list[_Holiday]:
    """Return the holidays in the forecasts of these windows. `applies` is [targets, windows]."""
    forecast_steps = period.origin + np.arange(period.horizon)
    day_of_step, time_of_day = np.divmod(forecast_steps, period.steps_per_day)
    day_of_step -= period.first_day
    is_changed = applies.any(axis=0)
    holidays = []
    for day in np.unique(day_of_step[kinds.unusual[day_of_step]]).tolist():
        steps = np.flatnonzero(day_of_step == day)
        weekday = kinds.weekdays[day]
        stand_in = kinds.stand_ins[day]
        days_to_stand_in = (stand_in - weekday) % 7
        rest_day = past.usual_day(stand_in, day).reshape(*applies.shape, -1)[:, is_changed]
        ordinary_day = past.usual_day(weekday, day).reshape(*applies.shape, -1)[:, is_changed]
        holiday = _Holiday(
            windows=windows[is_changed],
            applies=applies[:, is_changed],
            steps=steps,
            stand_in_steps=steps + days_to_stand_in * period.steps_per_day,
            usual_rest_day=rest_day[..., time_of_day[steps]],
            usual_ordinary_day=ordinary_day[..., time_of_day[steps]],
        )
        holidays.append(holiday)
    return holidays


def _use_past_rest_days(forecasts: Series, future: Ragged, holiday: _Holiday) -> None:
    """Overwrite a holiday's forecasts with the usual values of past days of rest."""
    ordinary = forecasts[..., _step_positions(future, holiday.windows, holiday.steps)]
    # The quantiles keep their distance from the point forecast.
    shifted = ordinary + (holiday.usual_rest_day[:, None] - ordinary[:, :1])
    is_known = ~np.asarray(np.isnan(holiday.usual_rest_day).any(axis=-1))
    _overwrite(forecasts, future, holiday, shifted, is_known)


def _use_forecast_rest_days(
    forecasts: Series,
    history: Ragged,
    future: Ragged,
    groups: list[list[_Holiday]],
    call_model: CallModel,
) -> Routine[None]:
    """Have the model forecast the next days of rest, and overwrite the holidays with those.

    The holidays of one group have the same windows.
    """
    indices = np.concatenate([holidays[0].windows for holidays in groups])
    longer_future = Ragged.concat([_extend_future(future, holidays) for holidays in groups])
    # A window that fails here gets NaN, which is not trusted below.
    longer_forecasts, _ = yield from call_model(history.take(indices), longer_future)
    first_window = 0
    for holidays in groups:
        windows = first_window + np.arange(len(holidays[0].windows))
        first_window += len(windows)
        for holiday in holidays:
            rest_positions = _step_positions(longer_future, windows, holiday.stand_in_steps)
            ordinary_positions = _step_positions(longer_future, windows, holiday.steps)
            rest_day = longer_forecasts[..., rest_positions]
            share = share_of_change(
                change=rest_day[:, 0] - longer_forecasts[:, 0, ordinary_positions],
                expected=holiday.usual_rest_day - holiday.usual_ordinary_day,
            )
            is_trusted = (share >= _MIN_TRUSTED_SHARE) & (share <= _MAX_TRUSTED_SHARE)
            _overwrite(forecasts, future, holiday, rest_day, is_trusted)


def _step_positions(future: Ragged, windows: Counts, steps: Counts) -> Counts:
    """Return where these steps lie among all the steps to forecast, as [windows, steps]."""
    return future.offset_array[windows, None] + steps


def _overwrite(
    forecasts: Series, future: Ragged, holiday: _Holiday, values: Series, is_usable: Flags
) -> None:
    """Write values over a holiday's forecasts, where it applies and the values are usable."""
    positions = _step_positions(future, holiday.windows, holiday.steps)
    is_replaced = (holiday.applies & is_usable)[:, None, :, None]
    forecasts[..., positions] = np.where(is_replaced, values, forecasts[..., positions])


def _extend_future(future: Ragged, holidays: list[_Holiday]) -> Ragged:
    """Return the covariates' future up to the last day of rest.

    Each day of rest gets its holiday's covariates. Other steps beyond the known future are NaN.
    """
    windows = holidays[0].windows
    horizon = max(holiday.stand_in_horizon for holiday in holidays)
    known_steps = np.arange(min(horizon, future[windows[0]].shape[1]))
    values = np.full((len(future.values), len(windows), horizon), np.nan)
    values[..., known_steps] = future.values[:, _step_positions(future, windows, known_steps)]
    for holiday in holidays:
        values[..., holiday.stand_in_steps] = values[..., holiday.steps]
    end_to_end = values.reshape(len(values), len(windows) * horizon)
    return Ragged.from_lengths(end_to_end, [horizon] * len(windows))
