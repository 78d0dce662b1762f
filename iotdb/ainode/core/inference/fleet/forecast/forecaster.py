"""Has one model forecast resampled series, and stores the results.

The series are cut into windows (`windows.py`), and those are handled in chunks of bounded size:

1. Their values are gathered, with a running total replaced by its use (`inputs.py`).
2. A series that follows the local clock is reordered across any clock change (`wall_order.py`).
3. Past holidays are taken out (`holidays.py`), and gaps are filled if the model needs that.
4. The model forecasts them, or seasonal naive is computed here.
5. Coming holidays are put in, and steps 2 and 1 are undone on the answer.
6. The bounds are applied and the quantiles ordered (`quantiles.py`), and the result is stored.

Gaps and infinities make numpy warn throughout, so the caller should turn those warnings off.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...api import Batch, InvalidRequest, ModelFacts, Ragged, Series
from ...api.call import Call
from ...api.ragged import Counts, Flags, spans
from .. import limits
from ..quality.status import StatusReport
from ..request.function import Routine
from ..request.holidays import Calendars
from ..request.options import ForecastOptions
from ..resample.resampled import GridGroup, Resampled
from ..resample.resampler import Resampler
from ..resample.window_table import WindowTable
from ..timegrid.times import split_by_size
from ..timegrid.wall_clock import WallClock
from .holidays import HolidayAdjuster
from .inputs import InputBuilder
from .local_days import LocalDays
from .quantiles import QuantileOutputs
from .running_totals import use_as_totals
from .seasonal_naive import SeasonalNaiveFacts, repeat_last_season, season_lengths
from .wall_order import WallOrder
from .window_failures import WindowFailures
from .windows import WindowCutter, Windows

# A backtest's inputs can be far larger than the frame, so only this much exists at a time.
_MAX_VALUES_AT_ONCE = 2_000_000
_MAX_WINDOWS_AT_ONCE = 50_000
# About this many arrays have an item for each window while the windows are cut.
_ARRAYS_PER_WINDOW = 16
# The reply is held as our arrays, as the model's answer, and as bytes.
_REPLY_COPIES = 3
_BYTES_PER_VALUE = 8


class _Source(NamedTuple):
    """Some resampled series, and all else that their forecasts depend on."""

    resampled: Resampled
    clock: WallClock
    empty_call: Call
    days: LocalDays | None
    seasons: Counts | None


class Forecaster:
    """The forecasts of one model for one frame.

    They are stored in `values`. The values of a target that has failed in `report` mean nothing.
    """

    def __init__(
        self,
        series_count: int,
        options: ForecastOptions,
        facts: ModelFacts,
        max_horizon: int,
        report: StatusReport | None = None,
    ) -> None:
        """Allocate the results. Raises InvalidRequest if the whole call is wrong."""
        self._series_count = series_count
        self._options = options
        self._max_horizon = max_horizon
        self._facts = facts
        self._check_size()
        self.report = report or StatusReport(series_count, options.columns, options.details)
        self._cutter = WindowCutter(options, facts, max_horizon, self.report)
        self._inputs = InputBuilder(options, facts, self.report)
        self._outputs = QuantileOutputs(options, facts)
        self._failures = WindowFailures(self.report, options.extent)
        rows = options.extent.frame_rows(series_count)
        self.values = np.empty((options.columns.targets, options.columns_per_target, rows))
        """The forecasts, as [targets, columns for each target, rows of the window table].

        A target's columns are the point forecast, the quantiles, and a backtest's actual values.
        """
        self.points = np.zeros(series_count * options.extent.windows, np.int64)
        """How many steps the model read for each window. It is set only with `details`."""

    @property
    def working_bytes(self) -> int:
        """The most memory that it holds across a yield, besides the resampled series."""
        options = self._options
        values_per_series = options.columns.count * options.extent.steps
        windows_per_series = options.columns.targets * options.extent.windows
        all_windows = self._series_count * windows_per_series
        # A single series is never split, even if it exceeds the usual size of a chunk.
        input_values = min(
            all_windows * values_per_series, max(_MAX_VALUES_AT_ONCE, values_per_series)
        )
        windows_at_once = min(all_windows, max(_MAX_WINDOWS_AT_ONCE, windows_per_series))
        working_values = input_values + _ARRAYS_PER_WINDOW * windows_at_once
        return _BYTES_PER_VALUE * working_values + _REPLY_COPIES * self.values.nbytes

    def forecast_all(self, resampler: Resampler, empty_call: Call) -> Routine[None]:
        """Forecast a whole frame in the fewest calls. Series on different grids may share one."""
        for resampled in resampler.batches():
            if resampled:
                yield from self.forecast(resampled, resampler.table, empty_call)
            # This frees the batch before the next one is made.
            del resampled
            yield None

    def forecast_group(
        self, group: GridGroup, table: WindowTable, empty_call: Call, calendars: Calendars | None
    ) -> Routine[None]:
        """Forecast series that come with their grid, which holidays and seasonal naive need."""
        days = LocalDays.from_group(group, calendars) if calendars else None
        seasons = None
        if isinstance(self._facts, SeasonalNaiveFacts):
            seasons = season_lengths(group, self._facts.season)
        # This drops the covariates if the model takes none.
        values = group.resampled.values[: self._options.columns.count]
        resampled = replace(group.resampled, values=values)
        yield from self.forecast(resampled, table, empty_call, days, seasons)

    def forecast(
        self,
        resampled: Resampled,
        table: WindowTable,
        empty_call: Call,
        days: LocalDays | None = None,
        seasons: Counts | None = None,
    ) -> Routine[None]:
        """Forecast some resampled series, by yielding copies of `empty_call` with their windows.

        With `days` it applies holidays. With `seasons` it uses seasonal naive, and calls no model.
        """
        options = self._options
        empty_call = empty_call.with_params(quantiles=self._outputs.levels)
        source = _Source(resampled, table.clock, empty_call, days, seasons)
        if options.extent.backtest:
            self._store_actuals(resampled, table)
        windows_per_series = options.columns.targets * options.extent.windows
        window_counts = np.full(len(resampled.ids), windows_per_series)
        # Each step to forecast has a value in the future, a point forecast, and its quantiles.
        values_per_step_ahead = 2 + len(empty_call.quantiles)
        for members in split_by_size(window_counts, _MAX_WINDOWS_AT_ONCE):
            for windows in self._cutter.cut(resampled, members, table):
                value_counts = windows.points + windows.horizons * values_per_step_ahead
                value_counts *= len(windows.targets) + options.columns.covariates
                for indices in split_by_size(value_counts, _MAX_VALUES_AT_ONCE):
                    yield from self._forecast_chunk(source, windows, indices)
            yield None

    def _check_size(self) -> None:
        options = self._options
        extent = options.extent
        if extent.horizon > self._max_horizon:
            raise InvalidRequest(
                f"output_length must be from 1 to {self._max_horizon}, not {extent.horizon}."
            )
        advice = "Lower output_length, backtest or context_length, or ask for fewer columns."
        # With a duration, the window table finds out later whether there are too many rows.
        rows_per_series = extent.windows if extent.duration else extent.forecast_steps
        reply_values = max(self._series_count, 1) * rows_per_series * options.values_per_row
        if reply_values > limits.MAX_REPLY_VALUES:
            raise InvalidRequest(
                f"The reply would have {reply_values:,} values; "
                f"the limit is {limits.MAX_REPLY_VALUES:,}. {advice}"
            )
        grid_values = options.columns.count * extent.steps
        if grid_values > limits.MAX_GRID_VALUES:
            raise InvalidRequest(
                f"One series could have {grid_values:,} values on its grid; "
                f"the limit is {limits.MAX_GRID_VALUES:,}. {advice}"
            )

    def _forecast_chunk(
        self, source: _Source, all_windows: Windows, indices: Counts
    ) -> Routine[None]:
        """Build the inputs of the windows at these indices that have not failed, and run them."""
        while True:
            indices = indices[~self._has_failed(all_windows, indices)]
            if not len(indices):
                return
            is_all = len(indices) == len(all_windows.numbers)
            windows = all_windows if is_all else all_windows.select(indices)
            history, future = self._inputs.build(source.resampled, windows)
            # Building the inputs fails a series whose known covariate lacks a step. They are then
            # built again without that series, so that the model does not forecast it.
            may_have_failed = bool(self._options.columns.known_covariates)
            if not may_have_failed or not self._has_failed(all_windows, indices).any():
                break
        routine = self._forecast_inputs(source, windows, history, future)
        # The routine may replace the inputs with copies, and must then be able to free them.
        del history, future
        yield from routine

    def _forecast_inputs(
        self, source: _Source, windows: Windows, history: Ragged, future: Ragged
    ) -> Routine[None]:
        wall_order = None
        horizons = windows.horizons
        if windows.local_steps.any():
            wall_order = WallOrder.from_windows(windows, source.clock, self._max_horizon)
            history, future = wall_order.reorder_inputs(history, future)
            horizons = wall_order.horizons
        holidays = None
        if source.days:
            holidays = HolidayAdjuster(self._facts, self._max_horizon, self.report)
            history = yield from holidays.adjust_history(
                history, horizons, windows, source.resampled, source.days
            )
        history = self._inputs.fill_gaps(history, source.resampled, windows)

        if source.seasons is None:
            values, failures = yield from self._call_model(source.empty_call, history, future)
        else:
            values = repeat_last_season(history, horizons, source.seasons[windows.members])[:, None]
            failures = {}
            yield None

        if holidays:
            call_model = functools.partial(self._call_model, source.empty_call)
            values = yield from holidays.adjust_forecasts(values, history, future, call_model)
        self._store_answer(values, windows, wall_order)
        for index, reason in sorted(failures.items()):
            self._failures.fail(windows.numbers[index], windows.targets[:, index], reason)

    def _call_model(
        self, empty_call: Call, history: Ragged, future: Ragged
    ) -> Routine[tuple[Series, dict[int, str]]]:
        """Return the forecasts as [targets, 1 + levels, steps], and why each failed window did.

        The forecasts of a failed window are NaN.
        """
        target_count = len(history.values) - empty_call.covariates
        batch = Batch(replace(empty_call.batch.params, targets=target_count), history, future)
        answer = yield replace(empty_call, batch=batch)
        values = answer.values
        failures = {index: str(error) for index, error in answer.failures.items()}
        expected_shape = batch.answer_shape
        if values.shape != expected_shape:
            error = InvalidRequest(
                f"The model returned the shape {values.shape} instead of {expected_shape}."
            )
            failures = dict.fromkeys(range(len(batch)), str(error))
            values = np.full(expected_shape, np.nan)
        return values.reshape(target_count, -1, expected_shape[1]), failures

    def _has_failed(self, windows: Windows, indices: Counts) -> Flags:
        series = windows.numbers[indices] // self._options.extent.windows
        # The targets of one window fail together, so its first stands for all.
        return self.report.failed[windows.targets[0, indices], series]

    def _store_actuals(self, resampled: Resampled, table: WindowTable) -> None:
        all_first_rows, all_row_counts = table.series_rows()
        first_rows = all_first_rows[resampled.ids]
        row_counts = all_row_counts[resampled.ids]
        members = np.arange(len(resampled.ids))
        targets = slice(self._options.columns.targets)
        actuals = resampled.read(targets, members, resampled.starts, row_counts)
        self.values[:, -1, spans(first_rows, row_counts)] = actuals

    def _store_answer(self, values: Series, windows: Windows, wall_order: WallOrder | None) -> None:
        """Turn the model's steps back into those that were asked for, and store them."""
        if wall_order:
            values = wall_order.restore_order(values)
        if not np.isnan(windows.last_readings).all():
            values = use_as_totals(
                values, windows.horizons, windows.last_readings, windows.restarts
            )
        self._store_forecasts(self._outputs.from_answer(values[..., windows.asked_steps]), windows)
        if self._options.details:
            self._store_points(windows)

    def _store_forecasts(self, forecasts: Series, windows: Windows) -> None:
        """Store forecasts of [targets in a window, columns, the steps of all the windows]."""
        destination = self.values[:, : forecasts.shape[1]]
        begins = windows.first_rows
        ends = begins + windows.lengths
        has_all_targets = len(forecasts) == len(destination)
        if has_all_targets and (begins[1:] == ends[:-1]).all():
            # The windows' rows adjoin, so one plain copy stores them all.
            destination[..., begins[0] : ends[-1]] = forecasts
        else:
            targets = windows.targets.repeat(windows.lengths, axis=1)
            destination[targets, :, spans(begins, windows.lengths)] = forecasts.transpose(0, 2, 1)

    def _store_points(self, windows: Windows) -> None:
        points_read = [self._facts.points_read(points, {}) for points in windows.points.tolist()]
        # Targets that are forecast apart share a window number, which gets their largest count.
        np.maximum.at(self.points, windows.numbers, points_read)
