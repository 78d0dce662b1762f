"""Defines the options of a call, which hold for all of its series.

Each class checks its limits when it is made, and raises InvalidRequest.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from ...api import InvalidRequest
from ...api.ragged import Counts, Flags
from .. import limits
from ..timegrid.grid import TimeGrid, round_grid
from ..timegrid.horizon import steps_ahead, steps_back
from ..timegrid.wall_clock import Duration, WallClock, get_clock

AGGREGATES = "mean", "sum", "min", "max", "last"
FILLS = "gap", "previous", "zero"
# A `horizon` of at most this many ticks, if it is less than one step, was meant as a step count.
_LARGEST_LIKELY_COUNT = 10_000
_LONGEST_MONTH_DAYS = 31
# With `details`, each row also has an origin and the number of points that were read.
_DETAIL_VALUES_PER_ROW = 2


def format_argument(argument: str, value: str | bool, sql: bool) -> str:
    """Format an argument as the caller would type it in SQL or Python, for a status or a note."""
    if not sql:
        return f"{argument}={value!r}"
    # `fill` is a keyword of IoTDB, so it needs quotes.
    name = '"fill"' if argument == "fill" else argument
    literal = str(value).lower() if isinstance(value, bool) else repr(value)
    return f"{name} => {literal}"


@dataclass(frozen=True)
class ColumnSpec:
    """The columns of each series: first the targets, then the covariates."""

    targets: int = 1
    """How many columns are forecast."""
    covariates: int = 0
    """How many columns only inform the model."""
    categories: int = 0
    """How many of the covariates are text. They come last."""
    known_covariates: tuple[int, ...] = ()
    """The covariates whose future is known, counted from the first covariate."""
    names: tuple[str, ...] = ()
    """The name of each column, formatted for messages."""

    def __post_init__(self) -> None:
        limits.check(self.count, limits.MAX_COLUMNS, "targets and covariates")

    @property
    def count(self) -> int:
        """The number of targets and covariates together."""
        return self.targets + self.covariates

    def name(self, column: int) -> str:
        """Return a column's name for a message, or its number if the columns have no names."""
        return self.names[column] if self.names else str(column + 1)

    def without_covariates(self) -> ColumnSpec:
        """Return the same targets with no covariates."""
        return ColumnSpec(self.targets, names=self.names[: self.targets])


@dataclass(frozen=True)
class Extent:
    """How many steps of each series are read, and how many are forecast."""

    horizon: int = 1
    """The steps in one forecast. With a `duration`, the most that it may have."""
    backtest: int = 0
    """How many windows at the end of the data are forecast. With 0, the future is forecast."""
    context: int = limits.CONTEXT_STEPS
    """The most steps that are read before a forecast."""
    duration: Duration | None = None
    """The argument `horizon`: a forecast has as many of its series' steps as cover this."""
    most_rows: int = limits.MAX_REPLY_VALUES
    """The most steps that all the forecasts of one frame may have."""

    def __post_init__(self) -> None:
        limits.check(self.backtest, limits.MAX_BACKTEST, "backtest windows")

    @property
    def windows(self) -> int:
        """The number of forecasts for each series."""
        return self.backtest or 1

    @property
    def forecast_steps(self) -> int:
        """The most steps in all the windows together."""
        return self.windows * self.horizon

    @property
    def steps(self) -> int:
        """The most steps that one series has on its grid."""
        return self.context + self.forecast_steps

    def frame_rows(self, series_count: int) -> int:
        """Return the most result rows that the forecasts of this many series can have."""
        return min(series_count * self.forecast_steps, self.most_rows)

    def window_lengths(self, grid: TimeGrid, stops: Counts, starts: Counts | None) -> Counts:
        """Return the number of steps in each forecast, as [series, windows].

        `stops` has the grid slot at which each series' future begins, and `starts` the times that
        the caller asked for. A length may exceed `horizon`, and the caller must then fail it.
        """
        lengths = np.full((len(stops), self.windows), self.horizon)
        if self.duration and self.backtest:
            for window in reversed(range(self.backtest)):
                lengths[:, window] = steps_back(grid, stops, self.duration)
                stops = stops - np.minimum(lengths[:, window], self.horizon)
        elif self.duration:
            lengths[:, 0] = steps_ahead(grid, stops, starts, self.duration)
        return lengths

    def looks_like_a_count(self, steps: Counts) -> Flags:
        """Return whether `horizon` seems meant as a number of steps, for steps of these sizes.

        SQL passes `horizon => 24` as a duration of 24 ticks.
        """
        ticks = self.duration.ticks if self.duration else 0
        return (0 < ticks <= _LARGEST_LIKELY_COUNT) & (ticks < steps)

    def first_slots(self, stops: Counts, lengths: Counts) -> Counts:
        """Return the slot at which each series' first window starts.

        A forecast starts at `stops`, and the windows of a backtest end there.
        """
        if not self.backtest:
            return stops
        return stops - np.minimum(lengths, self.horizon).sum(axis=1)

    def with_whole_history(self, columns: ColumnSpec) -> Extent:
        """Return this extent with as long a context as the limits allow."""
        room = limits.MAX_GRID_VALUES // columns.count - self.forecast_steps
        return replace(self, context=max(self.context, min(limits.HISTORY_STEPS, room)))


@dataclass(frozen=True)
class ResampleOptions:
    """How rows are checked and put on a time grid. Times are in ticks."""

    columns: ColumnSpec = field(default_factory=ColumnSpec)
    extent: Extent = field(default_factory=Extent)
    details: bool = False
    """Whether the result gives each series' origin, step and notes."""
    ticks_per_second: int = 1000
    zone: str = ""
    """The time zone's name or offset. It is empty for UTC."""
    interval: Duration | None = None
    """`output_interval`. With None, each series keeps its usual step."""
    start_time: int | None = None
    """`output_start_time`, which is also the time up to which the data is complete."""
    keeps_grid: bool = False
    """Whether the start only ends the data, and does not shift the grid."""
    align_to: Duration | None = None
    """Forecasts start at the next whole multiple of this."""
    max_staleness: Duration | None = None
    """A target fails if its last value is older than this at the start."""
    aggregate: str | None = None
    """How the rows of one step combine: one of AGGREGATES. The default, None, takes their mean."""
    fill: str | None = None
    """What a step without a row means: one of FILLS.

    With None it is a gap, but a target fails if its missing rows seem to mean 0 or no change.
    """
    counter: bool = False
    """Whether the targets are running totals, whose rise in each step is forecast."""
    finds_sentinels: bool = True
    """Whether numbers such as -9999 are looked for, besides those that `null_values` lists."""
    calendar: bool = True
    """Whether a grid may follow a schedule of weekdays, or the local hours across a change."""
    keeps_history: bool = False
    """Whether the steps before the context are kept too, for holidays and a blend's trials."""
    detecting: bool = False
    """Whether the call looks for anomalies, so that odd values and silences fail no series."""
    sql: bool = False
    """Whether the caller writes SQL. Otherwise it writes Python."""

    def __post_init__(self) -> None:
        for name, duration in [
            ("horizon", self.extent.duration),
            ("output_interval", self.interval),
            ("align_to", self.align_to),
            ("max_staleness", self.max_staleness),
        ]:
            if duration:
                self._check_duration(name, duration)
        if abs(self.start_time or 0) > limits.MAX_TIME:
            raise InvalidRequest(
                f"output_start_time must lie within ±{limits.MAX_TIME:.0e} ticks of 1970, but it "
                f"is {self.start_time}. Check its unit."
            )

    def _check_duration(self, name: str, duration: Duration) -> None:
        ticks = duration.ticks + duration.months * _LONGEST_MONTH_DAYS * self.clock.day
        if ticks > limits.MAX_STEP:
            raise InvalidRequest(
                f"{name} must be at most {limits.MAX_STEP:.0e} ticks of the time column, but it "
                f"is {ticks:.1e}. Give a shorter duration."
            )

    @functools.cached_property
    def clock(self) -> WallClock:
        """The local clock of the call's time zone."""
        return get_clock(self.zone, self.ticks_per_second)

    @functools.cached_property
    def start(self) -> int | None:
        """The start of every series' forecast, after `align_to`, if they have one in common."""
        if self.start_time is None or not self.align_to:
            return self.start_time
        start_times = np.array([self.start_time])
        grid = round_grid(self.align_to, start_times, self.clock, local_hours=True)
        return int(grid.times(grid.ceil(start_times))[0])

    @property
    def backdates_rises(self) -> bool:
        """Whether a counter's rise counts for the time before its reading, and not at it."""
        return self.counter and not self.detecting

    def after_start(self, ticks: Counts) -> Flags:
        """Return whether each time is too late for a target's value to be read."""
        if self.start is None:
            return np.zeros(len(ticks), bool)
        return ticks > self.start if self.backdates_rises else ticks >= self.start

    @property
    def fills_empty_steps(self) -> bool:
        """Whether a step without a row has a value."""
        return self.fill in ("previous", "zero")

    def format_argument(self, argument: str, value: str | bool) -> str:
        """Format an argument as this call's user would type it."""
        return format_argument(argument, value, self.sql)


@dataclass(frozen=True)
class ForecastOptions:
    """What one model is given of the resampled series, and what is asked of it."""

    columns: ColumnSpec = field(default_factory=ColumnSpec)
    extent: Extent = field(default_factory=Extent)
    details: bool = False
    """Whether the result gives the steps that each window read, and the notes."""
    quantiles: tuple[float, ...] = ()
    """The levels to return, in rising order."""
    mean: bool = False
    """Whether the point forecast is the mean. Otherwise it is the median."""
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """The lowest and the highest value that a forecast may have."""
    finds_running_totals: bool = True
    """Whether a total that was reset is forecast as its last reading plus its use."""
    sql: bool = False
    """Whether the caller writes SQL. Otherwise it writes Python."""

    def __post_init__(self) -> None:
        limits.check(len(self.quantiles), limits.MAX_QUANTILES, "quantiles")

    @property
    def columns_per_target(self) -> int:
        """The result's columns for one target: the point, the quantiles and a backtest's actual."""
        actual_columns = 1 if self.extent.backtest else 0
        return 1 + len(self.quantiles) + actual_columns

    @property
    def values_per_row(self) -> int:
        """How many numbers the reply holds for each step."""
        detail_values = _DETAIL_VALUES_PER_ROW if self.details else 0
        return self.columns.targets * self.columns_per_target + detail_values
