from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from prometheus_client.utils import floatToGoString

_RECENT_VALUES = 4096


class Histogram:
    """Takes many values at once and counts them later, where the client's takes them one by one."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = np.array([*bounds, np.inf])
        self._counts = np.zeros(len(self._bounds), np.int64)
        self._sum = 0.0
        self._uncounted: list[float] = []
        self._recent: deque[float] = deque(maxlen=_RECENT_VALUES)
        self._lock = threading.Lock()

    def add(self, values: Iterable[float]) -> None:
        with self._lock:
            self._uncounted += values
            if len(self._uncounted) >= _RECENT_VALUES:
                self._count()

    def samples(self) -> Iterator[tuple[str, dict[str, str], float]]:
        """Each sample's suffix, own label and value."""
        with self._lock:
            self._count()
            cumulative, total = self._counts.cumsum().tolist(), self._sum
        for bound, count in zip(self._bounds, cumulative, strict=True):
            yield "_bucket", {"le": floatToGoString(bound)}, count
        yield "_count", {}, cumulative[-1]
        yield "_sum", {}, total

    def take_recent(self) -> list[float]:
        with self._lock:
            self._count()
            return [self._recent.popleft() for _ in range(len(self._recent))]

    def _count(self) -> None:
        values, self._uncounted = np.maximum(self._uncounted, 0.0), []
        self._counts += np.bincount(self._bounds.searchsorted(values), minlength=len(self._bounds))
        self._sum += float(values.sum())
        self._recent += values.tolist()
