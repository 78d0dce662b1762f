"""Puts series with some jitter, repeats or missing rows on their grids, many at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..api.ragged import Counts, spans, starts_of
from .gaps import Flags
from .limits import CONTEXT_STEPS, MAX_TIME
from .series import Fleet, Gridded
from .untidy import MOST_STRAYS, NEAREST_STRAY_STEPS, averaged, known_rows
from .usual_step import (
    SIMILAR_GAPS,
    TIMES_FOR_PHASE,
    TIMES_FOR_STEP,
    anchors_of,
    shortest_true_gap,
    steps_of,
)
from .wall_clock import WallClock

# So that a grid is never much larger than its rows.
_MOST_STEPS_A_ROW = 3
_NO_GAP = 2**62


class _Grids(NamedTuple):
    """Slot 0 is the first step after the values, or the start time."""

    series: Counts
    steps: Counts
    edges: Counts
    """Where slot 0 begins, for the series' own times."""
    anchors: Counts
    """The time of slot 0 in the forecast."""
    first_slots: Counts
    """Of the first value."""

    def where(self, chosen: Flags) -> _Grids:
        return _Grids(*(each[chosen] for each in self))


def nearly_tidy_series(fleet: Fleet, series: Counts, horizon: int, clock: WallClock) -> Gridded:
    """Those of `series` that leave no doubt, each as `untidy_series` would give it."""
    given = fleet.arguments
    series = series[fleet.offsets[series + 1] - fleet.offsets[series] >= TIMES_FOR_PHASE]
    grids = _grids(fleet, series, clock)
    start, ahead = -given.backtest * horizon, given.windows * horizon
    grids = grids.where(np.abs(grids.anchors) + grids.steps * (ahead + 1.0) < 0.99 * MAX_TIME)

    lasts = fleet.offsets[grids.series + 1] - 1
    last_slots = (fleet.times[lasts] - grids.edges) // grids.steps
    begins = np.maximum(start - CONTEXT_STEPS, grids.first_slots)
    ends = np.minimum(start + ahead if given.covariates else 0, last_slots + 1)
    lengths = np.maximum(ends - begins, 1)
    dense = lengths <= _MOST_STEPS_A_ROW * (lasts + 1 - fleet.offsets[grids.series])
    grids, begins, lengths = grids.where(dense), begins[dense], lengths[dense]

    rows, counts = _rows(fleet, grids.series)
    places, known = starts_of(lengths), _known(fleet, rows)
    positions = (fleet.times[rows] - grids.edges.repeat(counts)) // grids.steps.repeat(counts)
    positions += (places - begins).repeat(counts)
    outside = (positions < places.repeat(counts)) | (positions >= (places + lengths).repeat(counts))
    positions[outside] = -1
    return Gridded(
        grids.series,
        averaged(fleet.values[:, rows], positions, known, given.targets, int(lengths.sum())),
        places,
        places + lengths,
        places + start - begins,
        grids.anchors[:, None] + grids.steps[:, None] * np.arange(start - 1, start + ahead),
    )


def _grids(fleet: Fleet, series: Counts, clock: WallClock) -> _Grids:
    given = fleet.arguments
    series, stamps, begins, ends = _stamps(fleet, series)
    gaps = np.diff(stamps, append=0)
    width = int(np.minimum(ends - begins, TIMES_FOR_STEP).max(initial=2)) - 1
    places = ends[:, None] - 1 + np.arange(-width, 0)
    recent = np.where(places >= begins[:, None], gaps.take(places, mode="clip"), _NO_GAP)
    recent.sort()
    common, plain = _common_gaps(recent)
    for inward in range(MOST_STRAYS):
        for edge in gaps[begins + inward], gaps[ends - 2 - inward]:
            plain &= edge // NEAREST_STRAY_STEPS < common
    series, begins, ends = series[plain], begins[plain], ends[plain]

    steps = steps_of(recent[plain], common[plain], clock)
    # Whole days count from local midnight, and follow the clock where it changes.
    days = steps % clock.day == 0
    offsets = days * clock.wall_at(0)
    wall = stamps[ends[:, None] + np.arange(-TIMES_FOR_PHASE, 0)] + offsets[:, None]
    own = anchors_of(wall, steps, clock) - offsets
    edges = own - steps // 2
    if given.start_time is None:
        shifts = ((stamps[ends - 1] - edges) // steps + 1) * steps
        anchors = own + shifts
    else:
        shifts = -((own - given.start_time + steps // 2) // steps) * steps
        anchors = np.full_like(own, given.start_time)
    edges += shifts
    grids = _Grids(series, steps, edges, anchors, (stamps[begins] - edges) // steps)
    by_ticks = (steps <= 7 * clock.day) & ~(days & clock.changes)
    if given.interval_ticks or given.interval_months:
        by_ticks &= steps == given.interval_ticks
    return grids.where(by_ticks)


def _stamps(fleet: Fleet, series: Counts) -> tuple[Counts, Counts, Counts, Counts]:
    """Series that are in order and long enough, the distinct times of values, and their bounds."""
    rows, counts = _rows(fleet, series)
    times, firsts = fleet.times[rows], starts_of(counts)
    falls = np.flatnonzero(times[1:] < times[:-1])
    sound = falls.searchsorted(firsts) == falls.searchsorted(firsts + counts - 1)
    sound &= (times[firsts] >= -MAX_TIME) & (times[firsts + counts - 1] <= MAX_TIME)

    kept = np.flatnonzero(_known(fleet, rows))
    stamps, bounds = times[kept], kept.searchsorted(np.append(firsts, len(times)))
    repeats = np.setdiff1d(np.flatnonzero(stamps[1:] == stamps[:-1]) + 1, bounds)
    if len(repeats):
        stamps, bounds = np.delete(stamps, repeats), bounds - repeats.searchsorted(bounds)
    sound &= np.diff(bounds) >= TIMES_FOR_PHASE
    return series[sound], stamps, bounds[:-1][sound], bounds[1:][sound]


def _common_gaps(gaps: Counts) -> tuple[Counts, Flags]:
    """For each sorted row, `common_gap`, and whether the shortest gaps are plainly that."""
    each, counts = np.arange(len(gaps)), (gaps < _NO_GAP).sum(axis=1)
    similar = (gaps <= gaps[:, :1] * SIMILAR_GAPS).sum(axis=1)
    following = gaps[each, np.minimum(similar, counts - 1)]
    plain = (similar == counts) | (following > gaps[each, similar - 1] * SIMILAR_GAPS)
    plain &= (2 * similar > counts) & (gaps[:, 0] < MAX_TIME // 1000)
    plain &= gaps[:, 0] >= shortest_true_gap(gaps, counts)
    return gaps[each, (similar - 1) // 2], plain


def _rows(fleet: Fleet, series: Counts) -> tuple[Counts | slice, Counts]:
    """Where their rows are, and how many each has."""
    begins, ends = fleet.offsets[series], fleet.offsets[series + 1]
    if len(series) and (begins[1:] == ends[:-1]).all():
        return slice(begins[0], ends[-1]), ends - begins
    return spans(begins, ends - begins), ends - begins


def _known(fleet: Fleet, rows: Counts | slice) -> Flags:
    return known_rows(fleet.times[rows], fleet.values[:, rows], fleet.arguments)
