"""Recognises values that are stored only when they change.

A historian with a *deadband* of 0.5 stores 20.0, then nothing while the temperature stays near it,
and then 20.5. Its silences are no gaps, since the last value still holds. Any of these is a sign:

- No change is smaller than some deadband, and the value moves little across the silences.
- Rows are missing just at the peaks and troughs, twice a day or more.
- A lone row at the lowest value, such as a machine's 0, comes before each silence.

Lengths of intervals are in steps throughout.
"""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..timegrid.grid import TimeGrid, WeeklyGrid
from .row_pattern import MIN_ROWS, RowPattern

# An interval of more steps than these has skipped one row, or two.
_ONE_SKIPPED = 1.5
_TWO_SKIPPED = 2.5
# A silence of this many hours may be a night. With this many silences a day, not all are nights.
_NIGHT_HOURS = 8
_MIN_SILENCES_PER_DAY = 1.5

# A deadband leaves many changes at its edge, which is within this factor of the smallest change.
# Without one, fewer than one series in 10,000 has this many changes there.
_EDGE_WIDTH = 1.25
_CHANGES_AT_THE_EDGE = 8
# A heartbeat is a row that is stored after a fixed longest silence. It shows as this many intervals
# with at least this share of the longest one's length.
_MIN_HEARTBEATS = 4
_HEARTBEAT_SHARE = 0.95

# To compare the changes across them, an interval is long if it is this many times the usual one.
_LONG_INTERVAL_RATIO = 1.25
# The long intervals must be this many times as long as the others, for the comparison to show much.
_MIN_STRETCH = 1.6
# Over lost rows, a trend's change grows in proportion to the stretch, and a random walk's with its
# square root. A change that grows with at most this power of the stretch is flat.
_FLAT_EXPONENT = 0.4
# If a series moves one way in all but this share of its intervals, a line across its gaps is close
# enough to any reading.
_MIN_SHARE_IN_EACH_DIRECTION = 0.1
# A deadband this many times smaller than the usual change is only the values' resolution.
_MAX_CHANGE_PER_DEADBAND = 1000
# A deadband is wide if it is this share of the usual change. That is a sign even without a stall.
_WIDE_DEADBAND_SHARE = 0.45
# A short cycle of values has no small changes either. It is ruled out if this share of the steps
# are missing, or if this share of the intervals lie over this many steps from a whole number.
_MISSING_SHARE_OF_NO_CYCLE = 0.25
_OFF_STEP_SHARE_OF_NO_CYCLE = 0.2
_OFF_STEP = 0.1
# A change within this factor of the deadband is the deadband itself, apart from rounding.
_ROUNDING = 1.000001

# A series stalls if it moves less across its silences than across two plain intervals: by this many
# standard errors, and to under this share of that move. Without a deadband, the share is smaller.
_STALL_STANDARD_ERRORS = 4
_STALL_SHARE_WITH_DEADBAND = 0.8
_STALL_SHARE_AT_TURNS = 0.5
# Pauses at turns need this many silences. The screen asks for changes across them that are under
# this share of the other changes.
_MIN_PAUSES = 10
_QUIETER_SHARE = 0.85

# Resting needs this many silences that follow the lowest value, with at most this probability of
# being an accident.
_MIN_RESTS = 3
_MAX_CHANCE_OF_RESTS = 1e-4


def looks_stored_on_change(pattern: RowPattern) -> Flags:
    """Return whether each series seems to leave out the rows that would repeat its value."""
    times = pattern.times
    # These rows come before a silence. They include each series' last row.
    silences = np.flatnonzero(times.gaps > pattern.for_rows(pattern.steps * 3 // 2))
    lowest_counts = times.count(pattern.values == pattern.for_rows(pattern.lowest))
    # Each sign has a quick screen, which rules out most series before a close look.
    return (
        pattern.test_among(_may_have_deadband(pattern, silences), _has_deadband)
        | pattern.test_among(_is_quieter_in_silences(pattern, silences), _pauses_where_it_turns)
        | pattern.test_among(lowest_counts >= _MIN_RESTS, _rests_in_silences)
    )


def _may_have_deadband(pattern: RowPattern, silences: Counts) -> Flags:
    """Return whether several changes are about as small as the smallest outside the silences."""
    times = pattern.times
    changes = pattern.changes.copy()
    changes[silences] = np.inf
    edge = _EDGE_WIDTH * np.minimum.reduceat(changes, times.begins)
    # A series' last row has a change of 0, which must not count.
    small_changes = times.count(pattern.changes < pattern.for_rows(edge)) - 1
    return small_changes >= np.clip(times.counts // 4, MIN_ROWS - 1, _CHANGES_AT_THE_EDGE)


def _has_deadband(pattern: RowPattern) -> Flags:
    """Return whether no change is below some size, and the silences hide no larger ones."""
    on_change = pattern.has_next & ~_heartbeats(pattern)
    deadband = pattern.minimum(pattern.changes, on_change)
    at_edge = on_change & (pattern.changes < pattern.for_rows(_EDGE_WIDTH * deadband))
    needed = np.clip(pattern.times.count(on_change), MIN_ROWS - 1, _CHANGES_AT_THE_EDGE)
    has_edge = pattern.times.count(at_edge) >= needed
    return pattern.test_among(
        has_edge, lambda subset: _is_flat_in_silences(subset, deadband[has_edge])
    )


def _heartbeats(pattern: RowPattern) -> Flags:
    """Flag the intervals after which a historian stored a row though nothing had changed."""
    longest = np.maximum.reduceat(pattern.durations, pattern.times.begins)
    at_longest = pattern.durations >= pattern.for_rows(_HEARTBEAT_SHARE * longest)
    recurs = (pattern.times.count(at_longest) >= _MIN_HEARTBEATS) & (longest > _TWO_SKIPPED)
    return at_longest & pattern.for_rows(recurs)


def _is_flat_in_silences(pattern: RowPattern, deadband: Series) -> Flags:
    """Tell a deadband from a trend or a clean season, which have no small changes either."""
    times = pattern.times
    changes = pattern.changes
    has_next = pattern.has_next
    log_durations = np.log(pattern.durations)
    usual_duration = np.exp(times.mean(log_durations, has_next))
    long = pattern.durations > pattern.for_rows(_LONG_INTERVAL_RATIO * usual_duration)
    short = has_next & ~long
    long_change = times.mean(changes, long)
    short_change = times.mean(changes, short)
    stretch = np.exp(times.mean(log_durations, long) - times.mean(log_durations, short))
    rising_share = pattern.share(has_next & (np.roll(pattern.values, -1) > pattern.values))

    flat = (times.count(long) >= 2) & (stretch >= _MIN_STRETCH)
    flat &= long_change <= stretch**_FLAT_EXPONENT * short_change
    flat &= rising_share >= _MIN_SHARE_IN_EACH_DIRECTION
    flat &= rising_share <= 1 - _MIN_SHARE_IN_EACH_DIRECTION
    flat &= deadband > short_change / _MAX_CHANGE_PER_DEADBAND

    stalls = _stalls(pattern, long, short, _STALL_SHARE_WITH_DEADBAND)
    wide = deadband >= _WIDE_DEADBAND_SHARE * short_change
    if not _has_opening_hours(pattern.grid):
        return flat & (stalls | (wide & _is_no_short_cycle(pattern)))

    # Opening hours also end at about the level where they begin, but only once a day.
    closings = times.count(long & (pattern.durations - pattern.skipped > _ONE_SKIPPED))
    closes_often = closings >= _MIN_SILENCES_PER_DAY * _days_covered(pattern)
    by_one_deadband = has_next & (changes <= pattern.for_rows(_ROUNDING * deadband))
    moves_in_notches = wide & (pattern.share(by_one_deadband) >= 0.5)
    within_days = pattern.grid.step < pattern.grid.clock.day
    return flat & (((stalls | wide) & closes_often) | (moves_in_notches & within_days))


def _is_no_short_cycle(pattern: RowPattern) -> Flags:
    """Return whether the rows are too irregular for a clean cycle that never repeats a value."""
    off_step = np.abs(pattern.durations - np.rint(pattern.durations)) > _OFF_STEP
    often_off_step = pattern.share(off_step) >= _OFF_STEP_SHARE_OF_NO_CYCLE
    return often_off_step | (pattern.missing_share >= _MISSING_SHARE_OF_NO_CYCLE)


def _has_opening_hours(grid: TimeGrid) -> bool:
    """Return whether the grid is a schedule that closes for a night or longer."""
    if not isinstance(grid, WeeklyGrid):
        return False
    pauses = np.diff(grid.phases, append=grid.phases[0] + 7 * grid.clock.day)
    return bool(pauses.max() >= _NIGHT_HOURS * grid.clock.hour)


def _days_covered(pattern: RowPattern) -> Series:
    return (pattern.times.lasts - pattern.times.firsts) / pattern.grid.clock.day


def _is_quieter_in_silences(pattern: RowPattern, silences: Counts) -> Flags:
    """Return whether a series has many silences, and changes less across them than elsewhere."""
    bounds = silences.searchsorted(pattern.times.offset_array)
    counts = np.diff(bounds) - 1
    in_silences = np.add.reduceat(pattern.changes[silences], bounds[:-1])
    elsewhere = (pattern.total(pattern.changes) - in_silences) / (pattern.interval_counts - counts)
    return (counts >= _MIN_PAUSES) & (in_silences / counts < _QUIETER_SHARE * elsewhere)


def _pauses_where_it_turns(pattern: RowPattern) -> Flags:
    """Return whether rows are missing just at peaks and troughs, as under a narrow deadband."""
    long = pattern.durations > _ONE_SKIPPED
    pauses = long & (pattern.times.gaps < _NIGHT_HOURS * pattern.grid.clock.hour)
    needed = np.maximum(_MIN_SILENCES_PER_DAY * _days_covered(pattern), _MIN_PAUSES)
    stalls = _stalls(pattern, pauses, pattern.has_next & ~long, _STALL_SHARE_AT_TURNS)
    return (pattern.times.count(pauses) >= needed) & stalls


def _stalls(pattern: RowPattern, long: Flags, short: Flags, max_share: float) -> Flags:
    """Return whether a series moves less across its long intervals than a lost row explains.

    Across a lost row, it would move as far as it does in two short intervals.
    """
    times = pattern.times
    pairs = short & np.roll(short, -1)
    pair_changes = np.abs(np.roll(pattern.values, -2) - pattern.values)
    expected = times.mean(pair_changes, pairs)
    deviation = np.sqrt(times.mean((pair_changes - pattern.for_rows(expected)) ** 2, pairs))
    standard_error = deviation * np.sqrt(1 / times.count(long) + 1 / times.count(pairs))
    actual = times.mean(pattern.changes, long)
    significant = expected - actual > _STALL_STANDARD_ERRORS * standard_error
    return significant & (actual < max_share * expected)


def _rests_in_silences(pattern: RowPattern) -> Flags:
    """Return whether a lone row at the lowest value comes before each silence."""
    times = pattern.times
    at_lowest = pattern.values == pattern.for_rows(pattern.lowest)
    lowest_counts = times.count(at_lowest)
    # A schedule explains the silences outside its hours, unless the lowest value is 0.
    after_hours = (pattern.durations > _TWO_SKIPPED) & pattern.for_rows(pattern.lowest == 0)
    long = (pattern.skipped >= 2) | after_hours
    rests = times.count(at_lowest & long)
    # Over two thirds of the silences follow the lowest value, and the other way round.
    go_together = (3 * rests > 2 * times.count(long)) & (3 * rests > 2 * lowest_counts)
    repeats = times.count(at_lowest & pattern.has_next & (pattern.changes == 0))
    seldom_repeats = 2 * repeats < rests
    # If a series is often at its lowest value, a few silences follow that value by chance.
    chance = (lowest_counts / times.counts) ** rests
    return go_together & seldom_repeats & (rests >= _MIN_RESTS) & (chance < _MAX_CHANCE_OF_RESTS)
