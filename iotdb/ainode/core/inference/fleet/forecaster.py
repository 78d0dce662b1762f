"""One fleet frame's way from rows to forecasts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..api import InvalidRequest, ModelFacts
from ..api.call import Answer, Call
from ..api.ragged import Counts, spans
from ..wire.frame import NULL
from . import doubts, limits
from .function import Routine
from .gaps import known_between
from .outputs import Outputs
from .report import Report
from .series import Fleet, Gridded, Placed, joined
from .tidy import tidy_series
from .times import runs
from .untidy import untidy_series
from .windows import Cutter, Windows

# Grids and backtests can be far larger than the frame, so only this much exists at a time.
_MOST_VALUES = 2_000_000
_MOST_WINDOWS = 50_000
_ARRAYS_OF_WINDOWS = 16
# Arrays of this size stay in the cache.
_BLOCK_VALUES = 50_000
_ARRAYS_OF_ROWS = 12


class Forecaster:
    """Run its `steps`. Its arrays then hold the result, for all that has not failed in `report`."""

    def __init__(self, fleet: Fleet, horizon: int, facts: ModelFacts, max_horizon: int) -> None:
        """Quick. Raises InvalidRequest for what is wrong with the whole call."""
        self._fleet, self._horizon, self._facts = fleet, horizon, facts
        self._given = given = fleet.arguments
        self._check_size(max_horizon)
        self.report = Report(fleet.series, given)
        self._cutter = Cutter(given, horizon, facts, max_horizon, self.report)
        self._outputs = Outputs(given, facts)
        self.times = np.empty((fleet.series, 1 + given.windows * horizon), np.int64)
        """The step before the start, then each step to forecast."""
        shape = given.targets, given.columns_per_target, fleet.series * given.windows, horizon
        self.values = np.empty(shape)
        self.points = np.zeros(fleet.series * given.windows, np.int64)
        """With `details`, like the next two: the steps that each window read."""
        self.origins = np.full(fleet.series, NULL)
        self.step_texts: dict[int, str] = {}

    @property
    def working_bytes(self) -> int:
        """The most that it holds besides the frame, from one piece of work to the next."""
        fleet, given = self._fleet, self._given
        grid = given.columns * (given.context + given.windows * self._horizon)
        grids = fleet.values.size + min(fleet.series * grid, _MOST_VALUES + grid)
        windows = given.targets * given.windows
        inputs = min(fleet.series * windows * grid, max(_MOST_VALUES, grid))
        numbers = _ARRAYS_OF_WINDOWS * min(fleet.series * windows, max(_MOST_WINDOWS, windows))
        numbers += _ARRAYS_OF_ROWS * len(fleet.times)
        # The reply is held as arrays, as the model's answer or the grids' times, and as bytes.
        return 8 * (grids + inputs + numbers) + 3 * (self.times.nbytes + self.values.nbytes)

    def steps(self, check: Call) -> Routine[None]:
        """Fills copies of the call with windows. Gaps and infinities make numpy warn."""
        fleet, given = self._fleet, self._given
        call = replace(check, quantiles=self._outputs.levels)
        for column in range(given.columns - given.categories):
            doubts.about_values(fleet.values[column], fleet.offsets, column, given, self.report)
            if column < given.targets:
                doubts.about_age(fleet, column, self.report)
            yield None
        pieces: list[Gridded] = []
        size = 0
        for piece in self._pieces():
            if piece and len(piece.starts):
                pieces.append(self._keep_times(piece))
                # A tidy series lies in the frame, and takes no room of its own.
                size += pieces[-1].values.size * (pieces[-1].values is not fleet.values)
            if size > _MOST_VALUES:
                gridded, pieces, piece, size = joined(pieces), [], None, 0
                yield from self._forecast_on(gridded, call)
                del gridded
            yield None
        if pieces:
            gridded, pieces, piece = joined(pieces), [], None
            yield from self._forecast_on(gridded, call)

    def _check_size(self, max_horizon: int) -> None:
        given, horizon = self._given, self._horizon
        if horizon > max_horizon:
            raise InvalidRequest(f"output_length must be from 1 to {max_horizon}, not {horizon}.")
        advice = "Lower output_length, backtest or context_length, or ask for fewer columns."
        reply = max(self._fleet.series, 1) * given.reply_values(horizon)
        if reply > limits.MAX_REPLY_VALUES:
            raise InvalidRequest(
                f"The reply would have {reply:,} values; "
                f"the limit is {limits.MAX_REPLY_VALUES:,}. {advice}"
            )
        grid = given.columns * (given.context + given.windows * horizon)
        if grid > limits.MAX_GRID_VALUES:
            raise InvalidRequest(
                f"One series could have {grid:,} values on its grid; "
                f"the limit is {limits.MAX_GRID_VALUES:,}. {advice}"
            )

    def _pieces(self) -> Iterator[Placed | None]:
        """Each series by the quickest way that it allows, with None between them for a pause."""
        fleet, others = self._fleet, ~np.asarray(self.report.failed.all(axis=0))
        yield (tidy := tidy_series(fleet, self._horizon))
        others[tidy.gridded.series] = False
        series = np.flatnonzero(others)
        for run in runs(np.diff(fleet.offsets)[series] * self._given.columns, _BLOCK_VALUES):
            yield from untidy_series(fleet, series[run], self._horizon, self.report)
            yield None

    def _keep_times(self, piece: Placed) -> Gridded:
        given, gridded, slots = self._given, piece.gridded, piece.slots
        ahead = piece.starts[:, None] + np.arange(-1, given.windows * self._horizon)
        self.times[gridded.series] = slots.of(np.arange(len(ahead))[:, None]).times(ahead)
        if given.details:
            before = gridded.starts.clip(gridded.begins, gridded.ends)
            _, ends, _ = known_between(gridded.values[: given.targets], gridded.begins, before)
            self.origins[gridded.series] = slots.times(piece.starts - 1 + ends - gridded.starts)
            steps = [each.text(given.clock) for each in slots.durations(len(ends))]
            self.step_texts |= zip(gridded.series.tolist(), steps, strict=True)
            reach = slots.times(piece.starts) - slots.times(piece.starts - given.context)
            cut = gridded.begins < gridded.starts - given.context
            self.report.note(
                gridded.series[cut & (reach >= 0) & (reach < 14 * given.clock.day)],
                f"Only its last {given.context:,} steps were read, too few to show a weekly "
                "pattern. A larger context_length or output_interval reads further back.",
            )
        return gridded

    def _forecast_on(self, gridded: Gridded, call: Call) -> Routine[None]:
        given = self._given
        if given.backtest:
            members, rows = np.arange(len(gridded.series)), given.windows * self._horizon
            lengths = np.full_like(members, rows)
            actuals = gridded.read(slice(given.targets), members, gridded.starts, lengths)
            by_series = self.values.reshape(given.targets, given.columns_per_target, -1, rows)
            by_series[:, -1][:, gridded.series] = actuals.reshape(given.targets, -1, rows)
        for members in runs(
            np.full(len(gridded.series), given.targets * given.windows), _MOST_WINDOWS
        ):
            for windows in self._cutter.windows(gridded, members):
                answer_rows = 2 + len(call.quantiles)
                sizes = windows.points + windows.horizons * answer_rows
                sizes *= len(windows.targets) + given.covariates
                for run in runs(sizes, _MOST_VALUES):
                    yield from self._forecast(gridded, windows, run, call)
            yield None

    def _forecast(self, gridded: Gridded, every: Windows, run: Counts, call: Call) -> Routine[None]:
        # Making the inputs may fail some more, which then need no model.
        while len(run := run[~self._failed(every, run)]):
            windows = every if len(run) == len(every.numbers) else every.of(run)
            values, future = self._cutter.inputs(gridded, windows)
            if not (self._given.known and self._failed(every, run).any()):
                points, horizons = windows.points.tolist(), windows.horizons.tolist()
                asked = replace(
                    call, values=values, points=points, horizons=horizons, future=future
                )
                self._settle((yield asked), windows)
                return

    def _failed(self, windows: Windows, run: Counts) -> Counts:
        series = windows.numbers[run] // self._given.windows
        return self.report.failed[windows.targets[0, run], series]

    def _settle(self, answer: Answer, windows: Windows) -> None:
        values, horizon, numbers = answer.values, self._horizon, windows.numbers
        together, failures = len(windows.targets), answer.failures
        shape = together * (1 + len(self._outputs.levels)), int(windows.horizons.sum())
        if values.shape != shape:
            wrong = f"The model gave {values.shape} values, where a forecast has {shape}."
            failures = dict.fromkeys(range(len(numbers)), InvalidRequest(wrong))
        else:
            if values.shape[1] > len(numbers) * horizon:
                ends = np.cumsum(windows.horizons)
                values = values[:, spans(ends - horizon, np.full_like(ends, horizon))]
            wanted = self._outputs.of(values.reshape(together, -1, values.shape[1]))
            shaped = wanted.reshape(together, -1, len(numbers), horizon).transpose(0, 2, 1, 3)
            self.values[windows.targets, : wanted.shape[1], numbers] = shaped
        if self._given.details:
            read = [self._facts.points_read(each, {}) for each in windows.points.tolist()]
            np.maximum.at(self.points, numbers, read)
        for index, error in sorted(failures.items()):
            self._cutter.fail(numbers[index], windows.targets[:, index], str(error))
