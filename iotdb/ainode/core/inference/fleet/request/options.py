"""The arguments that say how a fleet is read and forecast."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from ...api import InvalidRequest
from .. import limits
from ..timegrid.grid import round_slots
from ..timegrid.wall_clock import Duration, WallClock, clock_of

AGGREGATES = "mean", "sum", "min", "max", "last"
FILLS = "gap", "previous", "zero"


@dataclass(frozen=True)
class Arguments:
    """What holds for every series. Times are in ticks. Raises InvalidRequest."""

    targets: int = 1
    covariates: int = 0
    categories: int = 0
    """How many of the covariates are text. They come last."""
    known: tuple[int, ...] = ()
    """The covariates whose future is known."""
    names: tuple[str, ...] = ()
    """Of the targets and covariates, as messages give them."""
    quantiles: tuple[float, ...] = ()
    mean: bool = False
    bounds: tuple[float, float] = (-math.inf, math.inf)
    backtest: int = 0
    context: int = limits.CONTEXT_STEPS
    ticks_per_second: int = 1000
    zone: str = ""
    interval: Duration | None = None
    start_time: int | None = None
    """As it was given, which is also the time up to which the data is complete."""
    own_times: bool = False
    """Whether the start only ends the data, and moves no slot."""
    align_to: Duration | None = None
    max_staleness: Duration | None = None
    aggregate: str | None = None
    """None is a mean that nobody asked for."""
    fill: str = "gap"
    counter: bool = False
    calendar: bool = True
    details: bool = False

    def __post_init__(self) -> None:
        limits.check(self.columns, limits.MAX_COLUMNS, "targets and covariates")
        limits.check(len(self.quantiles), limits.MAX_QUANTILES, "quantiles")
        limits.check(self.backtest, limits.MAX_BACKTEST, "backtest windows")
        for name, duration in [
            ("output_interval", self.interval),
            ("align_to", self.align_to),
            ("max_staleness", self.max_staleness),
        ]:
            if (
                duration
                and duration.ticks + duration.months * 31 * self.clock.day > limits.MAX_STEP
            ):
                raise InvalidRequest(f"{name} must be at most {limits.MAX_STEP:.0e} ticks.")
        if abs(self.start_time or 0) > limits.MAX_TIME:
            raise InvalidRequest(
                f"output_start_time must lie within ±{limits.MAX_TIME:.0e} ticks of 1970."
            )

    @functools.cached_property
    def clock(self) -> WallClock:
        return clock_of(self.zone, self.ticks_per_second)

    @functools.cached_property
    def start(self) -> int | None:
        """Of every series' forecast, if they have one in common."""
        if self.start_time is None or not self.align_to:
            return self.start_time
        near = np.array([self.start_time])
        whole = round_slots(self.align_to, near, self.clock, shifts=True)
        return int(whole.times(whole.ceil(near))[0])

    @property
    def columns(self) -> int:
        return self.targets + self.covariates

    @property
    def filled(self) -> bool:
        """Whether a step without a row has a value."""
        return self.fill != "gap"

    @property
    def windows(self) -> int:
        """Forecasts for each series."""
        return self.backtest or 1

    @property
    def columns_per_target(self) -> int:
        """In the reply: the point forecast, the quantiles, and a backtest's actual."""
        return 1 + len(self.quantiles) + (self.backtest > 0)

    def whole_history(self, horizon: int) -> Arguments:
        """For a grid that holds more than a model reads."""
        room = limits.MAX_GRID_VALUES // self.columns - self.windows * horizon
        return replace(self, context=max(self.context, min(limits.HISTORY_STEPS, room)))

    def name(self, column: int) -> str:
        return self.names[column] if self.names else str(column + 1)

    def reply_values(self, horizon: int) -> int:
        """For each series."""
        per_row = self.targets * self.columns_per_target + 2 * self.details
        return per_row * self.windows * horizon
