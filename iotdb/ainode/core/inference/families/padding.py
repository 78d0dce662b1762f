from __future__ import annotations

import numpy as np

from ..api import Series


def left_pad(series: Series, points: int) -> Series:
    """Lengthen with leading gaps."""
    missing = points - series.shape[1]
    return np.pad(series, ((0, 0), (missing, 0)), constant_values=np.nan) if missing else series
