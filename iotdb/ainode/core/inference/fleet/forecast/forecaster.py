"""One model's way from series on their slots to forecasts."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...api import Batch, InvalidRequest, ModelFacts, Series
from ...api.call import Answer, Call
from ...api.ragged import Counts, spans
from .. import limits
from ..quality.status import StatusReport
from ..request.function import Routine
from ..request.options import ForecastOptions
from ..resample.resampled import Resampled
from ..resample.resampler import Resampler
from ..resample.window_table import WindowTable
from ..timegrid.times import runs
from ..timegrid.wall_clock import WallClock
from .quantiles import QuantileOutputs
from .running_totals import use_as_totals
from .wall_order import WallOrder
from .windows import WindowCutter, Windows

# Backtests can be far larger than the frame, so only this much exists at a time.
_MOST_VALUES = 2_000_000
_MOST_WINDOWS = 50_000
_ARRAYS_OF_WINDOWS = 16


class Forecaster:
    """After `forecast`, its arrays hold the result for all that has not failed in `report`."""

    def __init__(
        self, series_count: int, options: ForecastOptions, facts: ModelFacts, max_horizon: int
    ) -> None:
        """Quick. Raises InvalidRequest for what is wrong with the whole call."""
        self._series_count = series_count
        self._options = options
        self._max_horizon = max_horizon
        self._facts = facts
        self._check_size()
        self.report = StatusReport(series_count, options.columns, options.details)
        self._cutter = WindowCutter(options, facts, max_horizon, self.report)
        self._outputs = QuantileOutputs(options, facts)
        rows = options.extent.frame_rows(series_count)
        self.values = np.empty((options.columns.targets, options.columns_per_target, rows))
        """[targets, columns for each target, rows of the window table]"""
        self.points = np.zeros(series_count * options.extent.windows, np.int64)
        """With `details`: the steps that each window read."""

    @property
    def working_bytes(self) -> int:
        """The most that it holds besides the grids, from one piece of work to the next."""
        options = self._options
        grid = options.columns.count * options.extent.steps
        windows = options.columns.targets * options.extent.windows
        inputs = min(self._series_count * windows * grid, max(_MOST_VALUES, grid))
        numbers = _ARRAYS_OF_WINDOWS * min(
            self._series_count * windows, max(_MOST_WINDOWS, windows)
        )
        # The reply is held as arrays, as the model's answer, and as bytes.
        return 8 * (inputs + numbers) + 3 * self.values.nbytes

    def forecast_all(self, resampler: Resampler, check: Call) -> Routine[None]:
        for resampled in resampler.batches():
            if resampled:
                yield from self.forecast(resampled, resampler.table, check)
            # Before the next is made.
            del resampled
            yield None

    def forecast(self, resampled: Resampled, table: WindowTable, check: Call) -> Routine[None]:
        """Fills copies of the call with windows. Gaps and infinities make numpy warn."""
        options = self._options
        call = check.with_params(quantiles=self._outputs.levels)
        if options.extent.backtest:
            first_rows, counts = (array[resampled.ids] for array in table.series_rows())
            members = np.arange(len(resampled.ids))
            targets = slice(options.columns.targets)
            actuals = resampled.read(targets, members, resampled.starts, counts)
            self.values[:, -1, spans(first_rows, counts)] = actuals
        for members in runs(
            np.full(len(resampled.ids), options.columns.targets * options.extent.windows),
            _MOST_WINDOWS,
        ):
            for windows in self._cutter.windows(resampled, members, table):
                answer_rows = 2 + len(call.quantiles)
                sizes = windows.points + windows.horizons * answer_rows
                sizes *= len(windows.targets) + options.columns.covariates
                for run in runs(sizes, _MOST_VALUES):
                    yield from self._forecast(resampled, windows, run, call, table.clock)
            yield None

    def _check_size(self) -> None:
        options = self._options
        horizon = options.extent.horizon
        max_horizon = self._max_horizon
        if horizon > max_horizon:
            raise InvalidRequest(f"output_length must be from 1 to {max_horizon}, not {horizon}.")
        advice = "Lower output_length, backtest or context_length, or ask for fewer columns."
        # With a duration, the window table finds out whether there are too many rows.
        rows = options.extent.windows if options.extent.duration else options.extent.forecast_steps
        reply = max(self._series_count, 1) * rows * options.values_per_row
        if reply > limits.MAX_REPLY_VALUES:
            raise InvalidRequest(
                f"The reply would have {reply:,} values; "
                f"the limit is {limits.MAX_REPLY_VALUES:,}. {advice}"
            )
        grid = options.columns.count * options.extent.steps
        if grid > limits.MAX_GRID_VALUES:
            raise InvalidRequest(
                f"One series could have {grid:,} values on its grid; "
                f"the limit is {limits.MAX_GRID_VALUES:,}. {advice}"
            )

    def _forecast(
        self, resampled: Resampled, all_windows: Windows, run: Counts, call: Call, clock: WallClock
    ) -> Routine[None]:
        # Making the inputs may fail some more, which then need no model.
        while len(run := run[~self._failed(all_windows, run)]):
            windows = (
                all_windows if len(run) == len(all_windows.numbers) else all_windows.select(run)
            )
            history, future = self._cutter.inputs(resampled, windows)
            if not (
                self._options.columns.known_covariates and self._failed(all_windows, run).any()
            ):
                params = replace(call.batch.params, targets=len(history.values) - call.covariates)
                order = None
                if windows.local_steps.any():
                    order = WallOrder.from_windows(windows, clock, self._max_horizon)
                    history, future = order.for_the_model(history, future)
                batch = Batch(params, history, future)
                self._settle((yield replace(call, batch=batch)), windows, order)
                return

    def _failed(self, windows: Windows, run: Counts) -> Counts:
        series = windows.numbers[run] // self._options.extent.windows
        return self.report.failed[windows.targets[0, run], series]

    def _settle(self, answer: Answer, windows: Windows, order: WallOrder | None) -> None:
        values = answer.values
        failures = answer.failures
        numbers = windows.numbers
        together = len(windows.targets)
        horizons = order.horizons if order else windows.horizons
        shape = together * (1 + len(self._outputs.levels)), int(horizons.sum())
        if values.shape != shape:
            wrong = f"The model gave {values.shape} values, where a forecast has {shape}."
            failures = dict.fromkeys(range(len(numbers)), InvalidRequest(wrong))
        else:
            if order:
                values = order.from_the_model(values)
            values = values.reshape(together, -1, values.shape[1])
            if not np.isnan(windows.last_readings).all():
                values = use_as_totals(
                    values, windows.horizons, windows.last_readings, windows.restarts
                )
            self._store(self._outputs.from_answer(values[..., windows.asked]), windows)
        if self._options.details:
            read = [self._facts.points_read(points, {}) for points in windows.points.tolist()]
            np.maximum.at(self.points, numbers, read)
        for index, error in sorted(failures.items()):
            self._cutter.fail(numbers[index], windows.targets[:, index], str(error))

    def _store(self, forecasts: Series, windows: Windows) -> None:
        """The forecasts are [targets in a window, columns, the steps of all the windows]."""
        destination = self.values[:, : forecasts.shape[1]]
        begins = windows.first_rows
        ends = begins + windows.lengths
        if len(forecasts) == len(destination) and (begins[1:] == ends[:-1]).all():
            destination[..., begins[0] : ends[-1]] = forecasts
        else:
            targets = windows.targets.repeat(windows.lengths, axis=1)
            destination[targets, :, spans(begins, windows.lengths)] = forecasts.transpose(0, 2, 1)
