"""One model's way from series on their slots to forecasts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...api import Batch, InvalidRequest, ModelFacts
from ...api.call import Answer, Call
from ...api.ragged import Counts, spans
from .. import limits
from ..quality.status import Report
from ..request.function import Routine
from ..request.options import Arguments
from ..request.series import Gridded
from ..resample.resampler import Grids
from ..timegrid.times import runs
from .quantiles import Outputs
from .windows import Cutter, Windows

# Backtests can be far larger than the frame, so only this much exists at a time.
_MOST_VALUES = 2_000_000
_MOST_WINDOWS = 50_000
_ARRAYS_OF_WINDOWS = 16


class Forecaster:
    """After `forecast`, its arrays hold the result for all that has not failed in `report`."""

    def __init__(
        self, series: int, given: Arguments, horizon: int, facts: ModelFacts, max_horizon: int
    ) -> None:
        """Quick. Raises InvalidRequest for what is wrong with the whole call."""
        self._series, self._given, self._horizon, self._facts = series, given, horizon, facts
        self._check_size(max_horizon)
        self.report = Report(series, given)
        self._cutter = Cutter(given, horizon, facts, max_horizon, self.report)
        self._outputs = Outputs(given, facts)
        shape = given.targets, given.columns_per_target, series * given.windows, horizon
        self.values = np.empty(shape)
        self.points = np.zeros(series * given.windows, np.int64)
        """With `details`: the steps that each window read."""

    @property
    def working_bytes(self) -> int:
        """The most that it holds besides the grids, from one piece of work to the next."""
        given = self._given
        grid = given.columns * (given.context + given.windows * self._horizon)
        windows = given.targets * given.windows
        inputs = min(self._series * windows * grid, max(_MOST_VALUES, grid))
        numbers = _ARRAYS_OF_WINDOWS * min(self._series * windows, max(_MOST_WINDOWS, windows))
        # The reply is held as arrays, as the model's answer, and as bytes.
        return 8 * (inputs + numbers) + 3 * self.values.nbytes

    def forecast_all(self, grids: Grids, check: Call) -> Routine[None]:
        for gridded in grids.batches():
            if gridded:
                yield from self.forecast(gridded, check)
            # Before the next is made.
            del gridded
            yield None

    def forecast(self, gridded: Gridded, check: Call) -> Routine[None]:
        """Fills copies of the call with windows. Gaps and infinities make numpy warn."""
        given = self._given
        call = check.with_params(quantiles=self._outputs.levels)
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

    def _check_size(self, max_horizon: int) -> None:
        given, horizon = self._given, self._horizon
        if horizon > max_horizon:
            raise InvalidRequest(f"output_length must be from 1 to {max_horizon}, not {horizon}.")
        advice = "Lower output_length, backtest or context_length, or ask for fewer columns."
        reply = max(self._series, 1) * given.reply_values(horizon)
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

    def _forecast(self, gridded: Gridded, every: Windows, run: Counts, call: Call) -> Routine[None]:
        # Making the inputs may fail some more, which then need no model.
        while len(run := run[~self._failed(every, run)]):
            windows = every if len(run) == len(every.numbers) else every.of(run)
            values, future = self._cutter.inputs(gridded, windows)
            if not (self._given.known and self._failed(every, run).any()):
                params = replace(call.batch.params, targets=len(values) - call.covariates)
                batch = Batch.from_arrays(params, values, windows.points, windows.horizons, future)
                self._settle((yield replace(call, batch=batch)), windows)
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
