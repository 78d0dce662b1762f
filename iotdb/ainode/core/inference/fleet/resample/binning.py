"""Which slot each row of a series lies in, and which slots a forecast reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..quality.missing import any_known, known_between
from ..quality.status import Report
from ..request.options import Arguments
from ..request.series import Block
from ..timegrid.grid import Even, Slots, Weekly, round_slots

# Rows at no fixed times have reached the start if the last is within this many usual gaps of it.
_IRREGULAR_SLACK = 5


@dataclass(frozen=True)
class Reading:
    own: Slots
    """Those that the rows were meant to lie on."""
    grid: Slots
    """Those to forecast: the same object, or steps that each hold the rows up to the next."""
    regular: Flags
    """This and the next two are as in `Usual`."""
    jitter: Counts
    pace: Counts
    changed: Flags
    """Whether its rate did."""
    lines: Flags
    """As in `Gridded`."""

    @property
    def binned(self) -> bool:
        return self.grid is not self.own

    def of(self, members: Counts) -> Reading:
        own = self.own.of(members)
        grid = self.grid.of(members) if self.binned else own
        _, _, *arrays = vars(self).values()
        return Reading(own, grid, *(each[members] for each in arrays))


class Span(NamedTuple):
    """For each series, in slots."""

    begins: Counts
    ends: Counts
    stops: Counts
    """Where the targets end: the future begins there, or a backtest's last window ends."""
    complete: Counts
    """Where the steps end of which all is known."""


class SlottedRows:
    """Methods take and give one row or slot for each series."""

    def __init__(self, block: Block, reading: Reading, given: Arguments, report: Report) -> None:
        self.block, self.reading, self._given, self._report = block, reading, given, report
        times, owners = block.times.all, block.times.owners
        own = reading.own.along(block.times.counts)
        self.own_slots = self.slots = own.nearest(times)
        if reading.binned:
            # A reading meant for 13:00 belongs to that hour, also if it came a second early.
            meant = own.times(self.own_slots)
            near = np.abs(times - meant) <= (reading.jitter * reading.regular)[owners]
            times = np.where(near, meant, times)
            self.slots = reading.grid.along(block.times.counts).floor(times)
        self.times = times
        if isinstance(grid := reading.grid, Weekly):
            late = grid.wall(times) - grid.wall(grid.times(self.slots))
            self._drop(late >= grid.step if reading.binned else np.abs(late) > grid.step // 2)

    def of(self, members: Counts) -> SlottedRows:
        return SlottedRows(
            self.block.of(members), self.reading.of(members), self._given, self._report
        )

    @property
    def last_times(self) -> Counts:
        """Of each series' values."""
        return self.times[self.known(self.block.values[: self._given.targets])[1]]

    def span(self, horizon: int) -> tuple[Slots, Span]:
        """The slots as the forecast names them, and those to read."""
        given, block, grid = self._given, self.block, self.reading.grid
        firsts, lasts = self.known(block.values[: given.targets])
        complete = self.complete(lasts)
        starts = None if given.start is None else np.full_like(lasts, given.start)
        if starts is None and given.align_to:
            whole = round_slots(given.align_to, self.times[lasts], given.clock, shifts=True)
            after = whole.floor(grid.times(complete)) if given.backtest else None
            starts = whole.times(whole.ceil(self.times[lasts] + 1) if after is None else after)
        if starts is None:
            labels, stops = grid, complete
        elif (
            self.reading.binned
            or given.own_times
            or (given.start is None and not isinstance(grid, Even))
        ):
            labels, stops = grid, grid.ceil(starts)
        else:
            labels, stops = grid.starting(starts, np.minimum(complete, grid.ceil(starts)))
        if given.filled and given.start_time is not None:
            until = labels.floor(np.full_like(lasts, given.start_time))
            complete = np.maximum(until, self.slots[lasts] + (not self.reading.binned))
        first = stops - given.backtest * horizon
        # One more than is read shows that there was more.
        begins = np.maximum(first - given.context - 1, self.slots[firsts])
        ends = np.maximum(self.slots[block.times.offsets[1:] - 1] + 1, complete)
        ends = np.minimum(first + given.windows * horizon if given.covariates else stops, ends)
        return labels, Span(begins, np.maximum(ends, begins + 1), stops, complete)

    def known(self, values: Series) -> tuple[Counts, Counts]:
        """Each series' first and last row with a value, or else its first row."""
        offsets = self.block.times.offsets
        begins, ends, _ = known_between(values, offsets[:-1], offsets[1:])
        return begins, np.maximum(ends - 1, begins)

    def slot_after(self, rows: Counts) -> Counts:
        """The slot in which the row after each would lie."""
        own, regular, as_of = self.reading.own, self.reading.regular, self._given.start_time
        if not self.reading.binned:
            return self.slots[rows] + 1
        times = self.times[rows]
        after = np.where(regular, own.times(self.own_slots[rows] + 1), times + self.reading.pace)
        if as_of is not None:
            reached = ~regular & (times + _IRREGULAR_SLACK * own.step >= as_of)
            after = np.where(reached, np.maximum(times, as_of), after)
        return self.reading.grid.floor(after)

    def complete(self, lasts: Counts) -> Counts:
        """Where the finished steps end, if these are the last rows."""
        return np.minimum(self.slot_after(lasts), self.slots[lasts] + 1)

    def began_late(self, firsts: Counts) -> Flags:
        """Whether the row before would have fallen in the same step."""
        own, regular = self.reading.own, self.reading.regular
        before = own.times(self.own_slots[firsts] - 1)
        before = np.where(regular, before, self.times[firsts] - own.step)
        return self.reading.grid.floor(before) == self.slots[firsts]

    def _drop(self, rows: Flags) -> None:
        values, times = self.block.values, self.block.times
        lost = rows & any_known(values[: self._given.targets])
        self._report.note(
            self.block.series[times.count(lost) > 0], "Rows beside its schedule were left out."
        )
        values[:, rows] = np.nan
