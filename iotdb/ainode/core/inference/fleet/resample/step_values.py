"""Gives each slot of a series its value, from the rows that lie in it."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags, spans, starts_of
from ..limits import MAX_TIME
from ..quality.status import StatusReport
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.grid import TimeGrid, WeeklyGrid
from ..timegrid.times import runs
from .aggregation import Cells
from .binning import BinnedRows, GridPlan, Span
from .counters import CounterUse
from .resampled import GridGroup, Resampled

_MOST_VALUES = 500_000


def resample_block(
    block: SeriesRows, plan: GridPlan, options: ResampleOptions, report: StatusReport
) -> Iterator[GridGroup]:
    """Yields groups of a bounded size, since a series may have far more slots than rows."""
    rows = BinnedRows(block, plan, options, report)
    output_grid, whole = rows.span()
    longest_step = (
        7 * options.clock.day if isinstance(output_grid, WeeklyGrid) else output_grid.step
    )
    starts = rows.last_times if options.start is None else np.full_like(whole.stops, options.start)
    unfit = _fail_unfit_horizons(block.ids, output_grid, whole.lengths, options, report)
    beyond = longest_step * (whole.lengths.sum(axis=1) + 1.0) > MAX_TIME - np.abs(starts)
    report.fail_many(block.ids[beyond], f"The forecast's times would pass ±{MAX_TIME:.0e} ticks.")
    sound = np.flatnonzero(~(unfit | beyond))
    for run in runs((whole.ends - whole.begins)[sound] * options.columns.count, _MOST_VALUES):
        members = sound[run]
        selected = rows if len(run) == len(beyond) else rows.select(members)
        span = Span(*(bound[members] for bound in whole))
        first = options.extent.first_slots(span.stops, span.lengths)
        yield GridGroup(
            _Steps(selected, span, options, report).resampled(first),
            output_grid.select(members),
            first,
            span.lengths,
        )


def _fail_unfit_horizons(
    ids: Counts, grid: TimeGrid, lengths: Counts, options: ResampleOptions, report: StatusReport
) -> Flags:
    most = options.extent.horizon
    longest = lengths.max(axis=1)
    too_long = longest > most
    unfit = too_long | options.extent.looks_like_a_count(np.full_like(longest, grid.step))
    for member in np.flatnonzero(unfit).tolist():
        step = grid.select(np.array([member])).durations(1)[0].text(options.clock)
        if too_long[member]:
            reason = (
                f"The horizon covers {longest[member]:,} of its steps of {step}, and the limit is "
                f"{most:,}. Set a longer output_interval, or a shorter horizon."
            )
        else:
            reason = (
                f"The horizon is a duration, and shorter than its step of {step}. "
                "For a number of steps, give output_length."
            )
        report.fail(int(ids[member]), reason)
    return unfit


class _Steps:
    """A cell for each slot that is read, and a spare one on either side for the rows outside."""

    def __init__(
        self, rows: BinnedRows, span: Span, options: ResampleOptions, report: StatusReport
    ) -> None:
        self._rows, self._span, self._options, self._report = rows, span, options, report
        self._plan, owners = rows.plan, rows.block.times.owners
        lengths = span.ends - span.begins + 2
        places = starts_of(lengths)
        self._shifts = places + 1 - span.begins
        slots = rows.slots.clip((span.begins - 1)[owners], span.ends[owners])
        self._cells = Cells(slots + self._shifts[owners], places, lengths)
        self._slots = spans(span.begins - 1, lengths)

    def resampled(self, first: Counts) -> Resampled:
        options, rows, upsampled = self._options, self._rows, self._plan.upsampled
        block, values = rows.block, np.empty((options.columns.count, self._cells.size))
        as_timed = self
        if options.backdates_rises and options.columns.covariates:
            # Only a counter's rise counts for an earlier time than its row's.
            as_timed = _Steps(rows.without_lags(), self._span, options, self._report)
        for column, row_values in enumerate(block.values):
            read = self._target if column < options.columns.targets else as_timed._covariate
            values[column] = read(column, row_values)
        if self._plan.binned:
            _, lasts = rows.known(block.values[: options.columns.targets])
            unfinished = block.ids[rows.slots[lasts] >= self._span.complete]
            self._report.note(unfinished, "Its last step is not finished, so it was left out.")
            self._report.note(
                block.ids[upsampled],
                "output_interval is shorter than its step, so lines join its values.",
            )
        positions = (slots + self._shifts for slots in (self._span.begins, self._span.ends, first))
        begins, ends, starts = positions
        return Resampled(block.ids, values, begins, ends, starts, upsampled)

    def _target(self, column: int, as_read: Series) -> Series:
        options, cells, binned = self._options, self._cells, self._plan.binned
        values, how = as_read, options.aggregate or "mean"
        if options.counter:
            use = CounterUse(self._rows, column, options, self._report)
            values, steps = use.rises.amounts, use.in_steps(cells, self._expected)
        elif options.fill == "previous":
            steps = cells.held(values, how, self._shares if binned else None)
        else:
            steps = cells.combined(values, how)
        if options.fill == "zero" or (options.filled and options.counter):
            steps = self._with_zeros(values, steps, "sum" if options.counter else how)
        if binned or options.filled:
            steps[self._unfinished(values, as_read)] = np.nan
        if binned and not (options.filled or options.counter):
            if how != "last":
                self._drop_thin_steps(values, steps)
            if how == "sum":
                self._scale_sums(values, steps)
        return steps

    def _covariate(self, column: int, values: Series) -> Series:
        options, cells, plan = self._options, self._cells, self._plan
        how = "last" if column >= options.columns.count - options.columns.categories else "mean"
        steps = cells.combined(values, how)
        if plan.binned and how == "mean" and not options.filled:
            self._drop_thin_steps(values, steps)
        if (holds := plan.upsampled | (options.fill == "previous")).any():
            _, lasts = self._rows.known(values[None])
            until = np.maximum(self._rows.slot_after(lasts), self._span.complete)
            held = cells.held(values, how, self._shares if plan.binned else None)
            steps = np.where(holds[cells.owners] & (self._slots < until[cells.owners]), held, steps)
        return steps

    def _unfinished(self, values: Series, as_read: Series) -> Flags:
        """The cells before a target's first whole step, and after its last."""
        rows, span, owners = self._rows, self._span, self._cells.owners
        (firsts, _), (_, lasts) = rows.known(values[None]), rows.known(as_read[None])
        begins = rows.slots[firsts]
        ends = span.complete if self._options.filled else rows.complete(lasts)
        if self._plan.binned:
            # A short series needs even a step that it began in the middle of.
            begins = begins + (rows.began_late(firsts) & (ends - begins > 2))
        # A target with no value at all is not a row of zeros.
        ends = np.where(np.isnan(values[firsts]), begins, np.minimum(ends, span.stops))
        return (self._slots < begins[owners]) | (self._slots >= ends[owners])

    def _with_zeros(self, values: Series, steps: Series, how: str) -> Series:
        """Where rows keep to a step of their own, each that is missing is a zero too."""
        counts = self._cells.counts(values)
        if self._plan.binned and how in ("mean", "min", "max"):
            short = self._plan.regular[self._cells.owners] & (counts < self._expected)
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

    def _scale_sums(self, values: Series, steps: Series) -> None:
        """Divides a sum among shorter steps, and makes up for the rows that a longer one lost."""
        cells = self._cells
        upsampled = self._plan.upsampled[cells.owners]
        steps[upsampled] *= self._expected[upsampled]
        counts = cells.counts(values)
        short = (counts < self._expected) & ~np.isnan(steps) & self._steady
        short[cells.spares] = False
        steps[short] *= self._expected[short] / counts[short]
        self._note(
            cells.owners[short],
            "Some steps lack rows, so their sums were scaled up to the whole step. "
            f"If a missing row means none, set {self._options.spell('fill', 'zero')}.",
        )

    def _note(self, members: Counts, text: str, warning: str | None = None) -> None:
        self._report.note(self._rows.block.ids[np.unique(members)], text, warning)

    @property
    def _steady(self) -> Flags:
        """Whether a cell's series has had one rate throughout."""
        return (self._plan.regular & ~self._plan.rate_changed)[self._cells.owners]

    @functools.cached_property
    def _edges(self) -> tuple[Counts, Counts]:
        """Of each cell."""
        grid = self._plan.target.select(self._cells.owners)
        return grid.times(self._slots), grid.times(self._slots + 1)

    @functools.cached_property
    def _shares(self) -> Series:
        """Of its step, the part that follows each row."""
        begins, ends = (edge[self._cells.row_cells] for edge in self._edges)
        return ((ends - self._rows.times) / (ends - begins)).clip(0, 1)

    @functools.cached_property
    def _expected(self) -> Series:
        """The rows that each cell would have if none were missing."""
        if not self._plan.binned:
            return np.ones(self._cells.size)
        owners, (begins, ends) = self._cells.owners, self._edges
        source, counted = (
            self._plan.source.select(owners),
            self._plan.regular & ~self._plan.upsampled,
        )
        lags = self._rows.lags[owners]
        slots = source.ceil(ends + lags) - source.ceil(begins + lags)
        return np.where(counted[owners], slots, (ends - begins) / source.step)
