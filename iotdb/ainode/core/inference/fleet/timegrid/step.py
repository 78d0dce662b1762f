"""Finds the even slots that series' times were meant to lie on. Times are sorted and distinct."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ...api.ragged import Counts, Flags
from ..limits import MAX_STEP, MAX_TIME
from .grid import EvenGrid, follows_the_clock
from .times import NO_GAP, Times
from .wall_clock import WallClock

TIMES_FOR_PHASE = 32
SIMILAR_GAPS, _STEADY_GAPS = 1.49, 1.03
_GAPS_FOR_STEP = 511
_GAPS_FOR_A_RATE = 12
MOST_STRAYS = 3
_NEAREST_STRAY_STEPS = 100
_SPARSEST = 64
"""Steps for each row, of a series whose rows lie on whole steps but are mostly missing."""
_ROUND_SECONDS = (86_400, 3_600, 1_800, 900, 300, 60, 30, 10, 5)


class InferredGrid(NamedTuple):
    """The even grid that each series' rows seem to follow, and how closely they do."""

    grid: EvenGrid
    regular: Flags
    """Whether the recent times keep to the grid."""
    jitter: Counts
    """How far from its slot a row may lie that was meant for it."""
    pace: Counts
    """The gap after which the next row can be expected."""


def common_gaps(times: Times, clock: WallClock, filled: bool) -> Counts:
    """The middle one of the largest set of similar gaps. `filled`: rows are left out on purpose."""
    recent = times.recent_gaps(_GAPS_FOR_STEP)
    gaps, series = np.sort(recent), np.arange(len(times))
    counts = np.minimum(times.counts - 1, gaps.shape[1])
    common = gaps[series, (counts - 1) // 2]
    plain = gaps[series, counts // 5] * SIMILAR_GAPS >= gaps[series, counts * 4 // 5]
    if len(others := np.flatnonzero(~plain)):
        common[others], plain[others] = _largest_set(gaps[others], counts[others])
    if len(sparse := np.flatnonzero(filled | ~plain)):
        common[sparse] = _lattice(times.select(sparse), common[sparse], clock, filled)
    if not filled and recent.shape[1] >= _GAPS_FOR_A_RATE:
        latest = _rate_of(recent[:, -_GAPS_FOR_A_RATE:], SIMILAR_GAPS)
        common = np.where(latest > SIMILAR_GAPS * common, latest, common)
    return common


def first_rates(times: Times, common: Counts) -> Counts:
    """The gap with which each series began, if that was plainly another, or else 0."""
    places = times.begins[:, None] + np.arange(_GAPS_FOR_A_RATE)
    gaps = times.gaps.take(places, mode="clip")
    rates, steady = _rate_of(gaps, SIMILAR_GAPS), _rate_of(gaps, _STEADY_GAPS)
    return rates * (_differ(rates, common, SIMILAR_GAPS) | _differ(steady, common, 1.1))


def without_strays(times: Times, common: Counts, farthest: Counts, late: bool) -> Times:
    """Drops a few times at either end that lie far from all the others."""
    begins, ends = times.begins, times.ends
    most = np.minimum(MOST_STRAYS, (times.counts - 1) // 2)
    span = np.maximum(times.ticks[ends - 1 - most] - times.ticks[begins + most], common)
    inward = np.arange(1, MOST_STRAYS + 1)

    def strays(places: Counts, spans: float) -> Counts:
        far = np.minimum(np.maximum(spans * span, _NEAREST_STRAY_STEPS * 1.0 * common), farthest)
        found = times.gaps.take(places, mode="clip") > far[:, None]
        return (inward * (found & (inward <= most[:, None]))).max(axis=1)

    # Late rows may be a device that came back, so they get more benefit of the doubt.
    heads = strays(begins[:, None] - 1 + inward, 1.0)
    tails = strays(ends[:, None] - 1 - inward, 10.0) * late
    if not (enough := (heads + tails > 0) & (times.counts - heads - tails >= 2)).any():
        return times
    rows, owners = np.arange(len(times.ticks)), times.owners
    kept = (rows >= (begins + heads)[owners]) & (rows < (ends - tails)[owners])
    return times.where(kept | ~enough[owners])


def infer_even_grid(times: Times, common: Counts, clock: WallClock, shifts: bool) -> InferredGrid:
    """Slot 0 is near the last time."""
    all_times, times = times, times.without_close_rows((common // 4 + 1)[times.owners])
    gaps = times.recent_gaps(_GAPS_FOR_STEP)
    steps = _steps_of(gaps, common, clock)
    if gaps.shape[1] >= _GAPS_FOR_A_RATE:
        # Two rates that lie close together would pass for jitter.
        latest = _rate_of(last := gaps[:, -_GAPS_FOR_A_RATE:], _STEADY_GAPS)
        if len(
            changed := np.flatnonzero(_differ(latest, steps, 1.02) & ~_differ(latest, steps, 1.6))
        ):
            steps[changed] = _steps_of(last[changed], latest[changed], clock)
    recent, local = times.recent(TIMES_FOR_PHASE), follows_the_clock(steps, clock, shifts)
    wall = np.where(local[:, None], clock.wall(recent), recent) if local.any() else recent
    anchors = anchors_of(wall, steps, clock)
    if clock.changes and len(either := np.flatnonzero(local)):
        local_steps, past = steps[either], times.select(either)
        in_utc = anchors_of(recent[either], local_steps, clock)
        zone, utc = (
            EvenGrid(clock, np.full(len(local_steps), is_local), at, local_steps)
            for is_local, at in ((True, anchors[either]), (False, in_utc))
        )
        units = np.minimum(local_steps, clock.day)
        round_in_utc = (in_utc % units == 0) & (zone.anchors % units != 0)
        keeps_utc = prefers_utc(_misfits(zone, past), _misfits(utc, past), round_in_utc)
        local[either[keeps_utc]], anchors[either[keeps_utc]] = False, in_utc[keeps_utc]
    grid = EvenGrid(clock, local, anchors, steps)
    row_grid = grid.select(np.arange(len(steps))[:, None])
    recent = all_times.recent(TIMES_FOR_PHASE)
    distances = row_grid.distances(recent)
    spread = np.sort(distances)[:, TIMES_FOR_PHASE * 3 // 4]
    jitter = np.minimum(np.maximum(4 * spread, clock.hour // 60), steps // 4)
    near = distances <= jitter[:, None]
    regular = (near.mean(axis=1) >= 0.9) & near[:, -2:].any(axis=1)
    last_gaps = np.sort(all_times.recent_gaps(3))
    middle = last_gaps[
        np.arange(len(steps)), (np.minimum(all_times.counts - 1, 3) - 1).clip(0) // 2
    ]
    return InferredGrid(grid, regular, jitter, np.minimum(middle, steps))


def prefers_utc(local_misfit: Counts, utc_misfit: Counts, round_in_utc: Flags) -> Flags:
    """Times follow the zone, unless they ignore its changes, or are round only in UTC."""
    return np.where(round_in_utc, local_misfit >= 0.8 * utc_misfit, utc_misfit < 0.8 * local_misfit)


def anchors_of(wall: Counts, steps: Counts, clock: WallClock) -> Counts:
    """For each row, a slot's time near its last: exact if most agree, else the roundest."""
    anchors = wall[:, -1].copy()
    phases = (wall - wall[:, -1:]) % steps[:, None]
    if not len(uneven := np.flatnonzero(phases[:, -8:].any(axis=1))):
        return anchors
    last, phases, step, count = wall[uneven, -1:], phases[uneven], steps[uneven, None], len(wall.T)
    turns = (phases * (2 * np.pi / step)).astype(np.float32)
    angles = np.arctan2(np.sin(turns).sum(axis=1), np.cos(turns).sum(axis=1))[:, None]
    lowest = np.rint(angles / (2 * np.pi) * step).astype(np.int64) - step // 2
    shifts = np.sort((phases - lowest) % step + lowest)
    middle = shifts[:, count // 2, None]
    spread, centre = np.sort(np.abs(shifts - middle)), last + middle
    slack = np.minimum(3 * spread[:, (count - 1) * 9 // 10, None] + step // 100, step // 4)
    slack[spread[:, (count - 1) * 3 // 4] == 0] = 0
    units = np.minimum(np.append(MAX_TIME, _round_units(clock.second)), step)
    rounded = (centre + units // 2) // units * units
    # Totals that are always stored just before midnight belong to that day.
    long = np.ptp(wall[uneven], axis=1, keepdims=True) // step >= 8
    tomorrow = long & (step >= clock.day) & (rounded > last + shifts[:, -1:]) & (units > 1)
    anchors[uneven] = _first(rounded, (np.abs(rounded - centre) <= slack) & ~tomorrow)
    return anchors


def _largest_set(gaps: Counts, counts: Counts) -> tuple[Counts, Flags]:
    """For each sorted row: the middle of the most gaps that are similar, and if they are most."""
    series, scale = np.arange(len(gaps)), 2**20
    # Shorter ones are rows sent again, and there may be one for every row.
    true = (gaps >= gaps[series, (counts - 1) * 7 // 10, None] // 20) & (gaps < NO_GAP)
    # One search serves all rows, as each has a range of keys to itself.
    keys = (
        (np.log(gaps) * scale).astype(np.int64) + (series << 32)[:, None] + scale * (gaps == NO_GAP)
    )
    ends = keys.ravel().searchsorted(keys + int(np.log(SIMILAR_GAPS) * scale), "right")
    sizes = (ends - np.arange(gaps.size).reshape(gaps.shape)) * true
    begins, most = sizes.argmax(axis=1), sizes.max(axis=1)
    return gaps[series, begins + (most - 1) // 2], 2 * most > true.sum(axis=1)


def _differ(rates: Counts, steps: Counts, factor: float) -> Flags:
    return (rates > 0) & ((rates > factor * steps) | (rates * factor < steps))


def _rate_of(gaps: Counts, factor: float) -> Counts:
    """For each row, its middle gap if all lie within that factor, or else 0."""
    gaps = np.sort(gaps)
    similar = (gaps[:, -1] <= gaps[:, 0] * factor) & (gaps[:, -1] <= MAX_STEP // 2)
    return gaps[:, gaps.shape[1] // 2] * similar


def _lattice(times: Times, common: Counts, clock: WallClock, filled: bool) -> Counts:
    """The step of which all gaps are whole multiples, if that is no accident, or else `common`."""
    units, shares = np.zeros_like(common), np.zeros(len(common))
    for candidate in (times, Times.from_ticks(clock.wall(times.ticks), times.offset_array))[
        : 1 + clock.changes
    ]:
        gaps = candidate.recent_gaps(_GAPS_FOR_STEP)
        found = np.gcd.reduce(gaps * (gaps < NO_GAP), axis=1)
        share = (gaps == found[:, None]).sum(axis=1) / (gaps < NO_GAP).sum(axis=1)
        units, shares = np.maximum(units, found), np.where(found > units, share, shares)
    dates = filled & (units % clock.day == 0)
    units = np.where(dates | ((shares >= 0.1) & (units >= common // _SPARSEST)), units, common)
    # Months are such a step too, though they differ in length.
    months = np.rint(gaps / clock.month).astype(np.int64) * (gaps < NO_GAP)
    whole = (months > 0) & (np.abs(gaps - months * clock.month) <= 3 * clock.day)
    monthly = (whole | (gaps == NO_GAP)).all(axis=1)
    return np.minimum(np.where(monthly, np.gcd.reduce(months, axis=1) * clock.month, units), common)


def _steps_of(gaps: Counts, common: Counts, clock: WallClock) -> Counts:
    """For each row: exact if most gaps agree, else the roundest step that the jitter allows."""
    counts = np.rint(gaps / common[:, None])
    short = (counts >= 1) & (counts <= 3)
    gaps, counts, sizes = gaps * short, counts * short, short.sum(axis=1)
    inexact = np.count_nonzero(gaps != counts.astype(np.int64) * common[:, None], axis=1)
    if (exact := 4 * inexact <= sizes).all():
        return common
    means = (gaps.sum(axis=1) / counts.sum(axis=1))[:, None]
    errors = gaps - counts * means
    # Four standard errors, and more for a short series, whose spread says little.
    slack = (4 * np.linalg.norm(errors, axis=1, keepdims=True) + 0.1 * means) / sizes[:, None]
    units = _round_units(clock.second)
    steps = np.rint(means / units).astype(np.int64) * units
    fits = (steps > 0) & ((np.abs(steps - means) <= slack) | (units == 1))
    return np.where(exact, common, _first(steps, fits))


def _misfits(grid: EvenGrid, times: Times) -> Counts:
    distances = grid.repeat(times.counts).distances(times.ticks)
    return np.add.reduceat(distances, times.begins)


def _first(candidates: Counts, fits: Flags) -> Counts:
    return candidates[np.arange(len(fits)), fits.argmax(axis=1)]


@functools.cache
def _round_units(second: int) -> Counts:
    """In ticks, from a day down to one."""
    fractions = (second // 10**digits for digits in range(len(str(second))))
    return np.array([*(seconds * second for seconds in _ROUND_SECONDS), *fractions])
