"""Which slot each row of a series lies in, and which slots a forecast reads."""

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
        return self.target is not self.source

    def select(self, members: Counts) -> GridPlan:
        source = self.source.select(members)
        target = self.target.select(members) if self.binned else source
        _, _, *arrays = vars(self).values()
        return GridPlan(source, target, *(array[members] for array in arrays))


class Span(NamedTuple):
    """The part of its grid that each series needs, in slots."""

    begins: Counts
    """The first slot to read."""
    ends: Counts
    """The slot after the last one to read."""
    stops: Counts
    """Where the targets end: the future begins there, or a backtest's last window ends."""
    complete: Counts
    """Where the steps end of which all is known."""
    lengths: Counts
    """[series, windows]: the steps of each forecast."""


class BinnedRows:
    """A block with the slot of each row. Methods take and give one row or slot for each series."""

    def __init__(
        self, block: SeriesRows, plan: GridPlan, options: ResampleOptions, report: StatusReport
    ) -> None:
        self.block, self.plan, self._options, self._report = block, plan, options, report
        times, owners = block.times.ticks, block.times.owners
        source = plan.source.repeat(block.times.counts)
        self.source_slots = self.slots = source.nearest(times)
        if plan.binned:
            # A reading meant for 13:00 belongs to that hour, also if it came a second early.
            meant = source.times(self.source_slots)
            near = np.abs(times - meant) <= (plan.jitter * plan.regular)[owners]
            times = np.where(near, meant, times)
            self.slots = plan.target.repeat(block.times.counts).floor(times)
        self.times = times
        if isinstance(grid := plan.target, WeeklyGrid):
            late = grid.wall(times) - grid.wall(grid.times(self.slots))
            self._drop(late >= grid.step if plan.binned else np.abs(late) > grid.step // 2)
        self.lags = np.zeros(len(block), np.int64)
        """For each series: how long before its time a row counts. Only a counter's rows lag."""
        if options.backdates_rises:
            self._backdate()

    def without_lags(self) -> BinnedRows:
        return BinnedRows(
            self.block, self.plan, replace(self._options, counter=False), self._report
        )

    def select(self, members: Counts) -> BinnedRows:
        return BinnedRows(
            self.block.select(members), self.plan.select(members), self._options, self._report
        )

    @property
    def last_times(self) -> Counts:
        """Of each series' values."""
        return self.times[self.known(self.block.values[: self._options.columns.targets])[1]]

    def span(self) -> tuple[TimeGrid, Span]:
        """The grid as the forecast names its times, and the slots to read."""
        options, block, grid = self._options, self.block, self.plan.target
        firsts, lasts = self.known(block.values[: options.columns.targets])
        complete = self.complete(lasts)
        starts = None if options.start is None else np.full_like(lasts, options.start)
        if starts is None and options.align_to:
            last_times = self.times[lasts] - self.lags
            whole = round_grid(options.align_to, last_times, options.clock, shifts=True)
            after = whole.floor(grid.times(complete)) if options.extent.backtest else None
            starts = whole.times(whole.ceil(last_times + 1) if after is None else after)
        if starts is None:
            output_grid, stops = grid, complete
        elif (
            self.plan.binned
            or options.keeps_grid
            or (options.start is None and not isinstance(grid, EvenGrid))
        ):
            output_grid, stops = grid, grid.ceil(starts)
        else:
            unread = np.minimum(complete, grid.ceil(starts))
            output_grid, stops = start_forecast(
                grid, starts, unread, options.start_time, options.clock
            )
        if options.filled and options.start_time is not None:
            until = output_grid.floor(np.full_like(lasts, options.start_time))
            complete = np.maximum(until, self.slots[lasts] + (not self.plan.binned))
        lengths = options.extent.window_lengths(output_grid, stops, starts)
        first = options.extent.first_slots(stops, lengths)
        last = stops if options.extent.backtest else stops + lengths[:, 0]
        history = history_steps(output_grid, first, last, options)
        # One more than is read shows that there was more.
        begins = np.maximum(first - history - 1, self.slots[firsts])
        last_slots = self.slots[block.times.ends - 1]
        if options.backdates_rises and options.columns.covariates:
            last_slots = self.without_lags().slots[block.times.ends - 1]
        ends = np.maximum(last_slots + 1, complete)
        ends = np.minimum(last if options.columns.covariates else stops, ends)
        return output_grid, Span(begins, np.maximum(ends, begins + 1), stops, complete, lengths)

    def known(self, values: Series) -> tuple[Counts, Counts]:
        """Each series' first and last row with a value, or else its first row."""
        times = self.block.times
        begins, ends, _ = known_between(values, times.begins, times.ends)
        return begins, np.maximum(ends - 1, begins)

    def slot_after(self, rows: Counts) -> Counts:
        """The slot in which the row after each would lie."""
        source, regular, as_of = self.plan.source, self.plan.regular, self._options.start_time
        if not self.plan.binned:
            return self.slots[rows] + 1
        times = self.times[rows]
        after = np.where(regular, source.times(self.source_slots[rows] + 1), times + self.plan.pace)
        after -= self.lags
        if as_of is not None:
            reached = ~regular & (times + _IRREGULAR_SLACK * source.step >= as_of)
            after = np.where(reached, np.maximum(times, as_of), after)
        return self.plan.target.floor(after)

    def complete(self, lasts: Counts) -> Counts:
        """Where the finished steps end, if these are the last rows."""
        return np.minimum(self.slot_after(lasts), self.slots[lasts] + 1)

    def began_late(self, firsts: Counts) -> Flags:
        """Whether the row before would have fallen in the same step."""
        source, regular = self.plan.source, self.plan.regular
        before = source.times(self.source_slots[firsts] - 1)
        before = np.where(regular, before, self.times[firsts] - source.step)
        return self.plan.target.floor(before - self.lags) == self.slots[firsts]

    def _backdate(self) -> None:
        """Moves each row of a counter into the interval that ends at its reading."""
        plan, rows = self.plan, self.block.times
        half_steps = np.maximum(plan.source.step // 2, 1)
        if not plan.binned:
            moves = ~_ends_its_step(plan.source, self.source_slots[rows.ends - 1])
            self.lags = np.where(moves, half_steps, 0)
            self.slots = self.source_slots - moves[rows.owners]
            return
        # A whole interval goes to the step that holds its middle, and any other to where it ends.
        self.lags = np.where(plan.regular & (plan.source.step <= plan.target.step), half_steps, 1)
        on_slot = self.times == plan.source.repeat(rows.counts).times(self.source_slots)
        lags = np.where(on_slot, self.lags[rows.owners], 1)
        self.slots = plan.target.repeat(rows.counts).floor(self.times - lags)

    def _drop(self, rows: Flags) -> None:
        values, times = self.block.values, self.block.times
        lost = rows & any_known(values[: self._options.columns.targets])
        self._report.note(
            self.block.ids[times.count(lost) > 0], "Rows beside its schedule were left out."
        )
        values[:, rows] = np.nan


def _ends_its_step(grid: TimeGrid, slots: Counts) -> Flags:
    """Whether each series is read just before an hour, day, week or month ends.

    Its time then already names the interval that the reading closes.
    """
    if isinstance(grid, MonthlyGrid):
        return np.full(len(slots), grid.day >= 28)
    clock = grid.clock
    time_left = (clock.monday - clock.wall(grid.times(slots))) % grid.step
    return (7 * clock.day % grid.step == 0) & (time_left > 0) & (time_left <= grid.step // 32)
