"""One column's rows as one value for each step. No step depends on a later row."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts


class Cells:
    """The steps of several series, side by side. Columns have NaN for NULL."""

    def __init__(self, row_cells: Counts, places: Counts, lengths: Counts) -> None:
        self.row_cells, self.size = row_cells, int(lengths.sum())
        self.owners = np.arange(len(lengths)).repeat(lengths)
        self._places, self.spares = places, np.append(places, places + lengths - 1)

    def counts(self, values: Series) -> Counts:
        return np.bincount(self._known(values)[0], minlength=self.size)

    def combined(self, values: Series, how: str) -> Series:
        """NaN where there is no row."""
        cells, values = self._known(values)
        if how in ("mean", "sum"):
            sums, counts = (np.bincount(cells, weights, self.size) for weights in (values, None))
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
            cells, values, shares = self.row_cells[known], values[known], shares[known]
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
            (self.row_cells[~missing], values[~missing])
            if missing.any()
            else (self.row_cells, values)
        )
