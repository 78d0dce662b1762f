"""Scores silences and repeated values that last too long, and rows at unusual times."""

from __future__ import annotations

import heapq
from typing import NamedTuple

import numpy as np

from ....api import Series
from ....api.ragged import Counts, Flags
from .profile import References, gather
from .running import KnownSteps, delayed, run_lengths, running_count, running_reduce

_SHORTEST_FLAT = 16
_MIN_CHANGES = 16
_SHORTEST_SILENCE = 6
# A stretch is odd at this many times the third longest before it.
_BEYOND_USUAL = 2
_USUAL_RANK = 3
# A time is outside the schedule if at most this share of its references had a row.
_SCHEDULED_SHARE = 0.25
_MIN_EMPTY_REFERENCES = 2
# A value is a stray if its time ends this many consecutive steps that have always been empty.
_EMPTY_STEPS = 4
# A stray is odd only if the schedule has held for this many empty steps for each stray so far.
_EMPTY_STEPS_FOR_A_STRAY = 50
_UNSCHEDULED_SCORE = 2.0


class _Attendance(NamedTuple):
    """How often the references of each step had a value."""

    share: Series
    """The share of the known references that had one, or NaN if none is known."""
    known: Counts
    """How many references there are, without those in an outage."""


def flat_scores(values: Series, known: KnownSteps, is_expected: Flags) -> Series:
    """Score each run of one value by its length. A value that was expected does not count."""
    packed = known.pack(values)
    repeats = packed == delayed(packed, 1)
    if not repeats.any():
        return np.zeros_like(values)
    # A series that has hardly ever moved has not stopped moving.
    has_moved = running_count(~repeats) > _MIN_CHANGES
    lengths = run_lengths(repeats & (known.pack(is_expected.astype(float)) == 0), ~repeats)
    return known.unpack(_score_lengths(lengths, _SHORTEST_FLAT) * has_moved)


def presence_scores(
    values: Series, references: References, longest_break: int, ends: Counts
) -> tuple[Series, Series]:
    """Return the scores of silences, and of values at times that usually have none.

    A silence counts only the steps that usually have a value, so nights and weekends may be empty.
    One of more than `longest_break` steps is an outage, and teaches nothing about the schedule.
    `ends` has each series' end. The steps from there on are the stack's padding, and no silence.
    """
    present = ~np.isnan(values)
    silence = np.zeros(values.shape)
    unscheduled = np.zeros(values.shape)
    steps = np.arange(values.shape[1])
    begins = np.where(present.any(axis=1), present.argmax(axis=1), len(steps))
    missing = ~present & (steps >= begins[:, None]) & (steps < ends[:, None])
    gappy = np.flatnonzero(missing.any(axis=1))
    if not len(gappy):
        return silence, unscheduled
    present = present[gappy]
    missing = missing[gappy]
    is_first_day = np.broadcast_to(references.first_of_its_kind, values.shape)[gappy]
    in_a_break = missing & (run_lengths(missing, present) <= longest_break)
    # This is 1 for a value, 0 for a break, and NaN for an outage.
    presence = np.where(present | in_a_break, present, np.nan)
    daily = _attendance(presence, references.like_days)
    # A first weekend has no like days, so it goes by the days before it.
    first_steps = np.flatnonzero(is_first_day.any(axis=0))
    recent = _attendance(presence, references.recent_days[first_steps])
    is_first = is_first_day[:, first_steps]
    daily.share[:, first_steps] = np.where(is_first, recent.share, daily.share[:, first_steps])
    daily.known[:, first_steps] = np.where(is_first, recent.known, daily.known[:, first_steps])
    weekly = _attendance(presence, references.weeks)

    is_closed = _closed_times(missing, daily, weekly, is_first_day)
    silent_steps = run_lengths(missing & ~is_closed, present)
    silence[gappy] = _score_lengths(silent_steps, _SHORTEST_SILENCE)
    unscheduled[gappy] = _UNSCHEDULED_SCORE * _unscheduled_values(present, missing, daily, weekly)
    return silence, unscheduled


def _closed_times(
    missing: Flags, daily: _Attendance, weekly: _Attendance, is_first_day: Flags
) -> Flags:
    """Return whether each step lies at a time that usually has no value."""
    is_closed = (daily.share <= _SCHEDULED_SHARE) | ((weekly.share == 0) & (weekly.known > 1))
    is_closed &= ~(weekly.share > 1 / 2)
    # What is closed each night may also be closed on its first weekend.
    was_closed = is_closed & missing & (daily.known >= _MIN_EMPTY_REFERENCES)
    has_opening_hours = running_count(was_closed) > _SHORTEST_SILENCE
    return is_closed | (is_first_day & has_opening_hours)


def _unscheduled_values(
    present: Flags, missing: Flags, daily: _Attendance, weekly: _Attendance
) -> Flags:
    """Return whether each step has a value at a time that has always been empty."""
    always_empty = (daily.share == 0) & (daily.known >= _MIN_EMPTY_REFERENCES) & ~(weekly.share > 0)
    # A sensor that loses rows at random leaves single times empty, but not several in a row.
    always_empty = running_reduce(np.minimum, always_empty.astype(float), _EMPTY_STEPS) == 1
    is_stray = always_empty & present
    # The schedule must have held before. Consecutive strays count as one.
    follows_stray = delayed(is_stray.astype(float), 1) == 1
    strays = running_count(is_stray & ~follows_stray)
    empty_steps = running_count(always_empty & missing)
    return is_stray & (empty_steps >= _EMPTY_STEPS_FOR_A_STRAY * strays)


def _attendance(presence: Series, references: Counts) -> _Attendance:
    gathered = gather(presence, references)
    known = (~np.isnan(gathered)).sum(axis=0, dtype=np.int8)
    return _Attendance((gathered == 1).sum(axis=0, dtype=np.int8) / known, known)


def _score_lengths(lengths: Counts, shortest: int) -> Series:
    """Return each running length as a multiple of the limit that earlier stretches set."""
    scores = np.zeros(lengths.shape)
    long_enough: Flags = _BEYOND_USUAL * lengths >= shortest
    for series in np.flatnonzero(long_enough.any(axis=1)).tolist():
        edges = np.flatnonzero(np.diff(long_enough[series], prepend=False, append=False))
        # This is a heap of the longest stretches so far, with the shortest of them first.
        longest = [0] * _USUAL_RANK
        for start, stop in edges.reshape(-1, 2).tolist():
            limit = max(shortest, _BEYOND_USUAL * longest[0])
            scores[series, start:stop] = lengths[series, start:stop] / limit
            heapq.heappushpop(longest, int(lengths[series, stop - 1]))
    return scores
