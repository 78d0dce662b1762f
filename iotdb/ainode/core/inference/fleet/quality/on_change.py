"""Recognises values that are stored only when they change."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..timegrid.grid import TimeGrid, WeeklyGrid
from .row_pattern import LEAST_ROWS, RowPattern

# Without a deadband, fewer than one series in 10,000 has this many changes so near its smallest.
_CHANGES_AT_THE_EDGE = 8
_EDGE_WIDTH = 1.25
# A heartbeat comes after more steps than this.
_LONGEST_PLAIN_INTERVAL = 2.5
_LEAST_PAUSES = 10
_NIGHT_HOURS = 8


def looks_stored_on_change(pattern: RowPattern) -> Flags:
    """Each sign has a quick test, which rules out most series before a close look."""
    times = pattern.times
    silences = np.flatnonzero(times.gaps > pattern.for_rows(pattern.steps * 3 // 2))
    found = pattern.among(_may_omit_repeats(pattern, silences), _omits_repeats)
    found |= pattern.among(_is_quieter_in(pattern, silences), _pauses_where_it_turns)
    lowest_rows = times.count(pattern.values == pattern.for_rows(pattern.lowest))
    return found | pattern.among(lowest_rows >= 3, _rests_in_silences)


def _may_omit_repeats(pattern: RowPattern, silences: Counts) -> Flags:
    """Whether several changes are about as small as the smallest that follows no silence."""
    times = pattern.times
    changes = pattern.changes.copy()
    changes[silences] = np.inf
    edge = _EDGE_WIDTH * np.minimum.reduceat(changes, times.begins)
    # A series' last row has a change of 0, and counts here too.
    small_changes = times.count(pattern.changes < pattern.for_rows(edge)) - 1
    return small_changes >= np.clip(times.counts // 4, LEAST_ROWS - 1, _CHANGES_AT_THE_EDGE)


def _is_quieter_in(pattern: RowPattern, silences: Counts) -> Flags:
    """Whether a series changes less over these intervals, which include its last row."""
    bounds = silences.searchsorted(pattern.times.offset_array)
    counts = np.diff(bounds) - 1
    in_silences = np.add.reduceat(pattern.changes[silences], bounds[:-1])
    elsewhere = (pattern.total(pattern.changes) - in_silences) / (pattern.interval_counts - counts)
    return (counts >= _LEAST_PAUSES) & (in_silences / counts < 0.85 * elsewhere)


def _pauses_where_it_turns(pattern: RowPattern) -> Flags:
    """A narrow deadband drops only the rows at each peak and trough, twice a day or more."""
    long = pattern.durations > 1.5
    brief = long & (pattern.times.gaps < _NIGHT_HOURS * pattern.grid.clock.hour)
    days = (pattern.times.lasts - pattern.times.firsts) / pattern.grid.clock.day
    often = pattern.times.count(brief) >= np.maximum(1.5 * days, _LEAST_PAUSES)
    return often & _stalls(pattern, brief, pattern.has_next & ~long, share=0.5)


def _stalls(pattern: RowPattern, long: Flags, short: Flags, share: float) -> Flags:
    """Across a lost row, a series would move as far as it does in two intervals elsewhere.

    It stalls if it moves less than this share of that, by more than chance.
    """
    doubles = short & np.roll(short, -1)
    double_changes = np.abs(np.roll(pattern.values, -2) - pattern.values)
    expected = pattern.mean(double_changes, doubles)
    deviation = np.sqrt(pattern.mean((double_changes - pattern.for_rows(expected)) ** 2, doubles))
    long_change = pattern.mean(pattern.changes, long)
    error = deviation * np.sqrt(1 / pattern.times.count(long) + 1 / pattern.times.count(doubles))
    return (expected - long_change > 4 * error) & (long_change < share * expected)


def _omits_repeats(pattern: RowPattern) -> Flags:
    """Whether no change is below some size, as with a deadband, and silences hide no larger one."""
    on_change = pattern.has_next & ~_heartbeats(pattern)
    smallest = pattern.least(pattern.changes, on_change)
    at_edge = pattern.times.count(
        on_change & (pattern.changes < pattern.for_rows(_EDGE_WIDTH * smallest))
    )
    needed = np.clip(pattern.times.count(on_change), LEAST_ROWS - 1, _CHANGES_AT_THE_EDGE)
    has_deadband = at_edge >= needed
    return pattern.among(
        has_deadband,
        lambda suspects: _is_flat_in_silences(suspects, smallest[has_deadband]),
    )


def _heartbeats(pattern: RowPattern) -> Flags:
    """The intervals after which a historian stored a row though nothing had changed."""
    longest = np.maximum.reduceat(pattern.durations, pattern.times.begins)
    at_longest = pattern.durations >= pattern.for_rows(0.95 * longest)
    recurs = (pattern.times.count(at_longest) >= 4) & (longest > _LONGEST_PLAIN_INTERVAL)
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

    stalls = _stalls(pattern, long, short, share=0.8)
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
    return bool(pauses.max() >= _NIGHT_HOURS * grid.clock.hour)


def _rests_in_silences(pattern: RowPattern) -> Flags:
    """Whether a lone row at the lowest value, such as a machine's 0, comes before each silence."""
    at_rest = pattern.values == pattern.for_rows(pattern.lowest)
    rest_counts = pattern.times.count(at_rest)
    # A schedule explains its own silences, unless a 0 begins each.
    long = (pattern.skipped >= 2) | (
        (pattern.durations > 2.5) & pattern.for_rows(pattern.lowest == 0)
    )
    resting = pattern.times.count(at_rest & long)
    repeats = pattern.times.count(at_rest & pattern.has_next & (pattern.changes == 0))
    mostly = (3 * resting > 2 * pattern.times.count(long)) & (3 * resting > 2 * rest_counts)
    # A series that is often at its lowest is so before a few silences by chance.
    by_chance = (rest_counts / pattern.times.counts) ** resting
    return mostly & (resting >= 3) & (2 * repeats < resting) & (by_chance < 1e-4)
