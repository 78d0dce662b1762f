"""Puts one series of any shape on its grid."""

from __future__ import annotations

import numpy as np

from ..api import InvalidRequest, Series
from ..api.ragged import Counts
from ..wire.frame import NULL
from .gaps import Flags
from .grid import Grid, round_grid
from .limits import CONTEXT_STEPS, MAX_STEP, MAX_TIME
from .series import Arguments, Fleet, Gridded
from .usual_step import common_gap, splits_months, usual_grid
from .wall_clock import WallClock

MOST_STRAYS = 3
NEAREST_STRAY_STEPS = 100


def untidy_series(fleet: Fleet, series: int, horizon: int, clock: WallClock) -> Gridded:
    """Raises InvalidRequest with the reason why this series has no forecast."""
    given = fleet.arguments
    rows = slice(*fleet.offsets[series : series + 2])
    times, values = _in_range(fleet.times[rows], fleet.values[:, rows])
    known = known_rows(times, values, given)
    stamps = _distinct(times[known])
    if len(stamps) < 2:
        raise InvalidRequest(_too_few(len(stamps), given))
    gap = common_gap(stamps)
    # Of two times that are decades apart, one is a stray.
    if gap > MAX_STEP // 2 or (len(stamps) == 2 and gap > 3660 * clock.day):
        raise InvalidRequest("The series' times lie too far apart to give a step.")
    stamps = _without_strays(stamps, gap, given.start_time is None)
    known &= (times >= stamps[0]) & (times <= stamps[-1])
    grid, slots = _slots(times, stamps, usual_grid(stamps, gap, clock), given, clock)

    known_slots = slots[known]
    stop = int(known_slots.max()) + 1 if given.start_time is None else 0
    start = stop - given.backtest * horizon
    wanted = range(start - 1, start + given.windows * horizon)
    if any(abs(grid.anchor + slot * grid.step) > MAX_TIME for slot in (wanted[0], wanted[-1])):
        raise InvalidRequest(f"The forecast's times would pass ±{MAX_TIME:.0e} ticks.")
    begin = max(start - CONTEXT_STEPS, int(known_slots.min()))
    end = min(wanted.stop if given.covariates else stop, int(slots.max()) + 1)
    length = max(end - begin, 1)
    return Gridded(
        np.array([series]),
        averaged(values, slots - begin, known, given.targets, length),
        np.array([0]),
        np.array([length]),
        np.array([start - begin]),
        grid.times(np.arange(wanted.start, wanted.stop))[None],
    )


def known_rows(times: Counts, values: Series, given: Arguments) -> Flags:
    """Those with a target's value that the forecast may read."""
    known = np.asarray(~np.isnan(values[: given.targets]).all(axis=0))
    return known if given.start_time is None else known & (times < given.start_time)


def _in_range(times: Counts, values: Series) -> tuple[Counts, Series]:
    if (times == NULL).all():
        raise InvalidRequest("The series has no rows.")
    inside = (times >= -MAX_TIME) & (times <= MAX_TIME)
    if not inside.any():
        raise InvalidRequest(f"The series' times lie beyond ±{MAX_TIME:.0e} ticks.")
    return (times, values) if inside.all() else (times[inside], values[:, inside])


def _distinct(times: Counts) -> Counts:
    times = np.sort(times)
    return np.concatenate((times[:1], times[1:][times[1:] != times[:-1]]))


def _too_few(count: int, given: Arguments) -> str:
    before = "" if given.start_time is None else " before output_start_time"
    if count:
        return f"The series has only one value{before}; a forecast needs at least two."
    return f"The series has no value{before}." if before else "The series holds only NULL."


def _without_strays(stamps: Counts, gap: int, at_the_end: bool) -> Counts:
    """Drops a few times at either end that lie far from all the others."""
    most = min(MOST_STRAYS, (len(stamps) - 1) // 2)
    if not most:
        return stamps
    head, tail = stamps[: most + 1].tolist(), stamps[-most - 1 :].tolist()
    span = max(tail[0] - head[-1], gap)

    def strays(inward: list[int], spans: int) -> int:
        far = min(max(spans * span, NEAREST_STRAY_STEPS * gap), CONTEXT_STEPS * gap)
        counts = (n for n in range(1, most + 1) if abs(inward[n] - inward[n - 1]) > far)
        return max(counts, default=0)

    # Late rows may be a device that came back, so they get more benefit of the doubt.
    late = strays(tail[::-1], 10) if at_the_end else 0
    kept = stamps[strays(head, 1) : len(stamps) - late]
    return kept if len(kept) >= 2 else stamps


def _slots(
    times: Counts, stamps: Counts, own: Grid, given: Arguments, clock: WallClock
) -> tuple[Grid, Counts]:
    """The grid of the forecast, and each row's slot on it. `own` is the series' usual grid."""
    start = given.start_time
    asked = own
    if given.interval_ticks or given.interval_months:
        asked = round_grid(clock, given.interval_ticks, given.interval_months, int(stamps[-1]))
    elif splits_months(stamps, own, clock):
        raise InvalidRequest(
            "The series has a few fixed days in each month, which no even step follows. "
            "Set output_interval, for example to one month."
        )
    if asked.same_step(own):
        if start is None:
            return own, own.nearest(times)
        # Move the series as a whole, so that jitter cannot make two rows round differently.
        grid = own.through(start)
        return grid, own.nearest(times) + grid.nearest(np.array([own.time(0)]))
    recent = stamps[-CONTEXT_STEPS:]
    if np.count_nonzero(own.distances(recent) <= own.step // 4) >= 0.9 * len(recent):
        # A reading meant for 13:00 belongs to that hour, also if it came a second early.
        times = own.times(own.nearest(times))
    if asked.step > 1.05 * own.step:
        grid = asked if start is None else asked.through(start)
        return grid, grid.containing(times)
    grid = asked.through(own.time(0) if start is None else start)
    return grid, grid.nearest(times)


def averaged(values: Series, positions: Counts, known: Flags, targets: int, length: int) -> Series:
    """[columns, length]: the mean of the rows at each position, or NaN."""
    counted = ~np.isnan(values) & ((positions >= 0) & (positions < length))
    counted[:targets] &= known
    size = len(values) * length
    cells = (positions + length * np.arange(len(values))[:, None])[counted]
    means = np.bincount(cells, values[counted], size) / np.bincount(cells, minlength=size)
    return means.reshape(len(values), length)
