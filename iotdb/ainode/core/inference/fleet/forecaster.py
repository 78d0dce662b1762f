"""One fleet frame's way from rows to forecasts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..api import InvalidRequest, ModelFacts, Series
from ..api.call import Answer, Call
from ..api.ragged import Counts, spans
from ..wire.frame import Frame
from . import limits
from .function import Routine
from .gaps import interpolated, known_between
from .nearly_tidy import nearly_tidy_series
from .series import Fleet, Gridded, joined
from .tidy import tidy_series
from .untidy import untidy_series
from .wall_clock import clock_of

# Grids and backtests can be far larger than the frame, so only this much exists at a time.
_MOST_VALUES = 2_000_000
_MOST_WINDOWS = 50_000
_ARRAYS_OF_WINDOWS = 12
# Arrays of this size stay in the cache.
_BLOCK_VALUES = 50_000


class Forecaster:
    """Run its `steps`, then take the `forecasts` and the `failures`.

    A window is one input for the model. Its number is counted through the fleet, series after
    series, and its group is the target it is for, or 0 if the model takes them all together.
    """

    def __init__(self, fleet: Fleet, horizon: int, facts: ModelFacts, max_horizon: int) -> None:
        """Quick. Raises InvalidRequest for what is wrong with the whole call."""
        self._fleet, self._horizon = fleet, horizon
        self._min_points, self._max_horizon = facts.min_points, max_horizon
        # A model that we know nothing about is sent gaps if asked, but may not survive them.
        self._takes_gaps = facts.accepts_gaps and facts.fills_horizon
        self._given = given = fleet.arguments
        self._check_size()
        self._clock = clock_of(given.zone, given.ticks_per_second)
        self._together = given.targets if facts.forecasts_jointly(horizon) else 1
        self._groups = given.targets // self._together
        self._times = np.empty((fleet.series, 1 + given.windows * horizon), np.int64)
        shape = given.columns_per_target, fleet.series * given.windows, horizon
        self._values = np.empty((self._groups, self._together, *shape))
        self._failed = np.zeros(fleet.series, bool)
        self.failures: dict[int, str] = {}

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

    def steps(self, call: Call) -> Routine[None]:
        """Fills copies of the call with windows. Gaps and infinities make numpy warn."""
        pieces: list[Gridded] = []
        size = 0
        for piece in self._pieces():
            if piece and len(piece.series):
                pieces.append(piece)
                # A tidy series lies in the frame, and takes no room of its own.
                size += piece.values.size * (piece.values is not self._fleet.values)
            if size > _MOST_VALUES:
                gridded, pieces, piece, size = joined(pieces), [], None, 0
                yield from self._forecast_on(gridded, call)
                del gridded
            yield None
        if pieces:
            gridded, pieces, piece = joined(pieces), [], None
            yield from self._forecast_on(gridded, call)

    def fail(self, series: int, reason: str) -> None:
        """The first reason holds."""
        self._failed[series] = True
        self.failures.setdefault(series, reason)

    def forecasts(self) -> Frame:
        """Its integers are the times, then a backtest's origins. A failed series has no rows."""
        given, horizon = self._given, self._horizon
        rows = given.windows * horizon
        columns = given.targets * given.columns_per_target
        times, values = self._times, self._values.reshape(columns, len(self._times), rows)
        if self.failures:
            times, values = times[~self._failed], values[:, ~self._failed]
        origins = [np.repeat(times[:, :-1:horizon], horizon)] if given.backtest else []
        return Frame(
            np.append(0, np.cumsum(~self._failed) * rows),
            np.stack([times[:, 1:].ravel(), *origins]),
            values.reshape(columns, len(times) * rows),
        )

    def _check_size(self) -> None:
        given, horizon = self._given, self._horizon
        if horizon > self._max_horizon:
            raise InvalidRequest(
                f"output_length must be from 1 to {self._max_horizon}, not {horizon}."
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

    def _forecast_on(self, gridded: Gridded, call: Call) -> Routine[None]:
        self._times[gridded.series] = gridded.times
        if self._given.backtest:
            self._keep_actuals(gridded)
        counts = np.full(len(gridded.series), self._groups * self._given.windows)
        for members in _runs(counts, _MOST_WINDOWS):
            yield from self._forecast_windows(gridded, members, call)
            yield None

    def _keep_actuals(self, gridded: Gridded) -> None:
        given = self._given
        members, rows = np.arange(len(gridded.series)), given.windows * self._horizon
        lengths = np.full_like(members, rows)
        actuals = gridded.read(slice(given.targets), members, gridded.starts, lengths)
        by_series = self._values.reshape(given.targets, given.columns_per_target, -1, rows)
        by_series[:, -1][:, gridded.series] = actuals.reshape(given.targets, -1, rows)

    def _forecast_windows(self, gridded: Gridded, members: Counts, call: Call) -> Routine[None]:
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
        stops = starts if self._takes_gaps else ends
        points, horizons = stops - begins, starts - stops + horizon
        self._refuse_hopeless(groups, numbers, counts, points, horizons)

        has_future = given.covariates and not given.backtest
        sizes = (self._together + given.covariates) * (points + horizons * given.columns_per_target)
        for run in _runs(sizes, _MOST_VALUES):
            if len(at := run[~self._failed[numbers[run] // given.windows]]):
                ahead = slice(given.targets, None), members[at], stops[at], horizons[at]
                answer = yield replace(
                    call,
                    values=self._inputs(gridded, members[at], groups[at], begins[at], points[at]),
                    points=points[at].tolist(),
                    horizons=horizons[at].tolist(),
                    future=gridded.read(*ahead) if has_future else None,
                )
                self._settle(answer, groups[at], numbers[at], horizons[at])
                # It would take room while the next windows are built.
                del answer

    def _settle(self, answer: Answer, groups: Counts, numbers: Counts, horizons: Counts) -> None:
        values, horizon = answer.values, self._horizon
        per_target = 1 + len(self._given.quantiles)
        shape = self._together * per_target, int(horizons.sum())
        if values.shape != shape:
            reason = f"The model gave {values.shape} values, where a forecast has {shape}."
            for group, number in zip(groups, numbers, strict=True):
                self._fail_window(group, number, reason)
            return
        if values.shape[1] > len(numbers) * horizon:
            ends = np.cumsum(horizons)
            values = values[:, spans(ends - horizon, np.full_like(ends, horizon))]
        shaped = values.reshape(self._together, per_target, len(numbers), horizon)
        self._values[groups, :, :per_target, numbers] = shaped.transpose(2, 0, 1, 3)
        for index, error in sorted(answer.failures.items()):
            self._fail_window(groups[index], numbers[index], str(error))

    def _refuse_hopeless(
        self, groups: Counts, numbers: Counts, counts: Counts, points: Counts, horizons: Counts
    ) -> None:
        hopeless = (counts < 2) | (points < self._min_points) | (horizons > self._max_horizon)
        indices = np.flatnonzero(hopeless)
        _, firsts = np.unique(numbers[indices] // self._given.windows, return_index=True)
        for index in indices[firsts]:
            if counts[index] < 2:
                reason = (
                    f"The series has {'only one' if counts[index] else 'no'} value in the "
                    f"{limits.CONTEXT_STEPS} steps before the forecast, which needs at least two."
                )
            elif points[index] < self._min_points:
                reason = (
                    f"The series is too short: it has {points[index]} steps, "
                    f"and the model needs {self._min_points}."
                )
            else:
                reason = (
                    f"The series stopped {horizons[index] - self._horizon} steps before the "
                    f"forecast, and the model reaches only {self._max_horizon} steps ahead."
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
        return values if self._takes_gaps else interpolated(values, points)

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
