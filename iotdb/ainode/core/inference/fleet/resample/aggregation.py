"""Combines one column's rows into one value for each step. No step depends on a later row.

Suppose that the last row before a step is 10, and its only row is 20, three quarters of the way in.
Its mean is 20 by `combined`. By `held`, where each value lasts until the next, it is 12.5.
"""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts, owners_of

# Rows cover their whole step if no more than this share of it is left, which is rounding.
_ROUNDING = 1e-12


class Cells:
    """The steps of several series, side by side in one array. A cell is one position in it.

    `row_cells` has the cell of each row. `begins` and `lengths` give each series' range of cells.
    The methods take one value for each row, with NaN for NULL.
    """

    def __init__(self, row_cells: Counts, begins: Counts, lengths: Counts) -> None:
        self.row_cells = row_cells
        self.size = int(lengths.sum())
        self.owners = owners_of(lengths)
        """The index of each cell's series."""
        self.outermost = np.append(begins, begins + lengths - 1)
        """The first and the last cell of each series."""
        self._begins = begins

    def counts(self, values: Series) -> Counts:
        """Count the rows with a value in each cell."""
        cells, _ = self._without_nulls(values)
        return np.bincount(cells, minlength=self.size)

    def combined(self, values: Series, aggregate: str) -> Series:
        """Return each cell's mean, sum, min, max or last value, or NaN if it has no value."""
        cells, values = self._without_nulls(values)
        if aggregate in ("mean", "sum"):
            sums = np.bincount(cells, values, self.size)
            counts = np.bincount(cells, minlength=self.size)
            return sums / counts if aggregate == "mean" else np.where(counts > 0, sums, np.nan)
        combined = np.full(self.size, np.nan)
        if aggregate == "last":
            combined[cells] = values
        else:
            extreme = np.fmin if aggregate == "min" else np.fmax
            extreme.at(combined, cells, values)
        return combined

    def held(self, values: Series, aggregate: str, shares_left: Series | None) -> Series:
        """Return each cell's aggregate, where each value holds until the next.

        If rows may lie inside their steps, `shares_left` has the part of its step that follows each
        row. A mean is then weighted by time, and the value that a step began with counts too.
        """
        last_values = self.combined(values, "last")
        is_empty = np.isnan(last_values)
        latest_filled = np.maximum.accumulate(np.where(is_empty, -1, np.arange(self.size)))
        previous_filled = np.append(-1, latest_filled[:-1])
        same_series = previous_filled >= self._begins[self.owners]
        opening_values = np.where(same_series, last_values[previous_filled], np.nan)
        if shares_left is not None and aggregate in ("mean", "min", "max"):
            combined = self._combined_over_time(values, aggregate, shares_left, opening_values)
        else:
            combined = self.combined(values, aggregate)
        return np.where(is_empty, opening_values, combined)

    def _combined_over_time(
        self, values: Series, aggregate: str, shares_left: Series, opening_values: Series
    ) -> Series:
        known = ~np.isnan(values)
        cells = self.row_cells[known]
        shares_left = shares_left[known]
        left_at_next_row = np.append(np.where(cells[1:] == cells[:-1], shares_left[1:], 0), 0)
        weights = shares_left - left_at_next_row[: len(shares_left)]
        covered = np.bincount(cells, weights, self.size)
        uses_opening = ~np.isnan(opening_values) & (covered < 1 - _ROUNDING)
        if aggregate == "mean":
            opening_weights = np.where(uses_opening, 1 - covered, 0)
            opening_sums = np.where(uses_opening, opening_weights * opening_values, 0)
            sums = np.bincount(cells, weights * values[known], self.size)
            return (sums + opening_sums) / (covered + opening_weights)
        extreme = np.fmin if aggregate == "min" else np.fmax
        from_rows = self.combined(values, aggregate)
        return extreme(from_rows, np.where(uses_opening, opening_values, np.nan))

    def _without_nulls(self, values: Series) -> tuple[Counts, Series]:
        """Return the cells and the values of the rows that have a value."""
        missing = np.isnan(values)
        if not missing.any():
            return self.row_cells, values
        return self.row_cells[~missing], values[~missing]
