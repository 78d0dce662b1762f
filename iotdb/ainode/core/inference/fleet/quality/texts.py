"""Finds and ranks the texts of some series in a column, a bounded amount of work at a time.

A frame stores each *run* of equal texts once, with its count of rows. The generators here yield
None wherever the work can pause, and return their result.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator

import numpy as np

from ...api.ragged import Counts
from ...wire.frame import Texts
from ..timegrid.times import split_by_size

NULL_RANK = 2**24
"""NULL counts as a text of its own, which sorts after all others."""

# The node's other threads cannot run while Python compares texts.
_RUNS_BETWEEN_PAUSES = 5_000
# Each read also has a fixed cost, of about this many runs.
_RUNS_PER_READ = 50


class TextColumn:
    """A frame's column of text. A run of equal texts may reach from one series into the next."""

    def __init__(self, texts: Texts, offsets: Counts) -> None:
        self._texts = texts
        self._offsets = offsets
        self._row_ends = np.cumsum(texts.counts)
        self._byte_ends = np.cumsum(texts.sizes.clip(0))
        self._runs_since_pause = 0

    def changes(self) -> tuple[Counts, Counts]:
        """Return the series of each change of text within a series, and the row before it."""
        series = self._offsets.searchsorted(self._row_ends, "right") - 1
        inside = self._offsets[series] != self._row_ends
        return series[inside], self._row_ends[inside] - 1

    def groups(self) -> Iterator[range]:
        """Split the series into groups that have few runs in all, or else only one series."""
        run_counts = np.diff(self._row_ends.searchsorted(self._offsets, "right")) + 1
        for group in split_by_size(run_counts, _RUNS_BETWEEN_PAUSES):
            yield range(group[0], group[-1] + 1)

    def distinct(self, series: range, limit: int) -> Generator[None, None, set[bytes | None]]:
        """Return the distinct texts of these series, stopping early once they pass the limit."""
        texts: set[bytes | None] = set()
        for piece in self._pieces(series):
            texts.update((yield from self._read(piece)))
            if len(texts) > limit:
                break
        return texts

    def ranks(self, series: range, texts: set[bytes | None]) -> Generator[None, None, Counts]:
        """Return for each row of these series the rank of its text among the sorted `texts`."""
        ordered = sorted(text for text in texts if text is not None)
        rank_by_text: dict[bytes | None, int] = {text: rank for rank, text in enumerate(ordered)}
        rank_by_text[None] = NULL_RANK
        ranks: list[int] = []
        for piece in self._pieces(series):
            ranks += map(rank_by_text.__getitem__, (yield from self._read(piece)))
        runs = self._runs(series)
        ends = np.minimum(self._row_ends[runs.start : runs.stop], self._offsets[series.stop])
        counts = np.diff(ends, prepend=self._offsets[series.start])
        return np.repeat(np.array(ranks, np.int64), counts)

    def _runs(self, series: range) -> range:
        """Return the runs that hold the rows of these series."""
        begin, end = self._offsets[[series.start, series.stop]].tolist()
        if begin == end:
            return range(0)
        first, last = self._row_ends.searchsorted([begin, end - 1], "right").tolist()
        return range(first, last + 1)

    def _pieces(self, series: range) -> list[range]:
        """Split the runs of these series into pieces that can be read without a pause."""
        runs = self._runs(series)
        starts = range(0, len(runs), _RUNS_BETWEEN_PAUSES)
        return [runs[start : start + _RUNS_BETWEEN_PAUSES] for start in starts]

    def _read(self, runs: range) -> Generator[None, None, list[bytes | None]]:
        self._runs_since_pause += len(runs) + _RUNS_PER_READ
        if self._runs_since_pause > _RUNS_BETWEEN_PAUSES:
            self._runs_since_pause = 0
            yield None
        sizes = self._texts.sizes[runs.start : runs.stop]
        ends = self._byte_ends[runs.start : runs.stop]
        begin = ends[0] - max(sizes[0], 0)
        data = bytes(self._texts.data[begin : ends[-1]])
        return [
            None if size < 0 else data[end - size : end]
            for size, end in zip(sizes.tolist(), (ends - begin).tolist(), strict=True)
        ]
