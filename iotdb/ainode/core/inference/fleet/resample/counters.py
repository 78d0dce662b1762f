"""What running totals rose by. No rise depends on a later row."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags

_RISES_READ = 24
_MOST_TIMES_A_RISE, _LEAST_TIMES_A_JUMP = 3, 50
_RISES_BEFORE_A_JUMP, _MOST_JUMPS = 8, 8


def rises(totals: Series, owners: Counts, steps: Series) -> tuple[Series, Counts, Counts, Counts]:
    """For each row of counters, whose times are in `steps`: its rise or NaN, and the row before.

    Then the rows that fell, and those that jumped.
    """
    rows = np.flatnonzero(~np.isnan(totals))
    totals, series = totals[rows], owners[rows]
    rise = np.diff(totals, prepend=np.nan)
    rise[1:][series[1:] != series[:-1]] = np.nan
    jumps = _jumps(rise / np.diff(steps[rows], prepend=0).clip(1), totals, series)
    rise[jumps] = np.nan
    if len(falls := np.flatnonzero(rise < 0)):
        _mend_falls(rise, totals, series, falls)
    every, before = np.full(len(owners), np.nan), np.arange(len(owners))
    every[rows], before[rows[1:]] = rise, rows[:-1]
    return every, before, rows[falls], rows[jumps & np.isnan(rise)]


def _jumps(rates: Series, totals: Series, series: Counts) -> Flags:
    """Rises far above all before them: a new meter, a wrong reading, or a return from one."""
    # Logarithms, so that one running maximum serves all series.
    floors = series * 4096.0 - 2048
    sizes = np.where(
        rates > 0, np.rint(np.log2(rates).clip(-1e3, 1e3) * 16) / 16 + floors + 2048, floors
    )
    experienced = np.arange(len(series)) - series.searchsorted(series) > _RISES_BEFORE_A_JUMP
    jumps = np.zeros(len(series), bool)
    for _ in range(_MOST_JUMPS):
        largest = np.roll(np.maximum.accumulate(np.where(jumps, floors, sizes)), 1)
        idle = (largest == floors) & (sizes > floors)
        found = experienced & ~idle & (sizes > largest + np.log2(_LEAST_TIMES_A_JUMP))
        # A counter that has only shown 0 had not been read yet.
        found |= idle & (np.roll(totals, 1) == 0) & (np.roll(totals, 2) == 0) & ~experienced
        if (found == jumps).all():
            break
        jumps = found
    return jumps


def _mend_falls(rise: Series, totals: Series, series: Counts, falls: Counts) -> None:
    """A fall is a rollover, or else a reset to zero, if that gives a rise like those before it."""
    near = np.arange(1, _RISES_READ + 1)
    earlier = (falls[:, None] - near).clip(0)
    earlier_rises = np.where(series[earlier] == series[falls, None], rise[earlier], np.nan)
    most = _MOST_TIMES_A_RISE * np.fmax.reduce(earlier_rises, axis=1, initial=0)
    before, after = totals[falls - 1], totals[falls]
    tops = (base ** np.ceil(np.log(before) / np.log(base) + 1e-12) for base in (10.0, 2.0))
    mended = np.full(len(falls), np.nan)
    for guess in [*(top - before + after for top in tops), after][::-1]:
        # A counter that starts again each day is never near a top, however small it is.
        fits = (guess >= 0) & (guess <= most) & ((guess == after) | (before > 10 * most))
        mended = np.where(fits, guess, mended)
    rise[falls] = mended
    # A counter that drops out for a few rows comes back where it was.
    later = np.minimum(falls[:, None] + near, len(rise) - 1)
    back = (series[later] == series[falls, None]) & (later > falls[:, None])
    back &= (totals[later] >= before[:, None]) & (totals[later - 1] < before[:, None])
    back &= ~(rise[later] <= most[:, None]) & (
        totals[later] - before[:, None] <= near * most[:, None] * 2
    )
    fall, place = np.nonzero(back)
    rise[later[fall, place]] = totals[later[fall, place]] - before[fall]
