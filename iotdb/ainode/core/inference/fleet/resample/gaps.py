"""Fills gaps, for models that take none."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts


def interpolated(values: Series, points: Counts) -> Series:
    """Fills the gaps of series that lie side by side, each from its own values alone.

    A gap inside becomes a straight line, and one at an edge repeats the nearest value.
    """
    missing = np.isnan(values)
    if not missing.any():
        return values
    values, ends = values.copy(), np.cumsum(points)
    for row, row_missing in zip(values, missing, strict=True):
        gaps, known = np.flatnonzero(row_missing), np.flatnonzero(~row_missing)
        if not len(known):
            continue
        series = ends.searchsorted(gaps, "right")
        after = known.searchsorted(gaps)
        left, right = known.take(after - 1, mode="clip"), known.take(after, mode="clip")
        has_left = (left < gaps) & (left >= ends[series] - points[series])
        has_right = (right > gaps) & (right < ends[series])
        left, right = np.where(has_left, left, right), np.where(has_right, right, left)
        line = row[left] + (row[right] - row[left]) * (gaps - left) / np.maximum(right - left, 1)
        row[gaps] = np.where(has_left | has_right, line, np.nan)
    return values
