from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from iotdb.ainode.core.inference.api.ragged import spans

from .workloads import Order

_START_MS, _MINUTE_MS = 1_767_225_600_000, 60_000


def as_frame(fleet: Sequence[Order]) -> pd.DataFrame:
    """One-column orders as the rows (id, time, value), a minute apart."""
    points = np.array([order.points for order in fleet])
    ids = np.array([f"{number:07}" for number in range(len(fleet))], object)
    values = np.concatenate([order.series[0] for order in fleet])
    times = _START_MS + _MINUTE_MS * spans(0, points)
    return pd.DataFrame({"id": ids.repeat(points), "time": times, "value": values})
