"""Fills gaps, for models that need a value in every step."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts


def interpolate_gaps(values: Series, points: Counts) -> Series:
    """Return series that lie side by side with their gaps filled, each from its values alone.

    A gap inside becomes a straight line, and one at an edge repeats the nearest value. So
    [NaN, 1, NaN, 3] becomes [1, 1, 2, 3]. `points` has the length of each series.
    """
    missing = np.isnan(values)
    if not missing.any():
        return values
    values = values.copy()
    ends = np.cumsum(points)
    for row, row_missing in zip(values, missing, strict=True):
        gaps = np.flatnonzero(row_missing)
        known = np.flatnonzero(~row_missing)
        if not len(known):
            continue
        series = ends.searchsorted(gaps, "right")
        after = known.searchsorted(gaps)
        left = known.take(after - 1, mode="clip")
        right = known.take(after, mode="clip")
        has_left = (left < gaps) & (left >= ends[series] - points[series])
        has_right = (right > gaps) & (right < ends[series])
        left = np.where(has_left, left, right)
        right = np.where(has_right, right, left)
        line = row[left] + (row[right] - row[left]) * (gaps - left) / np.maximum(right - left, 1)
        row[gaps] = np.where(has_left | has_right, line, np.nan)
    return values
