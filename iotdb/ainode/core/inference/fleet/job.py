"""One fleet frame's way from rows to forecasts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..api import InvalidRequest, Series
from ..api.ragged import Counts, spans
from ..wire.frame import Fleet, Forecasts
from . import limits
from .arrays import known_between
from .clock import clock_of
from .gaps import interpolated
from .gridded import Gridded, joined
from .nearly_tidy import nearly_tidy_series
from .tidy import tidy_series
from .untidy import untidy_series

# Grids and backtests can be far larger than the frame, so only this much exists at a time.
_PART_VALUES = 2_000_000
_PART_WINDOWS = limits.MAX_SERIES
# Arrays of this size stay in the cache.
_BLOCK_VALUES = 50_000


@dataclass(frozen=True)
class Model:
    """What the fleet call must know of the model."""

    joint: bool = True
    """Whether it takes several targets at once."""
    takes_gaps: bool = True
    min_points: int = 1
    max_horizon: int = 2880


@dataclass(frozen=True)
class Part:
    """Inputs for the model, side by side. Each is one window of one series."""

    values: Series
    points: Counts
    horizons: Counts
    future: Series | None
    targets: slice
    windows: Counts
    """Numbered through the fleet, series after series."""


class FleetJob:
    """Take each of `parts`, `settle` it with the model's answer, then take the `forecasts`."""

    def __init__(self, fleet: Fleet, horizon: int, model: Model) -> None:
        """Quick. Raises InvalidRequest for what is wrong with the whole call."""
        self._fleet, self._horizon, self._model = fleet, horizon, model
        self._given = given = fleet.arguments
        self._check_size()
        self._clock = clock_of(given.zone, given.ticks_per_second)
        self._times = np.empty((fleet.series, 1 + given.windows * horizon), np.int64)
        windows = fleet.series * given.windows
        self._values = np.empty((given.targets, given.columns_per_target, windows, horizon))
        self._failed = np.zeros(fleet.series, bool)
        self._reasons: dict[int, str] = {}

    @property
    def working_bytes(self) -> int:
        """About what it holds besides the frame: the reply twice, and one part with its grids."""
        return 2 * (self._times.nbytes + self._values.nbytes) + 2 * 8 * _PART_VALUES

    def parts(self) -> Iterator[Part]:
        """Lazy: the work is done as they are taken. Gaps and infinities make numpy warn."""
        targets = self._given.targets
        together = targets if self._model.joint else 1
        for gridded in self._gridded():
            self._times[gridded.series] = gridded.times
            if self._given.backtest:
                self._keep_actuals(gridded)
            for first in range(0, targets, together):
                yield from self._parts_of(gridded, slice(first, first + together))

    def settle(self, part: Part, answer: Series, failures: Mapping[int, Exception]) -> None:
        """The answer is [targets * (1 + quantiles), sum(horizons)]."""
        horizon, per_target = self._horizon, 1 + len(self._given.quantiles)
        shape = (part.targets.stop - part.targets.start) * per_target, int(part.horizons.sum())
        if answer.shape != shape:
            reason = f"The model gave {answer.shape} values, where a forecast has {shape}."
            for window in part.windows.tolist():
                self._fail_window(window, part.targets, reason)
            return
        if answer.shape[1] > len(part.windows) * horizon:
            ends = np.cumsum(part.horizons)
            answer = answer[:, spans(ends - horizon, np.full_like(ends, horizon))]
        shaped = answer.reshape(-1, per_target, len(part.windows), horizon)
        self._values[part.targets, :per_target, part.windows] = shaped
        for index, error in sorted(failures.items()):
            self._fail_window(int(part.windows[index]), part.targets, str(error))

    def forecasts(self) -> Forecasts:
        given, horizon = self._given, self._horizon
        rows = given.windows * horizon
        columns = given.targets * given.columns_per_target
        times, values = self._times, self._values.reshape(columns, len(self._times), rows)
        if self._reasons:
            times, values = times[~self._failed], values[:, ~self._failed]
        return Forecasts(
            times[:, 1:].ravel(),
            np.repeat(times[:, :-1:horizon], horizon) if given.backtest else None,
            values.reshape(columns, len(times) * rows),
            np.where(self._failed, 0, rows),
            self._reasons,
        )

    def _check_size(self) -> None:
        given, horizon = self._given, self._horizon
        if not 1 <= horizon <= self._model.max_horizon:
            raise InvalidRequest(
                f"output_length must be from 1 to {self._model.max_horizon}, not {horizon}."
            )
        advice = "Lower output_length or backtest, or ask for fewer columns."
        reply = max(self._fleet.series, 1) * given.reply_values(horizon)
        if reply > limits.MAX_REPLY_VALUES:
            raise InvalidRequest(
                f"The reply would have {reply:,} values; "
                f"the limit is {limits.MAX_REPLY_VALUES:,}. {advice}"
            )
        grid = given.columns * (limits.CONTEXT_STEPS + given.windows * horizon)
        if grid > limits.MAX_GRID_VALUES:
            raise InvalidRequest(
                f"One series could have {grid:,} values on its grid; "
                f"the limit is {limits.MAX_GRID_VALUES:,}. {advice}"
            )

    def _gridded(self) -> Iterator[Gridded]:
        pieces, size = [], 0
        for piece in self._pieces():
            pieces += [piece] * (len(piece.series) > 0)
            # A tidy series lies in the frame, and takes no room of its own.
            size += piece.values.size * (piece.values is not self._fleet.values)
            if size > _PART_VALUES:
                yield joined(pieces)
                pieces, size = [], 0
        if pieces:
            yield joined(pieces)

    def _pieces(self) -> Iterator[Gridded]:
        """Each series by the quickest way that it allows."""
        fleet, horizon, clock = self._fleet, self._horizon, self._clock
        yield (tidy := tidy_series(fleet, horizon, clock))
        others = np.setdiff1d(np.arange(fleet.series), tidy.series, assume_unique=True)
        sizes = np.diff(fleet.offsets)[others] * self._given.columns
        for run in _runs(sizes, _BLOCK_VALUES):
            yield (near := nearly_tidy_series(fleet, others[run], horizon, clock))
            for series in np.setdiff1d(others[run], near.series, assume_unique=True).tolist():
                try:
                    yield untidy_series(fleet, series, horizon, clock)
                except InvalidRequest as reason:
                    self._fail(series, str(reason))

    def _keep_actuals(self, gridded: Gridded) -> None:
        given = self._given
        members, rows = np.arange(len(gridded.series)), given.windows * self._horizon
        actuals = gridded.read(slice(given.targets), members, gridded.starts, rows)
        by_series = self._values.reshape(given.targets, given.columns_per_target, -1, rows)
        by_series[:, -1][:, gridded.series] = actuals

    def _parts_of(self, gridded: Gridded, targets: slice) -> Iterator[Part]:
        given, horizon = self._given, self._horizon
        members, nth = np.divmod(np.arange(len(gridded.series) * given.windows), given.windows)
        series = gridded.series[members]
        windows = series * given.windows + nth
        starts = gridded.starts[members] + nth * horizon
        lowest, highest = gridded.begins[members], gridded.ends[members]
        begins, ends, counts = known_between(
            gridded.values[targets],
            np.clip(starts - limits.CONTEXT_STEPS, lowest, highest),
            np.clip(starts, lowest, highest),
        )
        # Nothing lies beyond a final gap to draw a line to, so the model forecasts across it.
        stops = starts if self._model.takes_gaps else ends
        points, horizons = stops - begins, starts - stops + horizon
        self._refuse_hopeless(windows, targets, counts, points, horizons)

        height = targets.stop - targets.start
        sizes = (height + given.covariates) * (points + horizons * given.columns_per_target)
        for run in _runs(sizes, _PART_VALUES):
            if not len(chosen := run[~self._failed[series[run]]]):
                continue
            values = self._inputs(gridded, targets, begins[chosen], points[chosen], highest[chosen])
            future = self._future(gridded, members[chosen], stops[chosen], horizons[chosen])
            yield Part(values, points[chosen], horizons[chosen], future, targets, windows[chosen])

    def _refuse_hopeless(
        self, windows: Counts, targets: slice, counts: Counts, points: Counts, horizons: Counts
    ) -> None:
        model = self._model
        hopeless = (counts < 2) | (points < model.min_points) | (horizons > model.max_horizon)
        indices = np.flatnonzero(hopeless)
        _, firsts = np.unique(windows[indices] // self._given.windows, return_index=True)
        for index in indices[firsts]:
            if counts[index] < 2:
                reason = (
                    f"The series has {'only one' if counts[index] else 'no'} value in the "
                    f"{limits.CONTEXT_STEPS} steps before the forecast, which needs at least two."
                )
            elif points[index] < model.min_points:
                reason = (
                    f"The series is too short: it has {points[index]} steps, "
                    f"and the model needs {model.min_points}."
                )
            else:
                reason = (
                    f"The series stopped {horizons[index] - self._horizon} steps before the "
                    f"forecast, and the model reaches only {model.max_horizon} steps ahead."
                )
            self._fail_window(int(windows[index]), targets, reason)

    def _inputs(
        self, gridded: Gridded, targets: slice, begins: Counts, points: Counts, ends: Counts
    ) -> Series:
        """`ends` is where each series' own values end."""
        values, all_targets = gridded.values, self._given.targets
        rows = [values]
        if targets != slice(0, all_targets):
            rows = [values[targets], values[all_targets:]]
        stops = begins + points
        if (begins[1:] == stops[:-1]).all() and (stops <= ends).all():
            taken = [each[:, begins[0] : stops[-1]] for each in rows]
        else:
            positions = spans(begins, points)
            taken = [each.take(positions, axis=1, mode="clip") for each in rows]
            if (beyond := np.maximum(stops - ends, 0)).any():
                for each in taken:
                    each[:, spans(np.cumsum(points) - beyond, beyond)] = np.nan
        values = taken[0] if len(taken) == 1 else np.concatenate(taken)
        return values if self._model.takes_gaps else interpolated(values, points)

    def _future(
        self, gridded: Gridded, members: Counts, starts: Counts, horizons: Counts
    ) -> Series | None:
        given = self._given
        if not given.covariates or given.backtest:
            return None
        positions = spans(starts, horizons)
        future = gridded.values[given.targets :].take(positions, axis=1, mode="clip")
        future[:, positions >= np.repeat(gridded.ends[members], horizons)] = np.nan
        return future

    def _fail_window(self, window: int, targets: slice, reason: str) -> None:
        given = self._given
        series, nth = divmod(window, given.windows)
        if given.backtest:
            reason = f"Backtest window {nth + 1} of {given.backtest}: {reason}"
        if targets != slice(0, given.targets):
            reason = f"Target {targets.start + 1} of {given.targets}: {reason}"
        self._fail(series, reason)

    def _fail(self, series: int, reason: str) -> None:
        self._failed[series] = True
        self._reasons.setdefault(series, reason)


def _runs(sizes: Counts, most: int) -> Iterator[Counts]:
    """Cuts the indices into runs whose sizes add up to at most that, or that hold only one."""
    totals, begin = np.cumsum(sizes), 0
    while begin < len(sizes):
        fitting = int(totals.searchsorted(totals[begin] - sizes[begin] + most, "right"))
        end = min(max(fitting, begin + 1), begin + _PART_WINDOWS)
        yield np.arange(begin, end)
        begin = end
