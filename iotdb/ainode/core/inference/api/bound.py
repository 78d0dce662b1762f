from __future__ import annotations

import numpy as np

from .request import Series


def error_in_bounds(series: Series, answer: Series, expected: Series) -> float:
    """The largest difference, where 1 is the most that we promise.

    The bound is 1e-4 of the input's standard deviation plus 8 float32 steps of its largest value.
    """
    if answer.shape != expected.shape or not np.isfinite(answer).all():
        return float("inf")
    level = np.nanmax(np.abs(series), axis=1).astype(np.float32)
    bound = 1e-4 * np.nanstd(series, axis=1) + 8 * np.spacing(level)
    rows_each, uneven = divmod(len(answer), len(bound))
    bound = bound.min(keepdims=True) if uneven else bound.repeat(rows_each)
    return float((np.abs(answer - expected).max(axis=1) / bound).max())
