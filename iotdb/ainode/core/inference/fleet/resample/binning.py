"""Gives each row of a series its slot, and finds the slots that a forecast reads.

A series that is forecast at its own step has each row in the nearest slot, so 12:59:58 is 13:00.
With another step it is *binned*: each step holds the rows from its time up to the next, so 13:45
lies in 13:00. A step is *finished* once the series' next row would fall in a later one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..quality.missing import any_known, known_between
from ..quality.status import StatusReport
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.grid import EvenGrid, MonthlyGrid, TimeGrid, WeeklyGrid, round_grid
from ..timegrid.other_zones import start_forecast
from .local_hours import history_steps

# Rows at no fixed times have reached the start if the last is within this many usual gaps of it.
_IRREGULAR_SLACK = 5
# A reading closes its step if it lies in the last of this many parts, as 23:59 does in a day...
_PARTS_OF_A_STEP = 32
# ...or on this day of the month or later.
_LAST_DAYS_OF_A_MONTH = 28


@dataclass(frozen=True)
class GridPlan:
    """The grid that some series' rows lie on, and the grid that they are resampled onto."""

    source: TimeGrid
    """The grid that the rows were meant to lie on."""
    target: TimeGrid
    """The grid to forecast: the same object, or steps that each hold the rows up to the next."""
    regular: Flags
    """Whether a series' recent times keep to the source grid."""
    jitter: Counts
    """How far from its slot a row may lie that was meant for it."""
    pace: Counts
    """The gap after which the next row can be expected."""
    rate_changed: Flags
    """Whether a series began with another step than it has now."""
    upsampled: Flags
    """Whether a series' rows lie further apart than the target's slots."""

    @property
    def binned(self) -> bool:
        """Whether the rows are combined into other steps than their own."""
        return self.target is not self.source

    def select(self, members: Counts) -> GridPlan:
        """Return the plan of the series at these indices."""
        source = self.source.select(members)
        return GridPlan(
            source=source,
            target=self.target.select(members) if self.binned else source,
            regular=self.regular[members],
            jitter=self.jitter[members],
            pace=self.pace[members],
            rate_changed=self.rate_changed[members],
            upsampled=self.upsampled[members],
        )


class Span(NamedTuple):
    """The part of its grid that each series needs, in slots."""

    begins: Counts
    """The first slot to read."""
    ends: Counts
    """The slot after the last one to read."""
    stops: Counts
    """Where the targets end: the future begins there, or a backtest's last window ends."""
    complete: Counts
    """The slot after the last finished step."""
    lengths: Counts
    """[series, windows]: the steps of each forecast."""


class BinnedRows:
    """A block of series with the slot of each row.

    The methods take and return one row or one slot for each series.
    """

    def __init__(
        self, block: SeriesRows, plan: GridPlan, options: ResampleOptions, report: StatusReport
    ) -> None:
        self.block = block
        self.plan = plan
        self._options = options
        self._report = report
        source = plan.source.repeat(block.times.counts)
        self.times = block.times.ticks
        """The time of each row. If it is binned, this is the time that it was meant for."""
        self.source_slots = source.nearest(self.times)
        """The slot of each row on the source grid."""
        self.slots = self.source_slots
        """The slot of each row on the target grid."""
        self.lags = np.zeros(len(block), np.int64)
        """For each series: how long before its time a row counts. Only a counter's rows lag."""
        if plan.binned:
            # A reading meant for 13:00 belongs to that hour, also if it came a second early.
            meant = source.times(self.source_slots)
            jitter = np.where(plan.regular, plan.jitter, 0)[block.times.owners]
            self.times = np.where(np.abs(self.times - meant) <= jitter, meant, self.times)
            self.slots = plan.target.repeat(block.times.counts).floor(self.times)
        if isinstance(plan.target, WeeklyGrid):
            self._drop_rows_outside(plan.target)
        if options.backdates_rises:
            self._backdate()

    def without_lags(self) -> BinnedRows:
        """Return the rows in the slots of their own times, which a counter's covariates need."""
        return BinnedRows(
            self.block, self.plan, replace(self._options, counter=False), self._report
        )

    def select(self, members: Counts) -> BinnedRows:
        """Return the rows of the series at these rising indices."""
        return BinnedRows(
            self.block.select(members), self.plan.select(members), self._options, self._report
        )

    @property
    def last_times(self) -> Counts:
        """The time of each series' last target value."""
        _, last_rows = self.first_and_last(self.block.values[: self._options.columns.targets])
        return self.times[last_rows]

    def span(self) -> tuple[TimeGrid, Span]:
        """Return the grid with the times of the result, and the slots that each series needs."""
        options = self._options
        first_rows, last_rows = self.first_and_last(self.block.values[: options.columns.targets])
        complete = self.end_of_finished_steps(last_rows)
        starts = self._start_times(last_rows, complete)
        output_grid, stops = self._output_grid_and_stops(starts, complete)
        if options.fills_empty_steps and options.start_time is not None:
            # With a fill, the silence up to the start is data.
            start_slots = output_grid.floor(np.full_like(last_rows, options.start_time))
            last_slots = self.slots[last_rows]
            complete = np.maximum(start_slots, last_slots if self.plan.binned else last_slots + 1)

        lengths = options.extent.window_lengths(output_grid, stops, starts)
        forecast_begins = options.extent.first_slots(stops, lengths)
        forecast_ends = stops if options.extent.backtest else stops + lengths[:, 0]
        history = history_steps(output_grid, forecast_begins, forecast_ends, options)
        # One extra slot lets later code tell whether the series is longer than its context.
        begins = np.maximum(forecast_begins - history - 1, self.slots[first_rows])

        has_covariates = options.columns.covariates > 0
        unlagged = self.without_lags() if options.backdates_rises and has_covariates else self
        ends = np.maximum(unlagged.slots[self.block.times.ends - 1] + 1, complete)
        # Only covariates are read during the forecast.
        ends = np.minimum(forecast_ends if has_covariates else stops, ends)
        return output_grid, Span(begins, np.maximum(ends, begins + 1), stops, complete, lengths)

    def first_and_last(self, values: Series) -> tuple[Counts, Counts]:
        """Return each series' first and last row with a value, or else its first row twice."""
        times = self.block.times
        begins, ends, _ = known_between(values, times.begins, times.ends)
        return begins, np.maximum(ends - 1, begins)

    def slot_after(self, rows: Counts) -> Counts:
        """Return the slot in which the row after each of these would lie."""
        plan = self.plan
        if not plan.binned:
            return self.slots[rows] + 1
        times = self.times[rows]
        next_slot_times = plan.source.times(self.source_slots[rows] + 1)
        next_times = np.where(plan.regular, next_slot_times, times + plan.pace) - self.lags
        start_time = self._options.start_time
        if start_time is not None:
            reached = ~plan.regular & (times + _IRREGULAR_SLACK * plan.source.step >= start_time)
            next_times = np.where(reached, np.maximum(times, start_time), next_times)
        return plan.target.floor(next_times)

    def end_of_finished_steps(self, last_rows: Counts) -> Counts:
        """Return the slot after the last finished step, if these are the last rows."""
        return np.minimum(self.slot_after(last_rows), self.slots[last_rows] + 1)

    def began_late(self, first_rows: Counts) -> Flags:
        """Return whether each series began in the middle of a step, if these are its first rows."""
        source = self.plan.source
        previous_times = np.where(
            self.plan.regular,
            source.times(self.source_slots[first_rows] - 1),
            self.times[first_rows] - source.step,
        )
        return self.plan.target.floor(previous_times - self.lags) == self.slots[first_rows]

    def _start_times(self, last_rows: Counts, complete: Counts) -> Counts | None:
        """Return each forecast's start, or None if it simply follows the last value."""
        options = self._options
        if options.start is not None:
            return np.full_like(last_rows, options.start)
        if not options.align_to:
            return None
        last_times = self.times[last_rows] - self.lags
        aligned = round_grid(options.align_to, last_times, options.clock, local_hours=True)
        if options.extent.backtest:
            return aligned.times(aligned.floor(self.plan.target.times(complete)))
        return aligned.times(aligned.ceil(last_times + 1))

    def _output_grid_and_stops(
        self, starts: Counts | None, complete: Counts
    ) -> tuple[TimeGrid, Counts]:
        """Return the grid with the times of the result, and the slot at which the targets end."""
        options = self._options
        grid = self.plan.target
        if starts is None:
            return grid, complete
        # Series that share a calendar grid cannot each relabel it for a start of their own.
        has_own_starts = options.start is None and not isinstance(grid, EvenGrid)
        if self.plan.binned or options.keeps_grid or has_own_starts:
            return grid, grid.ceil(starts)
        unread = np.minimum(complete, grid.ceil(starts))
        return start_forecast(grid, starts, unread, options.start_time, options.clock)

    def _backdate(self) -> None:
        """Move each row of a counter into the interval that ends at its reading.

        So the reading at Tuesday's midnight gives Monday's use.
        """
        plan = self.plan
        rows = self.block.times
        half_steps = np.maximum(plan.source.step // 2, 1)
        if not plan.binned:
            moves = ~_ends_its_step(plan.source, self.source_slots[rows.ends - 1])
            self.lags = np.where(moves, half_steps, 0)
            self.slots = self.source_slots - moves[rows.owners]
            return
        # A reading on its slot closes a whole interval, which goes to the step that holds its
        # middle. Any other reading goes to the step in which its interval ends.
        self.lags = np.where(plan.regular & (plan.source.step <= plan.target.step), half_steps, 1)
        on_slot = self.times == plan.source.repeat(rows.counts).times(self.source_slots)
        lags = np.where(on_slot, self.lags[rows.owners], 1)
        self.slots = plan.target.repeat(rows.counts).floor(self.times - lags)

    def _drop_rows_outside(self, schedule: WeeklyGrid) -> None:
        """Set the rows that lie in no step of the schedule to NULL."""
        delays = schedule.wall(self.times) - schedule.wall(schedule.times(self.slots))
        if self.plan.binned:
            outside = delays >= schedule.step
        else:
            outside = np.abs(delays) > schedule.step // 2
        block = self.block
        lost = outside & any_known(block.values[: self._options.columns.targets])
        self._report.note(
            block.ids[block.times.count(lost) > 0], "Rows outside its schedule were left out."
        )
        block.values[:, outside] = np.nan


def _ends_its_step(grid: TimeGrid, slots: Counts) -> Flags:
    """Return whether each series is read just before an hour, day, week or month ends.

    Its time then already names the interval that the reading closes.
    """
    if isinstance(grid, MonthlyGrid):
        return np.full(len(slots), grid.day >= _LAST_DAYS_OF_A_MONTH)
    clock = grid.clock
    time_left = (clock.monday - clock.wall(grid.times(slots))) % grid.step
    divides_a_week = 7 * clock.day % grid.step == 0
    return divides_a_week & (time_left > 0) & (time_left <= grid.step // _PARTS_OF_A_STEP)
