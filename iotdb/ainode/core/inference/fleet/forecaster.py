"""One fleet frame's way from rows to forecasts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..api import InvalidRequest, Series
from ..api.ragged import Counts, spans
from . import limits
from .arrays import known_between
from .gaps import interpolated
from .gridded import Gridded, joined
from .nearly_tidy import nearly_tidy_series
from .series import Fleet, Forecasts
from .tidy import tidy_series
from .untidy import untidy_series
from .wall_clock import clock_of

# Grids and backtests can be far larger than the frame, so only this much exists at a time.
_MOST_VALUES = 2_000_000
_MOST_WINDOWS = 50_000
_ARRAYS_OF_WINDOWS = 12
# Arrays of this size stay in the cache.
_BLOCK_VALUES = 50_000


@dataclass(frozen=True)
class ModelTraits:
    """What the fleet call must know of the model."""

    joint: bool = True
    """Whether it takes several targets at once."""
    takes_gaps: bool = True
    min_points: int = 1
    max_horizon: int = 2880


@dataclass(frozen=True)
class Windows:
    """Inputs for the model, side by side. Each is one window of one series."""

    values: Series
    points: Counts
    horizons: Counts
    future: Series | None
    groups: Counts
    """Which target each is for, or 0 if the model takes them all together."""
    numbers: Counts
    """Counted through the fleet, series after series."""


class Forecaster:
    """Take each of `windows`, `settle` it with the model's answer, then take the `forecasts`."""

    def __init__(self, fleet: Fleet, horizon: int, model: ModelTraits) -> None:
        """Quick. Raises InvalidRequest for what is wrong with the whole call."""
        self._fleet, self._horizon, self._model = fleet, horizon, model
        self._given = given = fleet.arguments
        self._check_size()
        self._clock = clock_of(given.zone, given.ticks_per_second)
        self._groups, self._together = (1, given.targets) if model.joint else (given.targets, 1)
        self._times = np.empty((fleet.series, 1 + given.windows * horizon), np.int64)
        shape = given.columns_per_target, fleet.series * given.windows, horizon
        self._values = np.empty((self._groups, self._together, *shape))
        self._failed = np.zeros(fleet.series, bool)
        self._reasons: dict[int, str] = {}

    @property
    def working_bytes(self) -> int:
        """The most that it holds besides the frame, from one piece of work to the next."""
        fleet, given = self._fleet, self._given
        grid = given.columns * (limits.CONTEXT_STEPS + given.windows * self._horizon)
        grids = fleet.values.size + min(fleet.series * grid, _MOST_VALUES + grid)
        windows = self._groups * given.windows
        inputs = min(fleet.series * windows * grid, max(_MOST_VALUES, grid))
        numbers = _ARRAYS_OF_WINDOWS * min(fleet.series * windows, max(_MOST_WINDOWS, windows))
        # The reply is held as arrays, as the model's answer or the grids' times, and as bytes.
        return 8 * (grids + inputs + numbers) + 3 * (self._times.nbytes + self._values.nbytes)

    def windows(self) -> Iterator[Windows | None]:
        """Lazy, and gives None between pieces of work. Gaps and infinities make numpy warn."""
        pieces: list[Gridded] = []
        size = 0
        for piece in self._pieces():
            if piece and len(piece.series):
                pieces.append(piece)
                # A tidy series lies in the frame, and takes no room of its own.
                size += piece.values.size * (piece.values is not self._fleet.values)
            if size > _MOST_VALUES:
                gridded, pieces, piece, size = joined(pieces), [], None, 0
                yield from self._windows_on(gridded)
                del gridded
            yield None
        if pieces:
            gridded, pieces, piece = joined(pieces), [], None
            yield from self._windows_on(gridded)

    def settle(self, windows: Windows, answer: Series, failures: Mapping[int, Exception]) -> None:
        """The answer is [targets * (1 + quantiles), sum(horizons)]."""
        horizon, per_target = self._horizon, 1 + len(self._given.quantiles)
        groups, numbers = windows.groups, windows.numbers
        shape = self._together * per_target, int(windows.horizons.sum())
        if answer.shape != shape:
            reason = f"The model gave {answer.shape} values, where a forecast has {shape}."
            for group, number in zip(groups, numbers, strict=True):
                self._fail_window(group, number, reason)
            return
        if answer.shape[1] > len(numbers) * horizon:
            ends = np.cumsum(windows.horizons)
            answer = answer[:, spans(ends - horizon, np.full_like(ends, horizon))]
        shaped = answer.reshape(self._together, per_target, len(numbers), horizon)
        self._values[groups, :, :per_target, numbers] = shaped.transpose(2, 0, 1, 3)
        for index, error in sorted(failures.items()):
            self._fail_window(groups[index], numbers[index], str(error))

    def fail(self, series: int, reason: str) -> None:
        """The first reason holds."""
        self._failed[series] = True
        self._reasons.setdefault(series, reason)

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
        if horizon > self._model.max_horizon:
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

    def _pieces(self) -> Iterator[Gridded | None]:
        """Each series by the quickest way that it allows, or None for one that fails."""
        fleet, horizon, clock = self._fleet, self._horizon, self._clock
        yield (tidy := tidy_series(fleet, horizon, clock))
        others = np.setdiff1d(np.flatnonzero(~self._failed), tidy.series, assume_unique=True)
        sizes = np.diff(fleet.offsets)[others] * self._given.columns
        for run in _runs(sizes, _BLOCK_VALUES):
            yield (near := nearly_tidy_series(fleet, others[run], horizon, clock))
            for series in np.setdiff1d(others[run], near.series, assume_unique=True).tolist():
                try:
                    yield untidy_series(fleet, series, horizon, clock)
                except InvalidRequest as reason:
                    self.fail(series, str(reason))
                    yield None

    def _windows_on(self, gridded: Gridded) -> Iterator[Windows | None]:
        self._times[gridded.series] = gridded.times
        if self._given.backtest:
            self._keep_actuals(gridded)
        counts = np.full(len(gridded.series), self._groups * self._given.windows)
        for members in _runs(counts, _MOST_WINDOWS):
            yield from self._windows_of(gridded, members)
            yield None

    def _keep_actuals(self, gridded: Gridded) -> None:
        given = self._given
        members, rows = np.arange(len(gridded.series)), given.windows * self._horizon
        actuals = gridded.read(slice(given.targets), members, gridded.starts, rows)
        by_series = self._values.reshape(given.targets, given.columns_per_target, -1, rows)
        by_series[:, -1][:, gridded.series] = actuals

    def _windows_of(self, gridded: Gridded, members: Counts) -> Iterator[Windows]:
        given, horizon = self._given, self._horizon
        groups, places, nth = np.indices((self._groups, len(members), given.windows)).reshape(3, -1)
        members = members[places]
        numbers = gridded.series[members] * given.windows + nth
        starts = gridded.starts[members] + nth * horizon
        read = np.clip(
            [starts - limits.CONTEXT_STEPS, starts], gridded.begins[members], gridded.ends[members]
        )
        targets = gridded.values[: given.targets].reshape(self._groups, self._together, -1)
        begins, ends, counts = np.hstack(
            list(map(known_between, targets, *read.reshape(2, self._groups, -1)))
        )
        # Nothing lies beyond a final gap to draw a line to, so the model forecasts across it.
        stops = starts if self._model.takes_gaps else ends
        points, horizons = stops - begins, starts - stops + horizon
        self._refuse_hopeless(groups, numbers, counts, points, horizons)

        sizes = (self._together + given.covariates) * (points + horizons * given.columns_per_target)
        for run in _runs(sizes, _MOST_VALUES):
            if len(at := run[~self._failed[numbers[run] // given.windows]]):
                yield Windows(
                    self._inputs(gridded, members[at], groups[at], begins[at], points[at]),
                    points[at],
                    horizons[at],
                    self._future(gridded, members[at], stops[at], horizons[at]),
                    groups[at],
                    numbers[at],
                )

    def _refuse_hopeless(
        self, groups: Counts, numbers: Counts, counts: Counts, points: Counts, horizons: Counts
    ) -> None:
        model = self._model
        hopeless = (counts < 2) | (points < model.min_points) | (horizons > model.max_horizon)
        indices = np.flatnonzero(hopeless)
        _, firsts = np.unique(numbers[indices] // self._given.windows, return_index=True)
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
            self._fail_window(groups[index], numbers[index], reason)

    def _inputs(
        self, gridded: Gridded, members: Counts, groups: Counts, begins: Counts, points: Counts
    ) -> Series:
        values, stops = gridded.values, begins + points
        beyond = np.maximum(stops - gridded.ends[members], 0)
        if self._groups > 1:
            positions = spans(begins, points).clip(max=values.shape[1] - 1)
            covariates = values[self._given.targets :].take(positions, axis=1)
            values = np.vstack([values[groups.repeat(points), positions], covariates])
        elif (begins[1:] == stops[:-1]).all() and not beyond.any():
            values = values[:, begins[0] : stops[-1]]
        else:
            values = values.take(spans(begins, points), axis=1, mode="clip")
        if beyond.any():
            values[:, spans(np.cumsum(points) - beyond, beyond)] = np.nan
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

    def _fail_window(self, group: int, number: int, reason: str) -> None:
        given = self._given
        series, nth = divmod(int(number), given.windows)
        if given.backtest:
            reason = f"Backtest window {nth + 1} of {given.backtest}: {reason}"
        if self._groups > 1:
            reason = f"Target {group + 1} of {given.targets}: {reason}"
        self.fail(series, reason)


def _runs(sizes: Counts, most: int) -> Iterator[Counts]:
    """Cuts the indices into runs whose sizes add up to at most that, or that hold only one."""
    totals, begin = np.cumsum(sizes), 0
    while begin < len(sizes):
        fitting = int(totals.searchsorted(totals[begin] - sizes[begin] + most, "right"))
        end = min(max(fitting, begin + 1), begin + limits.MAX_SERIES)
        yield np.arange(begin, end)
        begin = end
