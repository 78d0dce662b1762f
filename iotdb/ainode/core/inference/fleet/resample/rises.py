"""What running totals rose by from each reading to the next."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags

# These count in multiples of the fastest rise so far.
_MOST_AFTER_A_RESET = 3
_LEAST_FOR_A_RETURN = 1.5
_LEAST_FOR_A_JUMP = 50
_RISES_BEFORE_A_JUMP = 8
_MOST_JUMPS = 8


@dataclass(frozen=True)
class Rises:
    """Of the rows of several counters that lie side by side."""

    amounts: Series
    """For each row, the use since `previous`, or NaN if that is not known."""
    previous: Counts
    """For each row, the row of the reading before it."""
    resets: Counts
    """The rows at which a counter fell, and stayed down."""
    dropouts: Counts
    """The rows at which a counter came back to where it had been before it fell."""
    jumps: Counts
    """The rows with a rise that is too large to be use."""


def find_rises(totals: Series, owners: Counts, steps: Series, keep_odd: bool = False) -> Rises:
    """Finds the use at each row. `owners` has each row's series, and `steps` its time in steps.

    With `keep_odd`, a jump or a fall that nothing explains is kept as it was read.
    """
    rows = np.flatnonzero(~np.isnan(totals))
    readings = _Readings(totals[rows], owners[rows], steps[rows])
    falls, returns = readings.dropouts()
    if len(returns):
        kept = np.ones(len(rows), bool) if keep_odd else ~_between(falls, returns, len(rows))
        rows, dropouts = rows[kept], rows[returns]
        del readings
        readings = _Readings(totals[rows], owners[rows], steps[rows])
    else:
        dropouts = returns
    use = readings.use()
    if keep_odd:
        use = np.where(np.isnan(use), readings.changes, use)

    amounts = np.full(len(totals), np.nan)
    amounts[rows] = use
    previous = np.arange(len(totals))
    previous[rows[1:]] = rows[:-1]
    jumps = rows[readings.jumps & np.isnan(use)]
    return Rises(amounts, previous, rows[readings.falls], dropouts, jumps)


class _Readings:
    """The rows of several counters that have a value. Each array has one item for each."""

    def __init__(self, totals: Series, series: Counts, steps: Series) -> None:
        self._totals = totals
        self._series = series
        self._steps = steps
        self.changes = np.diff(totals, prepend=np.nan)
        self.changes[1:][series[1:] != series[:-1]] = np.nan
        self.falls = np.flatnonzero(self.changes < 0)
        self._regains = self._find_regains()
        self.jumps, self._fastest = self._find_jumps()

    def dropouts(self) -> tuple[Counts, Counts]:
        """Returns where counters fell, and where they leapt back to their earlier count."""
        rows = self._regains
        falls = self.falls[self.falls.searchsorted(rows) - 1]
        fastest = self._fastest[rows]
        leapt = self.changes[rows] > _LEAST_FOR_A_RETURN * fastest * self._since(rows - 1, rows)
        missed = self._totals[rows] - self._totals[falls - 1]
        likely = missed <= _MOST_AFTER_A_RESET * fastest * self._since(falls - 1, rows)
        return falls[leapt & likely], rows[leapt & likely]

    def use(self) -> Series:
        use = np.where(self.jumps, np.nan, self.changes)
        if len(self.falls):
            use[self.falls] = self._use_across_falls()
            use[self._first_stays_at_zero()] = np.nan
        return use

    def _since(self, earlier: Counts, rows: Counts) -> Series:
        return np.maximum(self._steps[rows] - self._steps[earlier], 1)

    def _find_regains(self) -> Counts:
        """The rows at which a counter first reaches again the count from which it last fell."""
        if not len(self.falls):
            return self.falls
        rows = np.flatnonzero(self.changes > 0)
        rows = rows[rows > self.falls[0]]
        falls = self.falls[self.falls.searchsorted(rows) - 1]
        before = self._totals[falls - 1]
        crosses = (self._totals[rows - 1] < before) & (self._totals[rows] >= before)
        return rows[crosses & (self._series[rows] == self._series[falls])]

    def _find_jumps(self) -> tuple[Flags, Series]:
        """Returns the rises far above all before them, and the fastest other rise before each row.

        A jump is a new meter or a wrong reading.
        """
        rates = self.changes / np.diff(self._steps, prepend=0).clip(1)
        rates = np.where(rates > 0, rates, 0).astype(np.float32)
        rows_before = np.arange(len(rates)) - self._series.searchsorted(self._series)
        established = rows_before > _RISES_BEFORE_A_JUMP
        # A counter that has only shown 0 had not been read yet.
        unread = ~established & (rows_before >= 2)
        unread &= (np.roll(self._totals, 1) == 0) & (np.roll(self._totals, 2) == 0)
        jumps = np.zeros(len(rates), bool)
        # One jump hides the next, so each round looks again without those that it has found.
        for _ in range(_MOST_JUMPS):
            usual = np.where(jumps, 0, rates)
            usual[self._regains] = 0
            fastest = _largest_before(usual, self._series)
            found = (rates > _LEAST_FOR_A_JUMP * fastest) & np.where(fastest, established, unread)
            if (found == jumps).all():
                break
            jumps = found
        return jumps, fastest

    def _use_across_falls(self) -> Series:
        """A fall is a rollover, or else a reset to zero, if that gives a likely rise."""
        falls = self.falls
        before, after = self._totals[falls - 1], self._totals[falls]
        most = _MOST_AFTER_A_RESET * self._fastest[falls] * self._since(falls - 1, falls)
        # A small step back is no reset, even if the counter itself is small.
        reset = (after >= 0) & (after <= most) & (after < 0.9 * before)
        # If a counter in use reads exactly 0, the reset has wiped out the use since the last row.
        reset &= (after > 0) | (self.changes[falls - 1] == 0)
        use = np.where(reset, after, np.nan)
        for base in 2.0, 10.0:
            top = base ** np.ceil(np.log(before) / np.log(base) + 1e-12)
            across = top - before + after
            # A counter that starts again each day is never near a top, however small it is.
            use = np.where((across >= 0) & (across <= most) & (before > 10 * most), across, use)
        return use

    def _first_stays_at_zero(self) -> Flags:
        """The rows for which each counter stays at 0, the first time that it falls to 0.

        It may have dropped out. One that has started again from 0 before is taken to be idle.
        """
        at_zero = self._totals == 0
        falls = self.falls[at_zero[self.falls]]
        falls = falls[np.unique(self._series[falls], return_index=True)[1]]
        others = np.flatnonzero(~at_zero | np.isnan(self.changes))
        ends = np.append(others, len(at_zero))[others.searchsorted(falls)]
        return _between(falls, ends, len(at_zero))


def _largest_before(rates: Series, series: Counts) -> Series:
    """For each row, the largest earlier rate of its series. Rates are float32, and not negative."""
    # Such floats are ordered as their bits are, so one running maximum serves all series.
    keys = np.maximum.accumulate((series << 32) | rates.view(np.int32))
    largest = np.roll(keys.astype(np.int32).view(np.float32), 1)
    largest[np.diff(series, prepend=-1) != 0] = 0
    return largest.astype(float)


def _between(begins: Counts, ends: Counts, size: int) -> Flags:
    """Marks the rows from each begin up to its end. The ranges must not overlap."""
    edges = np.zeros(size + 1, np.int8)
    edges[begins] = 1
    edges[ends] -= 1
    return edges.cumsum(dtype=np.int8)[:-1] > 0
