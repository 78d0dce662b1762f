"""Finds the series in which a missing row may mean zero or no change, and not a lost reading.

A sensor loses rows whatever their values are. Events leave out the zeros, and storing on change
leaves out the repeats, so each leaves a mark in the values that remain.
"""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.grid import MonthlyGrid, TimeGrid, WeeklyGrid
from ..timegrid.times import NO_GAP, Times
from .events import looks_like_events
from .on_change import looks_stored_on_change
from .row_pattern import LEAST_ROWS, RowPattern
from .status import StatusReport

FEW_MISSING = 0.04
"""With a smaller share of steps missing, every `fill` gives about the same forecast."""

_RECENT_ROWS = 2_880


def check_silences(
    block: SeriesRows,
    stamps: Times,
    grid: TimeGrid,
    regular: Flags,
    rate_changed: Flags,
    options: ResampleOptions,
    report: StatusReport,
) -> None:
    """Fails each target whose missing rows need a `fill`. `stamps` are the times with a value."""
    if options.fill is not None or options.counter:
        return
    if isinstance(grid, MonthlyGrid):
        # Any times that lie about a month apart get such a grid.
        regular = np.zeros_like(regular)
    for target in range(options.columns.targets):
        values = block.values[target]
        times = stamps if options.columns.targets == 1 else block.times.where(~np.isnan(values))
        if not len(members := _suspects(times, grid, regular)):
            continue
        pattern, members = _pattern(block, target, grid, members, options)
        if not len(members):
            continue
        ids = block.ids[members]
        name = options.columns.name(target)
        findings = _findings(pattern, regular[members], rate_changed[members], name, options)
        passed = np.ones(len(ids), bool)
        for found, reason in findings:
            if options.detecting:
                report.note(ids[found & passed], reason, warning="fill")
            else:
                report.fail_many(ids[found & ~report.gaps_explained[target, ids]], reason, [target])
            passed &= ~found
        if options.details:
            sparse = passed & (pattern.missing_share > 1 / 3) & ~rate_changed[members]
            report.note(ids[sparse], f"Many steps of {name} have no value, and were read as gaps.")


def _suspects(times: Times, grid: TimeGrid, regular: Flags) -> Counts:
    """Screens the series without a pass over their rows."""
    members = np.flatnonzero(times.counts >= LEAST_ROWS)
    spans = times.ticks[times.ends[members] - 1] - times.ticks[times.begins[members]]
    steps = spans / grid.select(members).step + 1
    lacks_rows = times.counts[members] < (1 - FEW_MISSING) * steps
    return members[lacks_rows | ~regular[members] | isinstance(grid, WeeklyGrid)]


def _pattern(
    block: SeriesRows, target: int, grid: TimeGrid, members: Counts, options: ResampleOptions
) -> tuple[RowPattern, Counts]:
    """The recent values of these members, and the members that have enough of them."""
    times = block.times.select(members)
    values = block.values[target][block.times.positions(members)]
    grid = grid.select(members)
    steps = np.broadcast_to(grid.step, len(members))
    if not (known := np.isfinite(values)).all():
        times = times.where(known)
        values = values[known]
    # A row that was sent again would pass for a repeated value.
    kept = times.gaps > (steps // 20).repeat(times.counts)
    if times.counts.max() > _RECENT_ROWS:
        kept &= np.arange(len(values)) >= (times.ends - _RECENT_ROWS).repeat(times.counts)
    if not kept.all():
        times = times.where(kept)
        values = values[kept]
    enough = np.flatnonzero(times.counts >= LEAST_ROWS)
    pattern = RowPattern(times, values, grid, np.ones(len(times), np.int64)).select(enough)
    if options.columns.targets > 1 and len(enough):
        pattern = RowPattern(pattern.times, pattern.values, pattern.grid, _strides(pattern))
    return pattern, members[enough]


def _strides(pattern: RowPattern) -> Counts:
    """One target may be read at a lower rate than the others, which set the grid."""
    lengths = pattern.skipped + 1
    shortest = pattern.least(lengths, pattern.has_next)
    is_usual = pattern.share(pattern.has_next & (lengths == pattern.for_rows(shortest))) >= 0.4
    return np.where(is_usual, shortest, 1).astype(np.int64)


def _findings(
    pattern: RowPattern, regular: Flags, rate_changed: Flags, name: str, options: ResampleOptions
) -> list[tuple[Flags, str]]:
    """The series of each doubtful kind, with their status."""
    zero, previous, gap = (options.spell("fill", fill) for fill in ("zero", "previous", "gap"))
    scattered = pattern.among(~regular, _is_scattered)
    arrivals = pattern.among(scattered, lambda suspects: suspects.roughness >= 0.7)
    if interval := options.interval:
        size = interval.size(options.clock)
        arrivals = pattern.among(arrivals, lambda suspects: _empty_share(suspects, size) > 0.05)
    steady = ~scattered & ~rate_changed
    return [
        (
            looks_stored_on_change(pattern),
            f"{name} looks stored on change: it has no rows while its value stays the same. "
            f"Set {previous} if each value holds until the next, {zero} if its rows are events, "
            f"or {gap} if rows were lost.",
        ),
        (
            arrivals,
            f"{name} has rows at no fixed times. Set output_interval, and {zero} if they are "
            f"events, {previous} if each value holds until the next, or {gap} if they are samples.",
        ),
        (
            looks_like_events(pattern, steady, summed=options.aggregate == "sum"),
            f"{name} looks like events: many steps have no row, and no row is 0. Set {zero} if a "
            f"missing row means none, {previous} if it means no change, or {gap} if it was lost.",
        ),
    ]


def _is_scattered(pattern: RowPattern) -> Flags:
    """Whether the intervals keep to no step, and differ as those of random arrivals do."""
    durations = pattern.durations
    off_step = pattern.has_next & (np.abs(durations - np.maximum(np.rint(durations), 1)) > 0.2)
    pairs = pattern.has_next & np.roll(pattern.has_next, -1)
    # This is 1.4 for random arrivals, and 0.6 for a sensor that loses half of its rows.
    variation = pattern.mean(pattern.differences(np.log(durations)), pairs)
    return (pattern.share(off_step) >= 0.35) & (variation >= 0.7)


def _empty_share(pattern: RowPattern, step: int) -> Series:
    """The share of steps of this length that hold no row."""
    gaps = np.where(pattern.times.gaps == NO_GAP, 0, pattern.times.gaps)
    return pattern.total(np.maximum(gaps - step, 0)) / pattern.total(gaps)
