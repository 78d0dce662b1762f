"""Turns the readings of counters into their use in each step."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts
from ..quality.status import StatusReport
from ..request.options import ResampleOptions
from .aggregation import Cells
from .binning import BinnedRows
from .rises import Rises, find_rises

# How many times longer or shorter than a step the time may be that its readings cover.
_REGULAR_COVER = 1.5
_IRREGULAR_COVER = 4


class CounterUse:
    """One target of a block, read as a counter."""

    def __init__(
        self, rows: BinnedRows, column: int, options: ResampleOptions, report: StatusReport
    ) -> None:
        self._rows = rows
        self._options = options
        times = rows.block.times
        self._source_steps = rows.plan.source.repeat(times.counts).step
        self.rises: Rises = find_rises(
            rows.block.values[column],
            times.owners,
            rows.times / self._source_steps,
            keep_odd=options.detecting,
        )
        self._note(report, options.columns.name(column))

    def in_steps(self, cells: Cells, expected_rows: Series) -> Series:
        """Returns each cell's use, or NaN if its readings do not cover about its length."""
        sums = cells.combined(self.rises.amounts, "sum")
        if self._options.filled:
            return sums
        owners, previous = self._rows.block.times.owners, self.rises.previous
        lengths = self._lengths()
        covered = cells.combined(np.where(np.isnan(self.rises.amounts), np.nan, lengths), "sum")
        # This column may be read less often than another.
        read = (previous < np.arange(len(owners))) & (owners[previous] == owners)
        usual = np.fmax(np.bincount(owners, lengths * read) // np.bincount(owners, read), 1)
        slack = np.where(self._rows.plan.regular, _REGULAR_COVER, _IRREGULAR_COVER)[cells.owners]
        longest = slack * np.maximum(expected_rows, usual[cells.owners])
        close = (expected_rows / slack <= covered) & (covered <= longest)
        return np.where(close, sums * (expected_rows / covered), np.nan)

    def _lengths(self) -> Series:
        """The time that each row's rise took, in steps of the rows' own grid."""
        rows, previous = self._rows, self.rises.previous
        by_slots = rows.source_slots - rows.source_slots[previous]
        by_time = (rows.times - rows.times[previous]) / self._source_steps
        return np.where(rows.plan.regular[rows.block.times.owners], by_slots, by_time)

    def _note(self, report: StatusReport, name: str) -> None:
        block = self._rows.block

        def note(rows: Counts, text: str, warning: str | None = None) -> None:
            series = block.ids[np.unique(block.times.owners[rows])]
            report.note(series, f"The counter {name} {text}", warning)

        note(self.rises.resets, "was reset, or rolled over.")
        note(self.rises.dropouts, "dropped out, and came back where it had been.")
        note(self.rises.jumps, "jumped by far more than ever, which was not read as use.", "jump")
