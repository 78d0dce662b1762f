"""Finds where series that lie side by side have values, and where they have none."""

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
