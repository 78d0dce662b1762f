"""Forecasts each step of a series from the steps before it, a window at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ....api import ModelFacts, Series
from ....api.call import Call
from ....api.ragged import Counts, Flags, spans
from ...forecast.forecaster import Forecaster
from ...quality.missing import any_known
from ...request.function import Routine
from ...request.options import ForecastOptions, ResampleOptions
from ...resample.resampled import GridGroup, Resampled
from ...resample.window_table import WindowTable

HORIZON = 16
_SHORTEST_CONTEXT, _WINDOWS_AT_ONCE = 32, 256
_LARGEST_INPUT = 1e30


@dataclass(frozen=True)
class History:
    """One series on its slots, from its first value up to the end."""

    values: Series
    """[targets, steps]"""
    times: Counts
    """The time of each step."""
    windows: Counts
    """The steps at which a window begins. They are the same wherever the data begins."""
    has_value: Flags
    """Whether some target has a value in each step."""
    first_position: int
    """Where its first step lies in the resampled values."""

    @classmethod
    def from_group(cls, group: GridGroup, member: int, failed: Flags, until: int | None) -> History:
        """A series that ends before the time `until` is taken to be silent up to it."""
        resampled, grid = group.resampled, group.grid.select(np.array([member]))
        begin, stop = resampled.begins[member], resampled.starts[member]
        values = resampled.read(
            slice(len(failed)), *np.array([[member], [begin], [max(0, stop - begin)]])
        )
        values[failed] = np.nan
        values = values[:, np.maximum.accumulate(any_known(values))]
        numbers = group.start_slots[member] + np.arange(-values.shape[1], 0)
        first_position = int(stop) - len(numbers)
        if until is not None and len(numbers):
            last = int(grid.ceil(np.array([until]))[0])
            # A silence as long as the history raises its alarm, so more steps would add nothing.
            silent = np.arange(numbers[-1] + 1, min(last, numbers[-1] + len(numbers)) + 1)
            silent[-1:] = last
            numbers = np.append(numbers, silent)
            values = np.pad(values, [(0, 0), (0, len(silent))], constant_values=np.nan)
        windows = np.flatnonzero(grid.since_1970(numbers) % HORIZON == 0)
        return cls(values, grid.times(numbers), windows, any_known(values), first_position)


class RollingForecaster:
    """Raises InvalidRequest."""

    def __init__(self, options: ForecastOptions, facts: ModelFacts, max_horizon: int) -> None:
        # To the forecaster, each window is a series with a backtest of one.
        extent = replace(options.extent, backtest=1)
        self._options = replace(options, extent=extent, details=False, finds_running_totals=False)
        self._facts, self._max_horizon = facts, max_horizon
        # Few lengths, so that few windows change when the data's beginning moves on.
        shortest = max(_SHORTEST_CONTEXT, facts.min_points)
        doubled = (shortest << n for n in range(20) if shortest << n < options.extent.context)
        self._contexts = np.array([*doubled, options.extent.context])
        self.first_step = int(self._contexts[0]) + HORIZON
        """From here on, every step lies in a window."""
        self.working_bytes = self._forecaster(_WINDOWS_AT_ONCE).working_bytes

    def expected(
        self, history: History, resampled: Resampled, member: int, check: Call
    ) -> Routine[tuple[Series, dict[int, str]]]:
        """Like the history's values, and why a step has none."""
        targets, length = history.values.shape
        expected, reasons = np.full((targets, length + HORIZON), np.nan), dict[int, str]()
        every = history.windows[history.windows >= self._contexts[0]]
        every = every[np.logical_or.reduceat(history.has_value, every)]
        # Positions count from the history's first step.
        span = np.array([[member], [history.first_position], [length]])
        values = resampled.read(slice(None), *span)
        # An extreme is judged, but a model could not compute with it.
        values[np.abs(values) > _LARGEST_INPUT] = np.nan
        values[:targets][np.isnan(history.values)] = np.nan
        # Just after a long silence there is nothing to forecast from, which is no failure.
        known_before = np.append(0, any_known(values[:targets]).cumsum())
        contexts = self._contexts[self._contexts.searchsorted(every, "right") - 1]
        every = every[known_before[every] - known_before[every - contexts] >= 2]
        for starts in np.split(every, range(_WINDOWS_AT_ONCE, len(every), _WINDOWS_AT_ONCE)):
            if not (count := len(starts)):
                break
            begins = starts - self._contexts[self._contexts.searchsorted(starts, "right") - 1]
            ends = np.full(count, length)
            upsampled = resampled.upsampled[member].repeat(count)
            forecaster = self._forecaster(count)
            windows = Resampled(np.arange(count), values, begins, ends, starts, upsampled)
            table = WindowTable(count, ResampleOptions(self._options.columns, self._options.extent))
            table.allot(windows.ids, np.full((count, 1), HORIZON))
            yield from forecaster.forecast(windows, table, check)
            failed = forecaster.report.failed.repeat(HORIZON, axis=1)
            forecasts = np.where(failed, np.nan, forecaster.values[:, 0])
            expected[:, spans(starts, np.full(count, HORIZON))] = forecasts
            for window, reason in forecaster.report.statuses().items():
                steps = range(starts[window], starts[window] + HORIZON)
                reasons |= dict.fromkeys(steps, reason.replace("Backtest window 1 of 1: ", ""))
        return expected[:, :length], reasons

    def _forecaster(self, windows: int) -> Forecaster:
        return Forecaster(windows, self._options, self._facts, self._max_horizon)
