"""Infers the even grid that each series' times were meant to lie on.

Rows at 10:00:02, 10:59:58, 12:00:01 and 14:00:03 give a step of one hour and slots on the whole
hours, of which 13:00 has no row. That takes three stages:

1. `find_usual_gaps` finds the most common gap between recent rows. If most rows are missing, it
   finds the step of which all gaps are multiples.
2. `infer_even_grid` turns that gap into the roundest step that the jitter allows.
3. `infer_anchors` finds the roundest phase in the same way.

An odd step or phase, such as 17 minutes past, is kept if the rows have it exactly. All functions
need times that are sorted and distinct.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ...api.ragged import Counts, Flags
from ..limits import MAX_STEP, MAX_TIME
from .grid import EvenGrid, follows_the_clock
from .times import NO_GAP, Times
from .wall_clock import WallClock

# The phase and the jitter are read from this many of the last times.
TIMES_FOR_PHASE = 32
# A phase is exact if this many of the last times have it.
_TIMES_FOR_EXACT_PHASE = 8
# The step is read from the last 512 times, so a much faster rate wins once most of them have it.
_GAPS_FOR_STEP = 511
# A slower rate, or a steady one near the old rate, wins after this many gaps.
_GAPS_FOR_A_RATE = 12
# The time of the next row is predicted from this many of the last gaps.
_GAPS_FOR_PACE = 3

# Gaps within this factor are one step with jitter. From 1.5 on, a gap would round to two steps.
SIMILAR_GAPS = 1.49
# Gaps within this factor are so steady that even a small change of rate shows.
_STEADY_GAPS = 1.03
# A series began at another rate if its steady first gaps differ from its step by this factor.
_EARLIER_RATE_RATIO = 1.1
# Steady last gaps replace the step if they differ from it by a factor in this range.
_CLOSE_RATE_RATIOS = 1.02, 1.6
# A gap this many times shorter than the longer gaps lies before a row that was sent again.
_RESENT_ROW_RATIO = 20
# Only gaps of up to this many steps measure the step. Jitter blurs the count of longer ones.
_MAX_STEPS_IN_A_GAP = 3

# A common divisor of all gaps is the step if this share of the gaps equal it, and if the usual gap
# is at most this many times as long. Otherwise it is only the resolution of the times.
_MIN_SINGLE_STEP_SHARE = 0.1
_MAX_STEPS_PER_ROW = 64
# A gap is a whole number of months if it is this near to so many mean months.
_MONTH_SLACK_DAYS = 3

# A series keeps to its grid if this share of its recent times lie within the jitter.
_MIN_REGULAR_SHARE = 0.9
# A clock fits clearly better than another if its misfit is below this share of the other's.
_CLEARLY_BETTER_FIT = 0.8
# Rows that come before a round time for this many steps are taken to be early on purpose.
_STEPS_TO_SHOW_A_HABIT = 8
# The units that a step or a phase may be rounded to, from a day down to 5 seconds.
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


def find_usual_gaps(times: Times, clock: WallClock, filled: bool) -> Counts:
    """Return each series' usual gap, which is the median of its largest set of similar gaps.

    `filled` says that rows are left out on purpose, so that long gaps are no slower rate.
    """
    recent = times.recent_gaps(_GAPS_FOR_STEP)
    gaps = np.sort(recent)
    series = np.arange(len(times))
    counts = np.minimum(times.counts - 1, gaps.shape[1])
    usual_gaps = gaps[series, (counts - 1) // 2]
    # The median will do if the middle three fifths of the gaps are similar.
    has_majority = gaps[series, counts // 5] * SIMILAR_GAPS >= gaps[series, counts * 4 // 5]
    mixed = np.flatnonzero(~has_majority)
    if len(mixed):
        usual_gaps[mixed], has_majority[mixed] = _largest_similar_set(gaps[mixed], counts[mixed])
    sparse = np.flatnonzero(filled | ~has_majority)
    if len(sparse):
        usual_gaps[sparse] = _step_of_sparse_rows(
            times.select(sparse), usual_gaps[sparse], clock, filled
        )
    if not filled and recent.shape[1] >= _GAPS_FOR_A_RATE:
        latest = _uniform_gap(recent[:, -_GAPS_FOR_A_RATE:], SIMILAR_GAPS)
        usual_gaps = np.where(latest > SIMILAR_GAPS * usual_gaps, latest, usual_gaps)
    return usual_gaps


def find_earlier_steps(times: Times, steps: Counts) -> Counts:
    """Return the gap with which each series began if that is clearly not its step, or else 0."""
    positions = times.begins[:, None] + np.arange(_GAPS_FOR_A_RATE)
    gaps = times.gaps.take(positions, mode="clip")
    first_gaps = _uniform_gap(gaps, SIMILAR_GAPS)
    steady_gaps = _uniform_gap(gaps, _STEADY_GAPS)
    changed = _differ(first_gaps, steps, SIMILAR_GAPS)
    changed |= _differ(steady_gaps, steps, _EARLIER_RATE_RATIO)
    return np.where(changed, first_gaps, 0)


def infer_even_grid(
    times: Times, usual_gaps: Counts, clock: WallClock, local_hours: bool
) -> InferredGrid:
    """Return the even grid of series with these usual gaps. Its slot 0 is near the last time.

    With `local_hours`, steps of several hours may follow the local clock.
    """
    # Rows within a quarter of the usual gap are one burst, and count once.
    spaced = times.without_close_rows((usual_gaps // 4 + 1)[times.owners])
    steps = _infer_steps(spaced, usual_gaps, clock)
    grid = _anchored_grid(spaced, steps, clock, follows_the_clock(steps, clock, local_hours))
    regular, jitter = _measure_jitter(times, grid)
    return InferredGrid(grid, regular, jitter, np.minimum(_median_of_last_gaps(times), steps))


def prefers_utc(local_misfit: Counts, utc_misfit: Counts, round_in_utc: Flags) -> Flags:
    """Return whether times follow UTC, and not the zone.

    The clock that fits clearly better wins. Otherwise the zone does, unless the times are round
    only in UTC.
    """
    return np.where(
        round_in_utc,
        local_misfit >= _CLEARLY_BETTER_FIT * utc_misfit,
        utc_misfit < _CLEARLY_BETTER_FIT * local_misfit,
    )


def infer_anchors(wall: Counts, steps: Counts, clock: WallClock) -> Counts:
    """Return the wall time of a slot near the last time, for each series in [series, times].

    Its phase is exact if most times agree on one, and otherwise the roundest within the jitter.
    """
    anchors = wall[:, -1].copy()
    phases = (wall - wall[:, -1:]) % steps[:, None]
    uneven = np.flatnonzero(phases[:, -_TIMES_FOR_EXACT_PHASE:].any(axis=1))
    if not len(uneven):
        return anchors
    last = wall[uneven, -1:]
    step = steps[uneven, None]
    count = wall.shape[1]
    offsets = _unwrap_phases(phases[uneven], step)
    median_offset = offsets[:, count // 2, None]
    centre = last + median_offset

    # Rounding may move the phase by three times the 90th percentile of the deviations, plus 1% of
    # a step, and at most by a quarter of a step. It may not if three quarters of the times agree.
    deviations = np.sort(np.abs(offsets - median_offset))
    slack = np.minimum(3 * deviations[:, (count - 1) * 9 // 10, None] + step // 100, step // 4)
    slack[deviations[:, (count - 1) * 3 // 4] == 0] = 0

    # The first unit to try is the step itself.
    units = np.minimum(np.append(MAX_TIME, _round_units(clock.second)), step)
    rounded = (centre + units // 2) // units * units
    # Totals that are always stored just before midnight belong to that day, and not to the next.
    shows_habit = np.ptp(wall[uneven], axis=1, keepdims=True) // step >= _STEPS_TO_SHOW_A_HABIT
    after_every_row = rounded > last + offsets[:, -1:]
    tomorrow = shows_habit & (step >= clock.day) & after_every_row & (units > 1)
    anchors[uneven] = _first_that_fits(rounded, (np.abs(rounded - centre) <= slack) & ~tomorrow)
    return anchors


def _infer_steps(times: Times, usual_gaps: Counts, clock: WallClock) -> Counts:
    """Return each series' step, which is that of its last rows if its rate changed a little."""
    gaps = times.recent_gaps(_GAPS_FOR_STEP)
    steps = _roundest_steps(gaps, usual_gaps, clock)
    if gaps.shape[1] < _GAPS_FOR_A_RATE:
        return steps
    # Two rates that lie close together would pass for jitter.
    last_gaps = gaps[:, -_GAPS_FOR_A_RATE:]
    latest = _uniform_gap(last_gaps, _STEADY_GAPS)
    min_ratio, max_ratio = _CLOSE_RATE_RATIOS
    changed = np.flatnonzero(_differ(latest, steps, min_ratio) & ~_differ(latest, steps, max_ratio))
    if len(changed):
        steps[changed] = _roundest_steps(last_gaps[changed], latest[changed], clock)
    return steps


def _anchored_grid(times: Times, steps: Counts, clock: WallClock, local: Flags) -> EvenGrid:
    """Return the grid with these steps. `local` is cleared for the series that keep to UTC."""
    recent = times.recent(TIMES_FOR_PHASE)
    wall = np.where(local[:, None], clock.wall(recent), recent) if local.any() else recent
    anchors = infer_anchors(wall, steps, clock)
    if clock.changes and local.any():
        members = np.flatnonzero(local)
        member_steps = steps[members]
        member_times = times.select(members)
        utc_anchors = infer_anchors(recent[members], member_steps, clock)
        in_zone = EvenGrid(clock, np.ones(len(members), bool), anchors[members], member_steps)
        in_utc = EvenGrid(clock, np.zeros(len(members), bool), utc_anchors, member_steps)
        units = np.minimum(member_steps, clock.day)
        round_in_utc = (utc_anchors % units == 0) & (in_zone.anchors % units != 0)
        keeps_utc = prefers_utc(
            _misfits(in_zone, member_times), _misfits(in_utc, member_times), round_in_utc
        )
        local[members[keeps_utc]] = False
        anchors[members[keeps_utc]] = utc_anchors[keeps_utc]
    return EvenGrid(clock, local, anchors, steps)


def _measure_jitter(times: Times, grid: EvenGrid) -> tuple[Flags, Counts]:
    """Return whether each series keeps to its grid, and how far off its rows may lie."""
    row_grid = grid.select(np.arange(len(times))[:, None])
    distances = row_grid.distances(times.recent(TIMES_FOR_PHASE))
    upper_quartile = np.sort(distances)[:, TIMES_FOR_PHASE * 3 // 4]
    minute = grid.clock.hour // 60
    # Even an exact series may have a row that is a minute late, but none by a quarter of a step.
    jitter = np.minimum(np.maximum(4 * upper_quartile, minute), grid.steps // 4)
    near = distances <= jitter[:, None]
    # If both of the last two rows are off, the series has left its grid.
    regular = (near.mean(axis=1) >= _MIN_REGULAR_SHARE) & near[:, -2:].any(axis=1)
    return regular, jitter


def _median_of_last_gaps(times: Times) -> Counts:
    gaps = np.sort(times.recent_gaps(_GAPS_FOR_PACE))
    counts = np.minimum(times.counts - 1, _GAPS_FOR_PACE)
    return gaps[np.arange(len(times)), (counts - 1).clip(0) // 2]


def _unwrap_phases(phases: Counts, step: Counts) -> Counts:
    """Return the phases sorted, each moved to within half a step of their circular mean.

    So 59 minutes past and 1 minute past lie two minutes apart, and not 58.
    """
    angles = (phases * (2 * np.pi / step)).astype(np.float32)
    mean_angle = np.arctan2(np.sin(angles).sum(axis=1), np.cos(angles).sum(axis=1))[:, None]
    lowest = np.rint(mean_angle / (2 * np.pi) * step).astype(np.int64) - step // 2
    return np.sort((phases - lowest) % step + lowest)


def _largest_similar_set(gaps: Counts, counts: Counts) -> tuple[Counts, Flags]:
    """Return the median of each series' largest set of similar gaps, and whether it is a majority.

    `gaps` is [series, gaps] and sorted, and `counts` says how many each series has.
    """
    series = np.arange(len(gaps))
    # Every row may have been sent twice, so the yardstick must lie above the median.
    longer_gap = gaps[series, (counts - 1) * 7 // 10, None]
    counted = (gaps >= longer_gap // _RESENT_ROW_RATIO) & (gaps < NO_GAP)
    # A key is a gap's logarithm in fixed point, under its series' index. So one search finds the
    # end of each gap's similar gaps, for all series.
    scale = 2**20
    keys = (np.log(gaps) * scale).astype(np.int64) + (series << 32)[:, None]
    keys += scale * (gaps == NO_GAP)
    set_ends = keys.ravel().searchsorted(keys + int(np.log(SIMILAR_GAPS) * scale), "right")
    set_sizes = (set_ends - np.arange(gaps.size).reshape(gaps.shape)) * counted
    begins = set_sizes.argmax(axis=1)
    largest = set_sizes.max(axis=1)
    return gaps[series, begins + (largest - 1) // 2], 2 * largest > counted.sum(axis=1)


def _differ(gaps: Counts, steps: Counts, factor: float) -> Flags:
    """Return whether gaps and steps differ by over this factor. A gap of 0 is unknown."""
    return (gaps > 0) & ((gaps > factor * steps) | (gaps * factor < steps))


def _uniform_gap(gaps: Counts, factor: float) -> Counts:
    """Return each series' median gap if all its gaps lie within this factor, or else 0."""
    gaps = np.sort(gaps)
    similar = (gaps[:, -1] <= gaps[:, 0] * factor) & (gaps[:, -1] <= MAX_STEP // 2)
    return np.where(similar, gaps[:, gaps.shape[1] // 2], 0)


def _step_of_sparse_rows(
    times: Times, usual_gaps: Counts, clock: WallClock, filled: bool
) -> Counts:
    """Return the step of which all gaps are multiples if that is no accident, or the usual gap."""
    candidates = [times]
    if clock.changes:
        candidates.append(Times.from_ticks(clock.wall(times.ticks), times.offset_array))
    steps = np.zeros_like(usual_gaps)
    single_shares = np.zeros(len(usual_gaps))
    for candidate in candidates:
        gaps = candidate.recent_gaps(_GAPS_FOR_STEP)
        divisors = np.gcd.reduce(gaps * (gaps < NO_GAP), axis=1)
        shares = (gaps == divisors[:, None]).sum(axis=1) / (gaps < NO_GAP).sum(axis=1)
        single_shares = np.where(divisors > steps, shares, single_shares)
        steps = np.maximum(steps, divisors)
    are_dates = filled & (steps % clock.day == 0)
    plausible = single_shares >= _MIN_SINGLE_STEP_SHARE
    plausible &= steps >= usual_gaps // _MAX_STEPS_PER_ROW
    steps = np.where(are_dates | plausible, steps, usual_gaps)

    # Months are such a step too, though they differ in length.
    months = np.rint(gaps / clock.month).astype(np.int64) * (gaps < NO_GAP)
    whole = (months > 0) & (np.abs(gaps - months * clock.month) <= _MONTH_SLACK_DAYS * clock.day)
    monthly = (whole | (gaps == NO_GAP)).all(axis=1)
    steps = np.where(monthly, np.gcd.reduce(months, axis=1) * clock.month, steps)
    return np.minimum(steps, usual_gaps)


def _roundest_steps(gaps: Counts, usual_gaps: Counts, clock: WallClock) -> Counts:
    """Return the usual gap if three quarters of the gaps agree, or else the roundest that fits."""
    multiples = np.rint(gaps / usual_gaps[:, None])
    usable = (multiples >= 1) & (multiples <= _MAX_STEPS_IN_A_GAP)
    gaps = gaps * usable
    multiples = multiples * usable
    counts = usable.sum(axis=1)
    inexact = gaps != multiples.astype(np.int64) * usual_gaps[:, None]
    exact = 4 * np.count_nonzero(inexact, axis=1) <= counts
    if exact.all():
        return usual_gaps
    means = (gaps.sum(axis=1) / multiples.sum(axis=1))[:, None]
    errors = gaps - multiples * means
    # The slack is four standard errors, and more for a short series, whose spread says little.
    slack = (4 * np.linalg.norm(errors, axis=1, keepdims=True) + 0.1 * means) / counts[:, None]
    units = _round_units(clock.second)
    steps = np.rint(means / units).astype(np.int64) * units
    fits = (steps > 0) & ((np.abs(steps - means) <= slack) | (units == 1))
    return np.where(exact, usual_gaps, _first_that_fits(steps, fits))


def _misfits(grid: EvenGrid, times: Times) -> Counts:
    """Return the sum of each series' distances from its slots."""
    distances = grid.repeat(times.counts).distances(times.ticks)
    return np.add.reduceat(distances, times.begins)


def _first_that_fits(candidates: Counts, fits: Flags) -> Counts:
    return candidates[np.arange(len(fits)), fits.argmax(axis=1)]


@functools.cache
def _round_units(second: int) -> Counts:
    """Return the round units in ticks, from a day down to one tick."""
    whole_seconds = [seconds * second for seconds in _ROUND_SECONDS]
    fractions = [second // 10**digits for digits in range(len(str(second)))]
    return np.array(whole_seconds + fractions)
