"""Puts the rows of series on their slots."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..api import Series
from ..api.ragged import Counts, Flags, spans, starts_of
from .arguments import Arguments
from .combining import Cells, rises
from .gaps import any_known, known_between
from .limits import MAX_TIME
from .report import Report
from .series import Block, Gridded, Placed
from .slots import Even, Slots, Weekly, round_slots
from .times import runs

_MOST_VALUES = 500_000
# Rows at no fixed times have reached the start if the last is within this many usual gaps of it.
_IRREGULAR_SLACK = 5


@dataclass(frozen=True)
class Reading:
    own: Slots
    """Those that the rows were meant to lie on."""
    grid: Slots
    """Those to forecast: the same object, or steps that each hold the rows up to the next."""
    regular: Flags
    lines: Flags

    @property
    def binned(self) -> bool:
        return self.grid is not self.own

    def of(self, members: Counts) -> Reading:
        own = self.own.of(members)
        grid = self.grid.of(members) if self.binned else own
        return Reading(own, grid, self.regular[members], self.lines[members])


class _Range(NamedTuple):
    """For each series, in slots."""

    begins: Counts
    ends: Counts
    stops: Counts
    """Where the targets end: the future begins there, or a backtest's last window ends."""
    complete: Counts
    """Where the steps end of which all is known."""


def placed(
    block: Block, reading: Reading, horizon: int, given: Arguments, report: Report
) -> Iterator[Placed]:
    """In pieces of a bounded size, since a series may have far more slots than rows."""
    rows = _Rows(block, reading, given, report)
    labels, whole = rows.range(horizon)
    ahead = given.windows * horizon + 1.0
    reach = np.maximum(labels.step, 7 * given.clock.day * isinstance(labels, Weekly)) * ahead
    starts = rows.last_times if given.start is None else np.full_like(whole.stops, given.start)
    beyond = reach > MAX_TIME - np.abs(starts)
    report.fail_each(
        block.series[beyond], f"The forecast's times would pass ±{MAX_TIME:.0e} ticks."
    )
    sound = np.flatnonzero(~beyond)
    for run in runs((whole.ends - whole.begins)[sound] * given.columns, _MOST_VALUES):
        members = sound[run]
        own = rows if len(run) == len(beyond) else rows.of(members)
        part = _Range(*(each[members] for each in whole))
        first = part.stops - given.backtest * horizon
        yield Placed(own.gridded(part, first), labels.of(members), first)


class _Rows:
    def __init__(self, block: Block, reading: Reading, given: Arguments, report: Report) -> None:
        self._block, self._reading, self._given, self._report = block, reading, given, report
        times, owners = block.times.all, block.times.owners
        own = reading.own.along(block.times.counts)
        self._own_slots = self._slots = own.nearest(times)
        if reading.binned:
            # A reading meant for 13:00 belongs to that hour, also if it came a second early.
            meant = own.times(self._own_slots)
            near = reading.regular[owners] & (np.abs(times - meant) <= own.step // 4)
            times = np.where(near, meant, times)
            self._slots = reading.grid.along(block.times.counts).floor(times)
        self._times = times
        if isinstance(grid := reading.grid, Weekly):
            late = grid.wall(times) - grid.wall(grid.times(self._slots))
            self._drop(late >= grid.step if reading.binned else np.abs(late) > grid.step // 2)

    def of(self, members: Counts) -> _Rows:
        return _Rows(self._block.of(members), self._reading.of(members), self._given, self._report)

    @property
    def last_times(self) -> Counts:
        """Of each series' values."""
        return self._times[self._known(self._block.values[: self._given.targets])[1]]

    def range(self, horizon: int) -> tuple[Slots, _Range]:
        """The slots as the forecast names them, and those to read."""
        given, block, grid = self._given, self._block, self._reading.grid
        firsts, lasts = self._known(block.values[: given.targets])
        complete = self._complete(lasts)
        starts = None if given.start is None else np.full_like(lasts, given.start)
        if starts is None and given.align_to:
            whole = round_slots(given.align_to, self._times[lasts], given.clock, shifts=True)
            after = whole.floor(grid.times(complete)) if given.backtest else None
            starts = whole.times(whole.ceil(self._times[lasts] + 1) if after is None else after)
        if starts is None:
            labels, stops = grid, complete
        elif self._reading.binned or (given.start is None and not isinstance(grid, Even)):
            labels, stops = grid, grid.ceil(starts)
        else:
            labels, stops = grid.starting(starts, np.minimum(complete, grid.ceil(starts)))
        if given.filled and given.start_time is not None:
            until = labels.floor(np.full_like(lasts, given.start_time))
            complete = np.maximum(until, self._slots[lasts] + (not self._reading.binned))
        first = stops - given.backtest * horizon
        # One more than is read shows that there was more.
        begins = np.maximum(first - given.context - 1, self._slots[firsts])
        ends = np.maximum(self._slots[block.times.offsets[1:] - 1] + 1, complete)
        ends = np.minimum(first + given.windows * horizon if given.covariates else stops, ends)
        return labels, _Range(begins, np.maximum(ends, begins + 1), stops, complete)

    def gridded(self, part: _Range, first: Counts) -> Gridded:
        given, block = self._given, self._block
        # A spare cell on either side takes the rows that lie outside.
        lengths = part.ends - part.begins + 2
        places = starts_of(lengths)
        shifts, owners = places + 1 - part.begins, block.times.owners
        slots = self._slots.clip((part.begins - 1)[owners], part.ends[owners])
        self._cells = Cells(slots + shifts[owners], places, lengths)
        self._cell_slots = spans(part.begins - 1, lengths)
        values = np.empty((given.columns, self._cells.size))
        for column, own in enumerate(block.values):
            read = self._target if column < given.targets else self._covariate
            values[column] = read(column, own, part)
        if self._reading.binned:
            unfinished = self._slots[self._known(block.values[: given.targets])[1]] >= part.complete
            self._report.note(
                block.series[unfinished], "Its last step is not finished, so it was left out."
            )
            self._report.note(
                block.series[self._reading.lines],
                "output_interval is shorter than its step, so lines join its values.",
            )
        ends = places + lengths - 1
        return Gridded(block.series, values, places + 1, ends, first + shifts, self._reading.lines)

    def _target(self, column: int, values: Series, part: _Range) -> Series:
        given, cells, binned = self._given, self._cells, self._reading.binned
        if given.counter:
            values, grid = self._use(column, values)
        elif given.fill == "previous":
            grid = cells.held(values, given.aggregate or "mean", self._shares if binned else None)
        else:
            grid = cells.combined(values, given.aggregate or "mean")
        if not (binned or given.filled):
            return grid
        firsts, lasts = self._known(values[None])
        begins, ends = self._slots[firsts], part.complete if given.filled else self._complete(lasts)
        if given.filled and (given.counter or given.fill == "zero"):
            grid[cells.counts(values) == 0] = 0
        if binned:
            # A short series needs even a step that it began in the middle of.
            begins = begins + (self._began_late(firsts) & (ends - begins > 2))
        # A target with no value at all is not a row of zeros.
        ends = np.where(np.isnan(values[firsts]), begins, np.minimum(ends, part.stops))
        slots = self._cell_slots
        grid[(slots < begins[cells.owners]) | (slots >= ends[cells.owners])] = np.nan
        if given.aggregate == "sum" and not (given.filled or given.counter):
            self._check_sums(values, grid)
        return grid

    def _covariate(self, column: int, values: Series, part: _Range) -> Series:
        given, cells, lines = self._given, self._cells, self._reading.lines
        how = "last" if column >= given.columns - given.categories else "mean"
        grid = cells.combined(values, how)
        if given.fill == "previous" or lines.any():
            shares = self._shares if self._reading.binned else None
            until = np.maximum(self._grid_after(self._known(values[None])[1]), part.complete)
            holds = (lines | (given.fill == "previous"))[cells.owners]
            holds &= self._cell_slots < until[cells.owners]
            grid = np.where(holds, cells.held(values, how, shares), grid)
        return grid

    def _use(self, column: int, totals: Series) -> tuple[Series, Series]:
        """Of a counter: its rise up to each row, and in each step."""
        reading, cells, owners = self._reading, self._cells, self._block.times.owners
        rise, previous, resets = rises(totals, owners)
        self._report.note(
            self._block.series[np.unique(owners[resets])],
            f"The counter {self._given.name(column)} was reset, or rolled over.",
        )
        sums = cells.combined(rise, "sum")
        if self._given.filled:
            return rise, sums
        # The readings in a step may cover a little more or less than the step.
        times, own_slots, regular = self._times, self._own_slots, reading.regular
        by_time = (times - times[previous]) / reading.own.along(self._block.times.counts).step
        spans = np.where(regular[owners], own_slots - own_slots[previous], by_time)
        covered = cells.combined(np.where(np.isnan(rise), np.nan, spans), "sum")
        slack = np.where(regular, 1.5, 4)[cells.owners]
        close = (covered <= slack * np.maximum(self._expected, 1)) & (
            covered * slack >= self._expected
        )
        return rise, np.where(close, sums * (self._expected / covered), np.nan)

    def _check_sums(self, values: Series, grid: Series) -> None:
        cells, reading = self._cells, self._reading
        lines = reading.lines[cells.owners]
        grid[lines] *= self._expected[lines]
        short = (cells.counts(values) < self._expected) & ~np.isnan(grid)
        self._report.note(
            self._block.series[np.unique(cells.owners[short & reading.regular[cells.owners]])],
            "Some steps lack rows, so their sums may be too low. If a missing row means none, "
            "set \"fill\" => 'zero'; if not, aggregate => 'mean' is safe.",
            doubt="sums",
        )

    @functools.cached_property
    def _edges(self) -> tuple[Counts, Counts]:
        """Of each cell."""
        grid = self._reading.grid.of(self._cells.owners)
        return grid.times(self._cell_slots), grid.times(self._cell_slots + 1)

    @functools.cached_property
    def _shares(self) -> Series:
        """Of its step, the part that follows each row."""
        begins, ends = (each[self._cells.of_rows] for each in self._edges)
        return ((ends - self._times) / (ends - begins)).clip(0, 1)

    @functools.cached_property
    def _expected(self) -> Series:
        """The rows that each cell would have if none were missing."""
        if not self._reading.binned:
            return np.ones(self._cells.size)
        owners, (begins, ends) = self._cells.owners, self._edges
        own, counted = self._reading.own.of(owners), self._reading.regular & ~self._reading.lines
        return np.where(
            counted[owners], own.ceil(ends) - own.ceil(begins), (ends - begins) / own.step
        )

    def _known(self, values: Series) -> tuple[Counts, Counts]:
        """Each series' first and last row with a value, or else its first row."""
        offsets = self._block.times.offsets
        begins, ends, _ = known_between(values, offsets[:-1], offsets[1:])
        return begins, np.maximum(ends - 1, begins)

    def _grid_after(self, rows: Counts) -> Counts:
        """The slot in which the row after each would lie."""
        own, regular, as_of = self._reading.own, self._reading.regular, self._given.start_time
        if not self._reading.binned:
            return self._slots[rows] + 1
        times = self._times[rows]
        after = np.where(regular, own.times(self._own_slots[rows] + 1), times + own.step)
        if as_of is not None:
            reached = ~regular & (times + _IRREGULAR_SLACK * own.step >= as_of)
            after = np.where(reached, np.maximum(times, as_of), after)
        return self._reading.grid.floor(after)

    def _complete(self, lasts: Counts) -> Counts:
        return np.minimum(self._grid_after(lasts), self._slots[lasts] + 1)

    def _began_late(self, firsts: Counts) -> Flags:
        own, regular = self._reading.own, self._reading.regular
        before = own.times(self._own_slots[firsts] - 1)
        before = np.where(regular, before, self._times[firsts] - own.step)
        return self._reading.grid.floor(before) == self._slots[firsts]

    def _drop(self, rows: Flags) -> None:
        values, times = self._block.values, self._block.times
        lost = rows & any_known(values[: self._given.targets])
        self._report.note(
            self._block.series[times.count(lost) > 0], "Rows beside its schedule were left out."
        )
        values[:, rows] = np.nan
