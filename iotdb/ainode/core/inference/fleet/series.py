"""A frame's series, as they came and on their grids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..api import InvalidRequest, Series
from ..api.ragged import Counts, spans, starts_of
from . import limits


@dataclass(frozen=True)
class Arguments:
    """What holds for every series. Raises InvalidRequest."""

    targets: int = 1
    covariates: int = 0
    quantiles: tuple[float, ...] = ()
    backtest: int = 0
    ticks_per_second: int = 1000
    interval_ticks: int = 0
    interval_months: int = 0
    start_time: int | None = None
    zone: str = ""

    def __post_init__(self) -> None:
        limits.check(self.columns, limits.MAX_COLUMNS, "targets and covariates")
        limits.check(len(self.quantiles), limits.MAX_QUANTILES, "quantiles")
        limits.check(self.backtest, limits.MAX_BACKTEST, "backtest windows")
        month = 31 * 86_400 * self.ticks_per_second
        if self.interval_ticks + self.interval_months * month > limits.MAX_STEP:
            raise InvalidRequest(f"output_interval must be at most {limits.MAX_STEP:.0e} ticks.")
        if abs(self.start_time or 0) > limits.MAX_TIME:
            raise InvalidRequest(
                f"output_start_time must lie within ±{limits.MAX_TIME:.0e} ticks of 1970."
            )

    @property
    def columns(self) -> int:
        return self.targets + self.covariates

    @property
    def windows(self) -> int:
        """Forecasts for each series."""
        return self.backtest or 1

    @property
    def columns_per_target(self) -> int:
        """In the reply: the point forecast, the quantiles, and a backtest's actual."""
        return 1 + len(self.quantiles) + (self.backtest > 0)

    def reply_values(self, horizon: int) -> int:
        """For each series."""
        return self.targets * self.columns_per_target * self.windows * horizon


@dataclass(frozen=True)
class Fleet:
    """Series side by side: series `n` has the rows from `offsets[n]` up to `offsets[n + 1]`."""

    arguments: Arguments
    times: Counts
    values: Series
    """[targets + covariates, rows], with NaN for NULL."""
    offsets: Counts

    @property
    def series(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True)
class Gridded:
    """Some of a fleet's series, with one position in `values` for each step of their grids."""

    series: Counts
    """Their numbers in the fleet."""
    values: Series
    begins: Counts
    ends: Counts
    starts: Counts
    """The position of the first step to forecast, which may lie outside the series' range."""
    times: Counts
    """[series, 1 + windows * horizon]: the step before the start, then each step to forecast."""

    def read(self, rows: slice, members: Counts, starts: Counts, lengths: Counts) -> Series:
        """[rows, sum(lengths)], with NaN outside each member's range."""
        positions = spans(starts, lengths)
        values = self.values[rows].take(positions, axis=1, mode="clip")
        begins, ends = self.begins[members].repeat(lengths), self.ends[members].repeat(lengths)
        values[:, (positions < begins) | (positions >= ends)] = np.nan
        return values


def joined(pieces: Sequence[Gridded]) -> Gridded:
    if len(pieces) == 1:
        return pieces[0]
    widths = np.array([piece.values.shape[1] for piece in pieces])
    shifts = np.repeat(starts_of(widths), [len(piece.series) for piece in pieces])
    return Gridded(
        np.concatenate([piece.series for piece in pieces]),
        np.concatenate([piece.values for piece in pieces], axis=1),
        np.concatenate([piece.begins for piece in pieces]) + shifts,
        np.concatenate([piece.ends for piece in pieces]) + shifts,
        np.concatenate([piece.starts for piece in pieces]) + shifts,
        np.concatenate([piece.times for piece in pieces]),
    )
