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
from ...request.options import Arguments
from ...request.series import Gridded, Placed

HORIZON = 16
_SHORTEST_CONTEXT, _WINDOWS_AT_ONCE = 32, 256


@dataclass(frozen=True)
class History:
    """One series on its slots, from its first value up to the end."""

    values: Series
    """[targets, steps]"""
    times: Counts
    windows: Counts
    """The steps at which one begins. They are the same wherever the data begins."""
    has_value: Flags

    @classmethod
    def of(cls, piece: Placed, member: int, failed: Flags) -> History:
        gridded, slots = piece.gridded, piece.slots.of(np.array([member]))
        begin, stop = gridded.begins[member], gridded.starts[member]
        values = gridded.read(
            slice(len(failed)), *np.array([[member], [begin], [max(0, stop - begin)]])
        )
        values[failed] = np.nan
        values = values[:, np.maximum.accumulate(any_known(values))]
        numbers = piece.starts[member] + np.arange(-values.shape[1], 0)
        windows = np.flatnonzero(slots.since_1970(numbers) % HORIZON == 0)
        return cls(values, slots.times(numbers), windows, any_known(values))


class RollingForecaster:
    """Raises InvalidRequest."""

    def __init__(self, given: Arguments, facts: ModelFacts, max_horizon: int) -> None:
        # To the forecaster, each window is a series with a backtest of one.
        self._given = replace(given, backtest=1, details=False)
        self._facts, self._max_horizon = facts, max_horizon
        # Few lengths, so that few windows change when the data's beginning moves on.
        shortest = max(_SHORTEST_CONTEXT, facts.min_points)
        doubled = (shortest << n for n in range(20) if shortest << n < given.context)
        self._contexts = np.array([*doubled, given.context])
        self.first_step = int(self._contexts[0]) + HORIZON
        """From here on, every step lies in a window."""
        self.working_bytes = self._forecaster(_WINDOWS_AT_ONCE).working_bytes

    def expected(
        self, history: History, gridded: Gridded, member: int, check: Call
    ) -> Routine[tuple[Series, dict[int, str]]]:
        """Like the history's values, and why a step has none."""
        targets, length = history.values.shape
        expected, reasons = np.full((targets, length + HORIZON), np.nan), dict[int, str]()
        every = history.windows[history.windows >= self._contexts[0]]
        every = every[np.logical_or.reduceat(history.has_value, every)]
        stop = gridded.starts[member]
        for starts in np.split(every, range(_WINDOWS_AT_ONCE, len(every), _WINDOWS_AT_ONCE)):
            if not (count := len(starts)):
                break
            places = stop - length + starts
            begins = places - self._contexts[self._contexts.searchsorted(starts, "right") - 1]
            ends = np.full(count, min(gridded.ends[member], stop))
            lines = gridded.lines[member].repeat(count)
            forecaster = self._forecaster(count)
            windows = Gridded(np.arange(count), gridded.values, begins, ends, places, lines)
            yield from forecaster.forecast(windows, check)
            forecasts = np.where(
                forecaster.report.failed[..., None], np.nan, forecaster.values[:, 0]
            )
            expected[:, spans(starts, np.full(count, HORIZON))] = forecasts.reshape(targets, -1)
            for window, reason in forecaster.report.statuses().items():
                steps = range(starts[window], starts[window] + HORIZON)
                reasons |= dict.fromkeys(steps, reason.replace("Backtest window 1 of 1: ", ""))
        return expected[:, :length], reasons

    def _forecaster(self, windows: int) -> Forecaster:
        return Forecaster(windows, self._given, HORIZON, self._facts, self._max_horizon)
