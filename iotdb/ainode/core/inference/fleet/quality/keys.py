"""Finds the series that are really several, because a key was left out."""

from __future__ import annotations

import numpy as np

from ...api.ragged import Counts, spans
from ...wire.frame import Frame, Texts
from ..timegrid.times import NO_GAP, Times

_FEW_SERIES = 4


def changes_within(labels: Texts, rows: Frame) -> Counts:
    """The series in which the column changes."""
    return np.unique(_changes(labels, rows)[0])


def side_by_side(labels: Texts, rows: Frame) -> tuple[Counts, Counts]:
    """The series in which it tells apart rows at about one time, and those where it takes turns."""
    series, lasts = _changes(labels, rows)
    if not len(series):
        return series, series
    times = Times.from_ticks(rows.integers[0], rows.offsets)
    gaps = np.where(times.gaps == NO_GAP, 0, times.gaps)
    around = np.maximum(gaps[lasts - 1], gaps.take(lasts + 1, mode="clip"))
    same, close, changes = (
        np.bincount(series, weights, len(times))
        for weights in (gaps[lasts] == 0, gaps[lasts] <= around // 8, None)
    )
    crowded = (close >= 2) & (
        (same >= np.minimum(5, times.counts / 10)) | (3 * close >= times.counts)
    )
    found = np.flatnonzero(crowded | ((changes >= 10) & (5 * changes >= 4 * times.counts)))
    # A key comes back at time after time, as a measurement or a remark does not.
    texts, bounds = _hashes(labels), np.cumsum(labels.counts).searchsorted(rows.offsets, "right")
    distinct = np.array([len({*texts[bounds[n] : bounds[n + 1]]}) for n in found.tolist()], int)
    sure = crowded[found] & (2 * distinct <= np.minimum(times.counts[found], changes[found] + 3))
    return found[sure], found[~sure & (distinct <= _FEW_SERIES)]


def _changes(labels: Texts, rows: Frame) -> tuple[Counts, Counts]:
    """For each: its series, and the row before it."""
    ends = np.cumsum(labels.counts)
    series = rows.offsets.searchsorted(ends, "right") - 1
    inside = rows.offsets[series] != ends
    return series[inside], ends[inside] - 1


def _hashes(labels: Texts) -> list[float]:
    """One for each run, which is far quicker than its text."""
    sizes, data = labels.sizes.clip(0), np.frombuffer(labels.data, np.uint8)
    weights = np.sqrt(np.pi + spans(0, sizes))
    return np.bincount(np.arange(len(sizes)).repeat(sizes), data * weights, len(sizes)).tolist()
