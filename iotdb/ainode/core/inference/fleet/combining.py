"""One column's rows as one value for each step. No step depends on a later row."""

from __future__ import annotations

import numpy as np

from ..api import Series
from ..api.ragged import Counts

_RISES_READ = 24
_MOST_TIMES_A_RISE = 3


class Cells:
    """The steps of several series, side by side. Columns have NaN for NULL."""

    def __init__(self, of_rows: Counts, places: Counts, lengths: Counts) -> None:
        self.of_rows, self.size = of_rows, int(lengths.sum())
        self.owners = np.arange(len(lengths)).repeat(lengths)
        self._places = places

    def counts(self, values: Series) -> Counts:
        return np.bincount(self._known(values)[0], minlength=self.size)

    def combined(self, values: Series, how: str) -> Series:
        """NaN where there is no row."""
        cells, values = self._known(values)
        if how in ("mean", "sum"):
            sums, counts = (np.bincount(cells, each, self.size) for each in (values, None))
            return sums / counts if how == "mean" else np.where(counts > 0, sums, np.nan)
        combined = np.full(self.size, np.nan)
        if how == "last":
            combined[cells] = values
        else:
            (np.fmin if how == "min" else np.fmax).at(combined, cells, values)
        return combined

    def held(self, values: Series, how: str, shares: Series | None) -> Series:
        """Each value holds until the next. With `shares`, a row may lie inside its step."""
        lasts, combined = self.combined(values, "last"), self.combined(values, how)
        latest = np.maximum.accumulate(np.where(np.isnan(lasts), -1, np.arange(self.size)))
        latest = np.append(-1, latest[:-1])
        before = np.where(latest >= self._places[self.owners], lasts[latest], np.nan)
        if shares is not None and how in ("mean", "min", "max"):
            known = ~np.isnan(values)
            cells, values, shares = self.of_rows[known], values[known], shares[known]
            next_shares = np.append(np.where(cells[1:] == cells[:-1], shares[1:], 0), 0)
            lasted = shares - next_shares[: len(shares)]
            covered = np.bincount(cells, lasted, self.size)
            carried = ~np.isnan(before) & (covered < 1 - 1e-12)
            if how == "mean":
                rest = np.where(carried, 1 - covered, 0)
                sums = np.bincount(cells, lasted * values, self.size)
                combined = (sums + np.where(carried, rest * before, 0)) / (covered + rest)
            else:
                extreme = np.fmin if how == "min" else np.fmax
                combined = extreme(combined, np.where(carried, before, np.nan))
        return np.where(np.isnan(lasts), before, combined)

    def _known(self, values: Series) -> tuple[Counts, Series]:
        missing = np.isnan(values)
        return (
            (self.of_rows[~missing], values[~missing]) if missing.any() else (self.of_rows, values)
        )


def rises(totals: Series, owners: Counts) -> tuple[Series, Counts, Counts]:
    """For each row of counters: its rise or NaN, and the row before. Then the rows that fell."""
    rows = np.flatnonzero(~np.isnan(totals))
    totals, series = totals[rows], owners[rows]
    rise = np.diff(totals, prepend=np.nan)
    rise[1:][series[1:] != series[:-1]] = np.nan
    if len(falls := np.flatnonzero(rise < 0)):
        _mend_falls(rise, totals, series, falls)
    every, before = np.full(len(owners), np.nan), np.arange(len(owners))
    every[rows], before[rows[1:]] = rise, rows[:-1]
    return every, before, rows[falls]


def _mend_falls(rise: Series, totals: Series, series: Counts, falls: Counts) -> None:
    """A fall is a rollover, or else a reset to zero, if that gives a rise like those before it."""
    near = np.arange(1, _RISES_READ + 1)
    earlier = (falls[:, None] - near).clip(0)
    own = np.where(series[earlier] == series[falls, None], rise[earlier], np.nan)
    # What came back after an earlier fall is no ordinary rise.
    own[np.isin(earlier - 1, falls) & (own >= totals[(earlier - 2).clip(0)] / 2)] = np.nan
    most = _MOST_TIMES_A_RISE * np.fmax.reduce(own, axis=1, initial=0)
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
    back &= (totals[later] >= before[:, None]) & (rise[later] > most[:, None])
    back &= (totals[later - 1] < before[:, None]) & (rise[later] >= before[:, None] / 2)
    fall, place = np.nonzero(back)
    rise[later[fall, place]] = totals[later[fall, place]] - before[fall]
