"""Finds the series in which a missing row may mean zero or no change, and not a lost reading.

A sensor loses rows whatever their values are. Events leave out the zeros, and storing on change
leaves out the repeats, so each leaves a mark in the values that remain. `events.py` and
`on_change.py` look for those marks, and this module looks for events at no fixed times.

A target with such a mark fails until `fill` says what its missing rows mean. A NULL counts as a
missing row.
"""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..limits import CONTEXT_STEPS
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.grid import MonthlyGrid, TimeGrid, WeeklyGrid
from ..timegrid.times import NO_GAP, Times
from .events import looks_like_events
from .on_change import looks_stored_on_change
from .repeated_times import BURSTS_PER_STEP
from .row_pattern import MIN_ROWS, RowPattern
from .status import StatusReport

FEW_MISSING = 0.04
"""With a smaller share of steps missing, every `fill` gives about the same forecast."""

# Rows from before a default context say little about the forecast, and are not checked.
_RECENT_ROWS = CONTEXT_STEPS
# A target that passes gets a note if more than this share of its steps are missing.
_MISSING_SHARE_FOR_A_NOTE = 1 / 3
# A target has a lower rate than the grid if this share of its intervals equal its shortest.
_MIN_SHARE_AT_STRIDE = 0.4

# Rows keep to no step if this share of the intervals lie over this many steps from a whole number.
_MIN_OFF_STEP_SHARE = 0.35
_OFF_STEP = 0.2
# The logarithm of the interval changes from row to row by 1.4 on average for random arrivals, and
# by 0.6 for a sensor that loses half of its rows.
_MIN_INTERVAL_VARIATION = 0.7
# Scattered rows with a lower `RowPattern.roughness` are samples of a smooth curve.
_MIN_ROUGHNESS_OF_ARRIVALS = 0.7
# If `output_interval` is so long that at most this share of steps are empty, `fill` hardly matters.
_MAX_EMPTY_SHARE = 0.05


def check_silences(
    block: SeriesRows,
    value_times: Times,
    grid: TimeGrid,
    regular: Flags,
    rate_changed: Flags,
    options: ResampleOptions,
    report: StatusReport,
) -> None:
    """Fail each target whose missing rows need a `fill`.

    `value_times` has the distinct times at which any target has a value.
    """
    if options.fill is not None or options.counter:
        return
    if isinstance(grid, MonthlyGrid):
        # Any times that lie about a month apart get such a grid, so it does not show regularity.
        regular = np.zeros_like(regular)
    for target in range(options.columns.targets):
        values = block.values[target]
        times = value_times
        if options.columns.targets > 1:
            times = block.times.where(~np.isnan(values))
        members = _suspects(times, grid, regular)
        if not len(members):
            continue
        pattern, members = _recent_pattern(block, target, grid, members, options)
        if not len(members):
            continue
        ids = block.ids[members]
        name = options.columns.name(target)
        findings = _findings(pattern, regular[members], rate_changed[members], name, options)
        passed = np.ones(len(ids), bool)
        for flagged, reason in findings:
            if options.detecting:
                report.note(ids[flagged & passed], reason, warning="fill")
            else:
                unexplained = flagged & ~report.gaps_explained[target, ids]
                report.fail_many(ids[unexplained], reason, [target])
            passed &= ~flagged
        if options.details:
            sparse = pattern.missing_share > _MISSING_SHARE_FOR_A_NOTE
            sparse &= passed & ~rate_changed[members]
            report.note(ids[sparse], f"Many steps of {name} have no value, and were read as gaps.")


def _suspects(times: Times, grid: TimeGrid, regular: Flags) -> Counts:
    """Return the series that lack rows or keep to no even step, without a pass over the rows."""
    members = np.flatnonzero(times.counts >= MIN_ROWS)
    spans = times.ticks[times.ends[members] - 1] - times.ticks[times.begins[members]]
    steps = spans / grid.select(members).step + 1
    lacks_rows = times.counts[members] < (1 - FEW_MISSING) * steps
    return members[lacks_rows | ~regular[members] | isinstance(grid, WeeklyGrid)]


def _recent_pattern(
    block: SeriesRows, target: int, grid: TimeGrid, members: Counts, options: ResampleOptions
) -> tuple[RowPattern, Counts]:
    """Return the pattern of these members' last values, and the members that have enough."""
    times = block.times.select(members)
    values = block.values[target][block.times.positions(members)]
    grid = grid.select(members)
    steps = np.broadcast_to(grid.step, len(members))
    known = np.isfinite(values)
    if not known.all():
        times = times.where(known)
        values = values[known]
    # A row that was sent again would pass for a repeated value.
    kept = times.gaps > (steps // BURSTS_PER_STEP).repeat(times.counts)
    if times.counts.max() > _RECENT_ROWS:
        kept &= np.arange(len(values)) >= (times.ends - _RECENT_ROWS).repeat(times.counts)
    if not kept.all():
        times = times.where(kept)
        values = values[kept]
    enough = np.flatnonzero(times.counts >= MIN_ROWS)
    pattern = RowPattern(times, values, grid, np.ones(len(times), np.int64)).select(enough)
    if options.columns.targets > 1 and len(enough):
        pattern = RowPattern(pattern.times, pattern.values, pattern.grid, _strides(pattern))
    return pattern, members[enough]


def _strides(pattern: RowPattern) -> Counts:
    """Return the steps between a target's rows, as it may have a lower rate than the others."""
    lengths = pattern.skipped + 1
    shortest = pattern.minimum(lengths, pattern.has_next)
    at_shortest = pattern.has_next & (lengths == pattern.for_rows(shortest))
    is_usual = pattern.share(at_shortest) >= _MIN_SHARE_AT_STRIDE
    return np.where(is_usual, shortest, 1).astype(np.int64)


def _findings(
    pattern: RowPattern, regular: Flags, rate_changed: Flags, name: str, options: ResampleOptions
) -> list[tuple[Flags, str]]:
    """Return which series show each kind of mark, with the status for that kind."""
    zero, previous, gap = (
        options.format_argument("fill", fill) for fill in ("zero", "previous", "gap")
    )
    scattered = pattern.test_among(~regular, _is_scattered)
    arrivals = pattern.test_among(
        scattered, lambda subset: subset.roughness >= _MIN_ROUGHNESS_OF_ARRIVALS
    )
    if options.interval:
        step = options.interval.size(options.clock)
        arrivals = pattern.test_among(
            arrivals, lambda subset: _empty_share(subset, step) > _MAX_EMPTY_SHARE
        )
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
    """Return whether the intervals keep to no step, and differ as those of random arrivals do."""
    durations = pattern.durations
    whole_steps = np.maximum(np.rint(durations), 1)
    off_step = pattern.has_next & (np.abs(durations - whole_steps) > _OFF_STEP)
    pairs = pattern.has_next & np.roll(pattern.has_next, -1)
    variation = pattern.times.mean(pattern.differences(np.log(durations)), pairs)
    return (pattern.share(off_step) >= _MIN_OFF_STEP_SHARE) & (variation >= _MIN_INTERVAL_VARIATION)


def _empty_share(pattern: RowPattern, step: int) -> Series:
    """Return the share of steps of this length that hold no row."""
    gaps = np.where(pattern.times.gaps == NO_GAP, 0, pattern.times.gaps)
    return pattern.total(np.maximum(gaps - step, 0)) / pattern.total(gaps)
