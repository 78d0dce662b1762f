"""The request mixes behind every speed figure, cut from generated sensors."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from iotdb.ainode.core.inference.api import Series
from iotdb.ainode.core.inference.api.ragged import spans

from ..local.fleet import MINUTE_MS, START_MS, sensor

SENSORS = 7
_HISTORY_POINTS = 20_000


@dataclass(frozen=True)
class Mix:
    points: tuple[int, int]
    """The shortest and the longest input."""
    horizons: tuple[int, ...]
    targets: tuple[int, ...] = (1,)


MIXES = {
    "fleet": Mix((96, 288), (12, 24)),
    "mixed": Mix((96, 1440), (24, 48, 96, 192)),
    "uniform": Mix((512, 512), (96,)),
    "horizon": Mix((192, 960), (96, 192, 336, 720)),
    "multivariate": Mix((96, 512), (24, 96), (1, 2, 3, 7)),
    "long": Mix((5120, 5120), (96,)),
}


@dataclass(frozen=True)
class Order:
    sensors: tuple[int, ...]
    start: int
    points: int
    horizon: int

    @property
    def series(self) -> Series:
        return history()[list(self.sensors), self.start : self.start + self.points]


@functools.cache
def history() -> Series:
    return np.stack([sensor(number, _HISTORY_POINTS) for number in range(SENSORS)])


def orders(mix: Mix, seed: int) -> Iterator[Order]:
    """Endless, and the same for the same seed."""
    draw = random.Random(seed)
    while True:
        points = draw.randint(*mix.points)
        sensors = tuple(draw.sample(range(SENSORS), draw.choice(mix.targets)))
        start = draw.randrange(_HISTORY_POINTS - points)
        yield Order(sensors, start, points, draw.choice(mix.horizons))


def first_orders(mix: Mix, count: int) -> list[Order]:
    return list(itertools.islice(orders(mix, 0), count))


def as_frame(fleet: Sequence[Order]) -> pd.DataFrame:
    """One-column orders as the rows (id, time, value), a minute apart."""
    points = np.array([order.points for order in fleet])
    ids = np.array([f"{number:07}" for number in range(len(fleet))], object)
    values = np.concatenate([order.series[0] for order in fleet])
    times = START_MS + MINUTE_MS * spans(0, points)
    return pd.DataFrame({"id": ids.repeat(points), "time": times, "value": values})
