"""Gives each slot of a series its value, from the rows that lie in it."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags, spans, starts_of
from ..limits import MAX_TIME
from ..quality.status import Report
from ..request.options import Arguments
from ..request.series import Block, Gridded, Placed
from ..timegrid.grid import Weekly
from ..timegrid.times import runs
from .aggregation import Cells
from .binning import Reading, SlottedRows, Span
from .counters import rises

_MOST_VALUES = 500_000
# How many times longer or shorter than a step the time may be that a counter's readings cover.
_REGULAR_COVER, _IRREGULAR_COVER = 1.5, 4


def placed(
    block: Block, reading: Reading, horizon: int, given: Arguments, report: Report
) -> Iterator[Placed]:
    """In pieces of a bounded size, since a series may have far more slots than rows."""
    rows = SlottedRows(block, reading, given, report)
    labels, whole = rows.span(horizon)
    longest_step = 7 * given.clock.day if isinstance(labels, Weekly) else labels.step
    starts = rows.last_times if given.start is None else np.full_like(whole.stops, given.start)
    beyond = longest_step * (given.windows * horizon + 1.0) > MAX_TIME - np.abs(starts)
    report.fail_each(
        block.series[beyond], f"The forecast's times would pass ±{MAX_TIME:.0e} ticks."
    )
    sound = np.flatnonzero(~beyond)
    for run in runs((whole.ends - whole.begins)[sound] * given.columns, _MOST_VALUES):
        members = sound[run]
        own = rows if len(run) == len(beyond) else rows.of(members)
        span = Span(*(each[members] for each in whole))
        first = span.stops - given.backtest * horizon
        yield Placed(_Steps(own, span, given, report).gridded(first), labels.of(members), first)


class _Steps:
    """A cell for each slot that is read, and a spare one on either side for the rows outside."""

    def __init__(self, rows: SlottedRows, span: Span, given: Arguments, report: Report) -> None:
        self._rows, self._span, self._given, self._report = rows, span, given, report
        self._reading, owners = rows.reading, rows.block.times.owners
        lengths = span.ends - span.begins + 2
        places = starts_of(lengths)
        self._shifts = places + 1 - span.begins
        slots = rows.slots.clip((span.begins - 1)[owners], span.ends[owners])
        self._cells = Cells(slots + self._shifts[owners], places, lengths)
        self._slots = spans(span.begins - 1, lengths)

    def gridded(self, first: Counts) -> Gridded:
        given, rows, lines = self._given, self._rows, self._reading.lines
        block, values = rows.block, np.empty((given.columns, self._cells.size))
        for column, own in enumerate(block.values):
            read = self._target if column < given.targets else self._covariate
            values[column] = read(column, own)
        if self._reading.binned:
            _, lasts = rows.known(block.values[: given.targets])
            unfinished = block.series[rows.slots[lasts] >= self._span.complete]
            self._report.note(unfinished, "Its last step is not finished, so it was left out.")
            self._report.note(
                block.series[lines],
                "output_interval is shorter than its step, so lines join its values.",
            )
        positions = (each + self._shifts for each in (self._span.begins, self._span.ends, first))
        begins, ends, starts = positions
        return Gridded(block.series, values, begins, ends, starts, lines)

    def _target(self, column: int, as_read: Series) -> Series:
        given, cells, binned = self._given, self._cells, self._reading.binned
        values, how = as_read, given.aggregate or "mean"
        if given.counter:
            values, steps = self._use(column, as_read)
        elif given.fill == "previous":
            steps = cells.held(values, how, self._shares if binned else None)
        else:
            steps = cells.combined(values, how)
        if given.fill == "zero" or (given.filled and given.counter):
            steps = self._with_zeros(values, steps, "sum" if given.counter else how)
        if binned or given.filled:
            steps[self._unfinished(values, as_read)] = np.nan
        if binned and not (given.filled or given.counter):
            if how != "last":
                self._drop_thin_steps(values, steps)
            if how == "sum":
                self._check_sums(values, steps)
        return steps

    def _covariate(self, column: int, values: Series) -> Series:
        given, cells, reading = self._given, self._cells, self._reading
        how = "last" if column >= given.columns - given.categories else "mean"
        steps = cells.combined(values, how)
        if reading.binned and how == "mean" and not given.filled:
            self._drop_thin_steps(values, steps)
        if (holds := reading.lines | (given.fill == "previous")).any():
            _, lasts = self._rows.known(values[None])
            until = np.maximum(self._rows.slot_after(lasts), self._span.complete)
            held = cells.held(values, how, self._shares if reading.binned else None)
            steps = np.where(holds[cells.owners] & (self._slots < until[cells.owners]), held, steps)
        return steps

    def _unfinished(self, values: Series, as_read: Series) -> Flags:
        """The cells before a target's first whole step, and after its last."""
        rows, span, owners = self._rows, self._span, self._cells.owners
        (firsts, _), (_, lasts) = rows.known(values[None]), rows.known(as_read[None])
        begins = rows.slots[firsts]
        ends = span.complete if self._given.filled else rows.complete(lasts)
        if self._reading.binned:
            # A short series needs even a step that it began in the middle of.
            begins = begins + (rows.began_late(firsts) & (ends - begins > 2))
        # A target with no value at all is not a row of zeros.
        ends = np.where(np.isnan(values[firsts]), begins, np.minimum(ends, span.stops))
        return (self._slots < begins[owners]) | (self._slots >= ends[owners])

    def _with_zeros(self, values: Series, steps: Series, how: str) -> Series:
        """Where rows keep to a step of their own, each that is missing is a zero too."""
        counts = self._cells.counts(values)
        if self._reading.binned and how in ("mean", "min", "max"):
            short = self._reading.regular[self._cells.owners] & (counts < self._expected)
            extreme = np.minimum if how == "min" else np.maximum
            whole = steps * counts / self._expected if how == "mean" else extreme(steps, 0)
            steps = np.where(short, whole, steps)
        return np.where(counts > 0, steps, 0)

    def _drop_thin_steps(self, values: Series, steps: Series) -> None:
        """A day of which only the night is known is not known."""
        cells, known = self._cells, ~np.isnan(steps)
        known[cells.spares] = False
        shares = np.minimum(cells.counts(values) / np.maximum(self._expected, 1), 1) * known
        usual = np.bincount(cells.owners, shares) / np.bincount(cells.owners, known)
        thin = known & (2 * shares < usual[cells.owners]) & self._steady
        steps[thin] = np.nan
        self._note(cells.owners[thin], "A step that lacks most of its rows was read as a gap.")

    def _check_sums(self, values: Series, steps: Series) -> None:
        cells = self._cells
        lines = self._reading.lines[cells.owners]
        steps[lines] *= self._expected[lines]
        short = (cells.counts(values) < self._expected) & ~np.isnan(steps) & self._steady
        self._note(
            cells.owners[short],
            "Some steps lack rows, so their sums may be too low. If a missing row means none, "
            "set \"fill\" => 'zero'; if not, aggregate => 'mean' is safe.",
            doubt="sums",
        )

    def _use(self, column: int, totals: Series) -> tuple[Series, Series]:
        """Of a counter: its rise up to each row, and in each step."""
        rows, cells, regular = self._rows, self._cells, self._reading.regular
        owners, counter = rows.block.times.owners, f"The counter {self._given.name(column)}"
        own_steps = self._reading.own.along(rows.block.times.counts).step
        rise, previous, resets, jumps = rises(totals, owners, rows.times / own_steps)
        self._note(owners[resets], f"{counter} was reset, or rolled over.")
        jumped = f"{counter} jumped by far more than ever before, which was not read as use."
        self._note(owners[jumps], jumped, doubt="jump")
        sums = cells.combined(rise, "sum")
        if self._given.filled:
            return rise, sums
        # The readings in a step may cover a little more or less than the step.
        by_time = (rows.times - rows.times[previous]) / own_steps
        lengths = np.where(regular[owners], rows.own_slots - rows.own_slots[previous], by_time)
        covered = cells.combined(np.where(np.isnan(rise), np.nan, lengths), "sum")
        # This column may be read less often than another.
        read = (previous < np.arange(len(owners))) & (owners[previous] == owners)
        usual = np.fmax(np.bincount(owners, lengths * read) // np.bincount(owners, read), 1)
        slack = np.where(regular, _REGULAR_COVER, _IRREGULAR_COVER)[cells.owners]
        longest = slack * np.maximum(self._expected, usual[cells.owners])
        close = (self._expected / slack <= covered) & (covered <= longest)
        return rise, np.where(close, sums * (self._expected / covered), np.nan)

    def _note(self, members: Counts, text: str, doubt: str | None = None) -> None:
        self._report.note(self._rows.block.series[np.unique(members)], text, doubt)

    @property
    def _steady(self) -> Flags:
        """Whether a cell's series has had one rate throughout."""
        return (self._reading.regular & ~self._reading.changed)[self._cells.owners]

    @functools.cached_property
    def _edges(self) -> tuple[Counts, Counts]:
        """Of each cell."""
        grid = self._reading.grid.of(self._cells.owners)
        return grid.times(self._slots), grid.times(self._slots + 1)

    @functools.cached_property
    def _shares(self) -> Series:
        """Of its step, the part that follows each row."""
        begins, ends = (each[self._cells.of_rows] for each in self._edges)
        return ((ends - self._rows.times) / (ends - begins)).clip(0, 1)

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
