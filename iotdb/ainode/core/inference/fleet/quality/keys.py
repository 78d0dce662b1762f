"""Finds the series that are really several, because a key was left out.

If a site's rows come from the meters "a" and "b", and `meter` is no key, the forecast would be of
their mean. So each text column that the call does not use is checked:

- In SQL, the caller chose the columns, so such a column must not change within a series.
- A DataFrame often has more columns than it needs. There the series fails only if the column tells
  apart rows at about one time, or if a few values take turns at uneven times.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...api.ragged import Counts, Flags
from ..timegrid.times import NO_GAP, Times
from .status import StatusReport
from .texts import TextColumn

# Values take turns if there are at most this many, and the column changes at least this often and
# at four rows in five.
_MAX_TAKING_TURNS = 4
_MIN_TURNS = 10
# A column with more distinct values is not named as a key. Its rows at one time still fail the
# series, in `repeated_times.py`.
_MAX_KEYS = 100_000
# Two rows are at about one time if a gap beside them is this many times as long as theirs.
_CLOSE_GAP_RATIO = 8
# This many changes at exactly one time are enough, and so are a tenth of a short series' rows.
_MIN_CHANGES_AT_ONE_TIME = 5


def check_unused_column(
    labels: TextColumn, name: str | None, times: Times, sql: bool, report: StatusReport
) -> Iterator[None]:
    """Fail the series in which this column looks like a forgotten key. Yields to pause."""
    series, rows = labels.changes()
    if not len(series):
        return
    advice = f"The column {name} changes within this series. Add it to"
    if sql:
        reason = f"{advice} ORDER BY if it tells series apart, or leave it out of data."
        report.fail_many(np.unique(series), reason)
        return
    reason = f"{advice} keys if it tells series apart, or else set aggregate."
    change_counts = np.bincount(series, minlength=len(times))
    simultaneous = _changes_at_one_time(times, series, rows)
    takes_turns = (change_counts >= _MIN_TURNS) & (5 * change_counts >= 4 * times.counts)
    for suspect in np.flatnonzero(simultaneous | takes_turns).tolist():
        max_keys = 0
        if simultaneous[suspect]:
            # The values of a key repeat, unlike those of a measurement or a remark.
            max_keys = min(min(times.counts[suspect], change_counts[suspect] + 3) // 2, _MAX_KEYS)
        texts = yield from labels.distinct(
            range(suspect, suspect + 1), max(max_keys, _MAX_TAKING_TURNS)
        )
        few_values = len(texts) <= _MAX_TAKING_TURNS
        if len(texts) <= max_keys or (few_values and not _is_evenly_spaced(times[suspect][0])):
            report.fail(suspect, reason)
        elif few_values:
            # At even times each value keeps to its own steps, and so gets its own forecast even
            # without the key.
            report.note(np.array([suspect]), reason, warning="key")


def _changes_at_one_time(times: Times, series: Counts, rows: Counts) -> Flags:
    """Return whether the column often changes between rows at one time, or at about one time."""
    gaps = np.where(times.gaps == NO_GAP, 0, times.gaps)
    neighbouring_gaps = np.maximum(gaps[rows - 1], gaps.take(rows + 1, mode="clip"))
    same_counts = np.bincount(series, gaps[rows] == 0, len(times))
    is_close = gaps[rows] <= neighbouring_gaps // _CLOSE_GAP_RATIO
    close_counts = np.bincount(series, is_close, len(times))
    often_same = same_counts >= np.minimum(_MIN_CHANGES_AT_ONE_TIME, times.counts / 10)
    # Two series that lie close together change at half of the rows, so a third leaves some room.
    often_close = 3 * close_counts >= times.counts
    return (close_counts >= 2) & (often_same | often_close)


def _is_evenly_spaced(ticks: Counts) -> bool:
    """Return whether at least half of the gaps are within a quarter of the gap before."""
    gaps = np.diff(ticks)
    return bool(np.mean(np.abs(np.diff(gaps)) <= gaps[1:] // 4) >= 0.5)
