"""Finds the series in which a missing row may mean zero or no change, and not a lost reading.

A sensor loses rows whatever their values are. Events leave out the zeros, and storing on change
leaves out the repeats, so each leaves a mark in the values that remain.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.grid import MonthlyGrid, TimeGrid, WeeklyGrid
from ..timegrid.times import NO_GAP, Times
from .row_pattern import RowPattern
from .status import StatusReport

FEW_MISSING = 0.04
"""With a smaller share of steps missing, every `fill` gives about the same forecast."""

_LEAST_ROWS = 5
_RECENT_ROWS = 2_880
# Leaving out this share of zeros raises a forecast by more than a tenth.
_MANY_MISSING = 0.1
# Without a deadband, fewer than one series in 10,000 has this many changes so near its smallest.
_CHANGES_AT_THE_EDGE = 8
_EDGE_WIDTH = 1.25

Test = Callable[[RowPattern], Flags]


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
                report.fail_many(ids[found], reason, [target])
            passed &= ~found
        if options.details:
            sparse = passed & (pattern.missing_share > 1 / 3) & ~rate_changed[members]
            report.note(ids[sparse], f"Many steps of {name} have no value, and were read as gaps.")


def _suspects(times: Times, grid: TimeGrid, regular: Flags) -> Counts:
    """Screens the series without a pass over their rows."""
    members = np.flatnonzero(times.counts >= _LEAST_ROWS)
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
    enough = np.flatnonzero(times.counts >= _LEAST_ROWS)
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
    scattered = _among(pattern, ~regular, _is_scattered)
    arrivals = _among(pattern, scattered, lambda suspects: suspects.roughness >= 0.7)
    if interval := options.interval:
        size = interval.size(options.clock)
        arrivals = _among(pattern, arrivals, lambda suspects: _empty_share(suspects, size) > 0.05)
    steady = ~scattered & ~rate_changed
    return [
        (
            _omits_repeats(pattern) | _rests_in_silences(pattern),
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
            _omits_zeros(pattern, steady, summed=options.aggregate == "sum"),
            f"{name} looks like events: many steps have no row, and no row is 0. Set {zero} if a "
            f"missing row means none, {previous} if it means no change, or {gap} if it was lost.",
        ),
    ]


def _among(pattern: RowPattern, candidates: Flags, test: Test) -> Flags:
    """The candidates that pass a test, which is not run on the others."""
    passed = np.zeros(len(candidates), bool)
    if len(members := np.flatnonzero(candidates)):
        passed[members] = test(pattern.select(members))
    return passed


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


def _omits_repeats(pattern: RowPattern) -> Flags:
    """Whether no change is below some size, as with a deadband, and silences hide no larger one."""
    on_change = pattern.has_next & ~_heartbeats(pattern)
    smallest = pattern.least(pattern.changes, on_change)
    at_edge = pattern.times.count(
        on_change & (pattern.changes < pattern.for_rows(_EDGE_WIDTH * smallest))
    )
    needed = np.clip(pattern.times.count(on_change), _LEAST_ROWS - 1, _CHANGES_AT_THE_EDGE)
    has_deadband = at_edge >= needed
    return _among(
        pattern,
        has_deadband,
        lambda suspects: _is_flat_in_silences(suspects, smallest[has_deadband]),
    )


def _heartbeats(pattern: RowPattern) -> Flags:
    """The intervals after which a historian stored a row though nothing had changed."""
    longest = np.maximum.reduceat(pattern.durations, pattern.times.begins)
    at_longest = pattern.durations >= pattern.for_rows(0.95 * longest)
    recurs = (pattern.times.count(at_longest) >= 4) & (longest > 2.5)
    return at_longest & pattern.for_rows(recurs)


def _is_flat_in_silences(pattern: RowPattern, deadband: Series) -> Flags:
    """Tells a deadband from a trend or a clean season, which have no small changes either."""
    changes = pattern.changes
    has_next = pattern.has_next
    log_durations = np.log(pattern.durations)
    usual_duration = np.exp(pattern.mean(log_durations, has_next))
    long = pattern.durations > pattern.for_rows(1.25 * usual_duration)
    short = has_next & ~long
    long_counts = pattern.times.count(long)
    long_change = pattern.mean(changes, long)
    short_change = pattern.mean(changes, short)
    stretch = np.exp(pattern.mean(log_durations, long) - pattern.mean(log_durations, short))
    rises = pattern.share(has_next & (np.roll(pattern.values, -1) > pattern.values))
    # Over lost rows a trend's change grows with the stretch, and a random walk's with its root.
    flat = (long_counts >= 2) & (stretch >= 1.6) & (long_change <= stretch**0.4 * short_change)
    # A line across the gaps of a series that moves one way is close enough to any reading.
    flat &= (rises >= 0.1) & (rises <= 0.9) & (deadband > short_change / 1000)

    # Across a lost row, a series would move as far as it does in two intervals elsewhere.
    doubles = short & np.roll(short, -1)
    double_changes = np.abs(np.roll(pattern.values, -2) - pattern.values)
    expected = pattern.mean(double_changes, doubles)
    deviation = np.sqrt(pattern.mean((double_changes - pattern.for_rows(expected)) ** 2, doubles))
    stalls = expected - long_change > 4 * deviation / np.sqrt(long_counts)
    stalls &= long_change < 0.8 * expected
    wide = deadband >= 0.45 * short_change
    if not _has_opening_hours(pattern.grid):
        # A short cycle of values does not repeat one either, until it has lost many rows.
        off_step = pattern.share(np.abs(pattern.durations - np.rint(pattern.durations)) > 0.1)
        no_cycle = (off_step >= 0.2) | (pattern.missing_share >= 0.25)
        return flat & (stalls | (wide & no_cycle))

    # Opening hours also end at about the level where they begin, but only once a day.
    days = (pattern.times.lasts - pattern.times.firsts) / pattern.grid.clock.day
    closings = pattern.times.count(long & (pattern.durations - pattern.skipped > 1.5))
    exact = pattern.share(has_next & (changes <= pattern.for_rows(1.000001 * deadband))) >= 0.5
    within_days = pattern.grid.step < pattern.grid.clock.day
    return flat & (((stalls | wide) & (closings >= 1.5 * days)) | (wide & exact & within_days))


def _has_opening_hours(grid: TimeGrid) -> bool:
    """Whether it is a schedule that closes for a night or longer."""
    if not isinstance(grid, WeeklyGrid):
        return False
    pauses = np.diff(grid.phases, append=grid.phases[0] + 7 * grid.clock.day)
    return bool(pauses.max() >= 8 * grid.clock.hour)


def _rests_in_silences(pattern: RowPattern) -> Flags:
    """Whether a lone row at the lowest value, such as a machine's 0, comes before each silence."""
    lowest = np.minimum.reduceat(pattern.values, pattern.times.begins)
    at_rest = pattern.values == pattern.for_rows(lowest)
    rest_counts = pattern.times.count(at_rest)
    long = pattern.skipped >= 2
    resting = pattern.times.count(at_rest & long)
    repeats = pattern.times.count(at_rest & pattern.has_next & (pattern.changes == 0))
    mostly = (3 * resting > 2 * pattern.times.count(long)) & (3 * resting > 2 * rest_counts)
    # A series that is often at its lowest is so before a few silences by chance.
    by_chance = (rest_counts / pattern.times.counts) ** resting
    return mostly & (resting >= 3) & (2 * repeats < resting) & (by_chance < 1e-4)


def _omits_zeros(pattern: RowPattern, candidates: Flags, summed: bool) -> Flags:
    """Whether many steps have no row, no row is 0, and zeros would fit among the values."""
    lowest = np.minimum.reduceat(pattern.values, pattern.times.begins)
    highest = np.maximum.reduceat(pattern.values, pattern.times.begins)
    candidates = candidates & (pattern.silence_counts >= 3)
    nonzero = (lowest > 0) | (highest < 0)
    # Sales may have a few returns.
    nonzero |= _among(pattern, candidates & (lowest < 0) & (highest > 0), _has_few_returns)
    return _among(pattern, candidates & nonzero, lambda suspects: _lacks_zeros(suspects, summed))


def _has_few_returns(pattern: RowPattern) -> Flags:
    values = pattern.values
    no_quantities = pattern.times.count((values == 0) | (values != np.rint(values)))
    return (no_quantities == 0) & (pattern.share(values < 0) <= 0.1)


def _lacks_zeros(pattern: RowPattern, summed: bool) -> Flags:
    sizes = np.abs(pattern.values)
    mean_size = pattern.total(sizes) / pattern.times.counts
    silent_share = pattern.silence_counts / pattern.interval_counts
    # This is over a half by three and a half standard errors.
    mostly_silent = silent_share > np.minimum(0.5 + 1.75 / np.sqrt(pattern.interval_counts), 0.99)
    many_missing = pattern.missing_share >= _MANY_MISSING
    smallest = np.minimum.reduceat(sizes, pattern.times.begins)
    near_zero = smallest <= np.maximum(0.7 * mean_size, 1)
    found = _among(pattern, near_zero, _fades_into_silences)
    sparse = mostly_silent | (many_missing & near_zero)
    found |= _among(
        pattern, sparse, lambda suspects: _has_event_sizes(suspects, mostly_silent[sparse], summed)
    )
    if summed:
        # A total is made up for lost rows, which needs them to be lost one by one.
        found |= (pattern.silence_counts >= 5) & (pattern.missing_share > 2 * silent_share + 0.05)
    return found


def _fades_into_silences(pattern: RowPattern) -> Flags:
    """Whether the values beside the silences are far smaller than the rest, as at dusk."""
    sizes = np.abs(pattern.values)
    mean_size = pattern.total(sizes) / pattern.times.counts
    spread = np.sqrt(
        pattern.total((sizes - pattern.for_rows(mean_size)) ** 2) / pattern.times.counts
    )
    edge_size = pattern.mean(sizes + np.roll(sizes, -1), pattern.silences) / 2
    no_accident = mean_size - edge_size > 3.5 * spread / np.sqrt(pattern.silence_counts)
    missing = pattern.total(pattern.skipped)
    return (3 * missing >= pattern.times.counts) & no_accident & (edge_size < 0.5 * mean_size)


def _has_event_sizes(pattern: RowPattern, mostly_silent: Flags, summed: bool) -> Flags:
    """Whether the values are counts from 1 up, or amounts that hardly depend on each other."""
    sizes = np.abs(pattern.values)
    unit = np.minimum.reduceat(sizes, pattern.times.begins)
    multiples = sizes / pattern.for_rows(unit)
    whole = pattern.times.count(np.abs(multiples - np.rint(multiples)) > 1e-3) == 0
    single_share = pattern.times.count(multiples < 1.5) / pattern.times.counts
    counts = whole & (single_share >= 0.05) & ((unit == 1) | (single_share <= 0.9))
    # Amounts by the day are mostly sales, and those at shorter steps are mostly measurements.
    amounts = (pattern.grid.step >= pattern.grid.clock.day) | summed
    relative_noise = pattern.noise(np.log(sizes))
    found = counts & (mostly_silent | (pattern.roughness >= 0.55))
    found |= mostly_silent & (whole | (relative_noise >= 0.08)) & (pattern.roughness >= 0.8)
    return found | (amounts & (relative_noise >= 0.35) & (pattern.roughness >= 0.9))
