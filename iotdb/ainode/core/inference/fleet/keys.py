"""Finds the series that are really several, because a key was left out."""

from __future__ import annotations

import numpy as np

from ..api.ragged import Counts
from ..wire.frame import Frame, Texts
from .times import NO_GAP, Times


def forgotten_keys(labels: Texts, rows: Frame, any_change: bool) -> Counts:
    """Those in which the column changes, or else only those whose values it gives side by side."""
    times, ends = Times(rows.integers[0], rows.offsets), np.cumsum(labels.counts)
    series = rows.offsets.searchsorted(ends, "right") - 1
    inside = rows.offsets[series] != ends
    if any_change or not inside.any():
        return np.unique(series[inside])
    lasts, gaps = ends[inside] - 1, np.where(times.gaps == NO_GAP, 0, times.gaps)
    around = np.maximum(gaps[lasts - 1], gaps.take(lasts + 1, mode="clip"))
    same, close = (
        np.bincount(series[inside], each, len(times))
        for each in (gaps[lasts] == 0, gaps[lasts] <= around // 8)
    )
    crowded = (close >= 2) & ((10 * same >= times.counts) | (3 * close >= times.counts))
    if not crowded.any():
        return np.flatnonzero(crowded)
    # A key comes back at time after time, as a measurement or a remark does not.
    texts, bounds = labels.values(), ends.searchsorted(rows.offsets, "right").tolist()
    found = np.flatnonzero(crowded)
    distinct = [len({*texts[bounds[n] : bounds[n + 1]]}) for n in found.tolist()]
    return found[2 * np.array(distinct) <= times.counts[found]]
