"""Finds and fills the gaps of series that lie side by side."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags


def any_known(values: Series) -> Flags:
    """Whether some row has a value at each position."""
    return ~np.asarray(np.isnan(values).all(axis=0))


def known_between(values: Series, begins: Counts, ends: Counts) -> tuple[Counts, Counts, Counts]:
    """Narrows each range to where some row has a value, and counts the positions that have one."""
    missing = np.isnan(values).all(axis=0) if len(values) > 1 else np.isnan(values[0])
    if not missing.any():
        return begins, ends, ends - begins
    known = np.flatnonzero(~missing)
    if not len(known):
        return begins, begins, np.zeros_like(begins)
    low, high = known.searchsorted(begins), known.searchsorted(ends)
    some = high > low
    return (
        np.where(some, known.take(low, mode="clip"), begins),
        np.where(some, known.take(high - 1, mode="clip") + 1, begins),
        high - low,
    )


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
