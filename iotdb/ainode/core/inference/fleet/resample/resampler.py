"""Puts a frame's series on their slots, a bounded amount at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...wire.frame import NULL
from ..quality import data_warnings as doubts
from ..quality.missing import known_between
from ..quality.status import Report
from ..request.series import Fleet, Gridded, Placed, joined
from ..timegrid.times import runs
from .irregular import untidy_series
from .regular import tidy_series

# Grids can be far larger than the frame, so only this much exists at a time.
_MOST_VALUES = 2_000_000
# Arrays of this size stay in the cache.
_BLOCK_VALUES = 50_000
_ARRAYS_OF_ROWS = 12


class Grids:
    """A series that cannot be placed fails in the report. Gaps and infinities make numpy warn."""

    def __init__(self, fleet: Fleet, horizon: int, report: Report) -> None:
        self._fleet, self._horizon, self.report = fleet, horizon, report
        self._given = given = fleet.arguments
        self.times = np.empty((fleet.series, 1 + given.windows * horizon), np.int64)
        """The step before the start, then each step to forecast."""
        self.origins = np.full(fleet.series, NULL)
        """With `details`, like the next."""
        self.step_texts: dict[int, str] = {}

    @property
    def working_bytes(self) -> int:
        fleet, given = self._fleet, self._given
        grid = given.columns * (given.context + given.windows * self._horizon)
        grids = fleet.values.size + min(fleet.series * grid, _MOST_VALUES + grid)
        return 8 * (grids + _ARRAYS_OF_ROWS * len(fleet.times)) + 3 * self.times.nbytes

    def batches(self) -> Iterator[Gridded | None]:
        """With None between them for a pause."""
        pieces: list[Gridded] = []
        size = 0
        for piece in self.pieces():
            if piece:
                pieces.append(piece.gridded)
                # A tidy series lies in the frame, and takes no room of its own.
                size += pieces[-1].values.size * (pieces[-1].values is not self._fleet.values)
            if size > _MOST_VALUES:
                gridded, pieces, piece, size = joined(pieces), [], None, 0
                yield gridded
                del gridded
            yield None
        if pieces:
            gridded, pieces, piece = joined(pieces), [], None
            yield gridded

    def pieces(self) -> Iterator[Placed | None]:
        """Each series by the quickest way that it allows, with None between them for a pause."""
        fleet, given = self._fleet, self._given
        for column in range(given.columns - given.categories):
            doubts.about_values(fleet.values[column], fleet.offsets, column, given, self.report)
            if column < given.targets:
                doubts.about_age(fleet, column, self.report)
            yield None
        others = ~np.asarray(self.report.failed.all(axis=0))
        yield self._noted(tidy := tidy_series(fleet, self._horizon))
        others[tidy.gridded.series] = False
        series = np.flatnonzero(others)
        for run in runs(np.diff(fleet.offsets)[series] * given.columns, _BLOCK_VALUES):
            yield from map(
                self._noted, untidy_series(fleet, series[run], self._horizon, self.report)
            )
            yield None

    def _noted(self, piece: Placed) -> Placed | None:
        if not len(piece.starts):
            return None
        given, gridded, slots = self._given, piece.gridded, piece.slots
        ahead = piece.starts[:, None] + np.arange(-1, given.windows * self._horizon)
        self.times[gridded.series] = slots.of(np.arange(len(ahead))[:, None]).times(ahead)
        if given.details:
            before = gridded.starts.clip(gridded.begins, gridded.ends)
            _, ends, _ = known_between(gridded.values[: given.targets], gridded.begins, before)
            self.origins[gridded.series] = slots.times(piece.starts - 1 + ends - gridded.starts)
            steps = [each.text(given.clock) for each in slots.durations(len(ends))]
            self.step_texts |= zip(gridded.series.tolist(), steps, strict=True)
            reach = slots.times(piece.starts) - slots.times(piece.starts - given.context)
            cut = gridded.begins < gridded.starts - given.context
            self.report.note(
                gridded.series[cut & (reach >= 0) & (reach < 14 * given.clock.day)],
                f"Only its last {given.context:,} steps were read, too few to show a weekly "
                "pattern. A larger context_length or output_interval reads further back.",
            )
        return piece
