"""Finds the series that are really several, because a key was left out."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...api.ragged import Counts, Flags
from ..timegrid.times import NO_GAP, Times
from .status import StatusReport
from .texts import TextColumn

_FEW_SERIES = 4
# With more, the rows at one time still fail the series, though its status names no column.
_MOST_KEYS = 100_000


def check_unused_column(
    labels: TextColumn, name: str | None, times: Times, sql: bool, report: StatusReport
) -> Iterator[None]:
    """In SQL the column must not change within a series. A DataFrame often has more columns than
    it needs, so there it must not tell rows apart. It yields for a pause.
    """
    series, rows = labels.changes()
    if not len(series):
        return
    changes = f"The column {name} changes within this series. Add it to"
    if sql:
        reason = f"{changes} ORDER BY if it tells series apart, or leave it out of data."
        report.fail_many(np.unique(series), reason)
        return
    reason = f"{changes} keys if it tells series apart, or else set aggregate."
    change_counts = np.bincount(series, minlength=len(times))
    crowded = _changes_at_one_time(times, series, rows)
    takes_turns = (change_counts >= 10) & (5 * change_counts >= 4 * times.counts)
    for suspect in np.flatnonzero(crowded | takes_turns).tolist():
        # A key comes back at time after time, as a measurement or a remark does not.
        most_keys = min(times.counts[suspect], change_counts[suspect] + 3) // 2
        limit = min(most_keys, _MOST_KEYS) if crowded[suspect] else 0
        texts = yield from labels.distinct(range(suspect, suspect + 1), max(limit, _FEW_SERIES))
        distinct = len(texts)
        if distinct <= limit or (
            distinct <= _FEW_SERIES and not _is_evenly_spaced(times[suspect][0])
        ):
            report.fail(suspect, reason)
        elif distinct <= _FEW_SERIES:
            # Each turn has steps of its own, and so its own forecast, with or without the key.
            report.note(np.array([suspect]), reason, warning="key")


def _changes_at_one_time(times: Times, series: Counts, rows: Counts) -> Flags:
    """Whether the column often changes between rows at one time, or at about one time."""
    gaps = np.where(times.gaps == NO_GAP, 0, times.gaps)
    around = np.maximum(gaps[rows - 1], gaps.take(rows + 1, mode="clip"))
    same = np.bincount(series, gaps[rows] == 0, len(times))
    close = np.bincount(series, gaps[rows] <= around // 8, len(times))
    return (close >= 2) & ((same >= np.minimum(5, times.counts / 10)) | (3 * close >= times.counts))


def _is_evenly_spaced(ticks: Counts) -> bool:
    gaps = np.diff(ticks)
    return bool(np.mean(np.abs(np.diff(gaps)) <= gaps[1:] // 4) >= 0.5)
