"""Shows a model its windows by the wall clock, on which every day has 24 hours.

An hour that the clock skips repeats the next. Of an hour that it repeats, the model reads one, and
its one forecast serves for both.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass

import numpy as np

from ...api import Ragged, Series
from ...api.ragged import Counts, spans, starts_of
from ..resample.window_table import WindowTable
from ..timegrid.wall_clock import WallClock
from .accuracy import seasonal_naive
from .windows import Windows

# Where a season has a gap, the naive forecast looks further back.
_SEASONS_FOR_NAIVE = 28


@dataclass(frozen=True)
class WallOrder:
    """Each array of positions picks from the windows' values, which lie side by side."""

    past: Counts
    """For each step that the model reads."""
    future: Counts
    """For each step that the model forecasts, among the covariates' future."""
    horizons: Counts
    """The steps that the model forecasts for each window."""
    answer: Counts
    """For each of the windows' own steps, among the model's forecasts."""

    @classmethod
    def from_windows(cls, windows: Windows, clock: WallClock, max_horizon: int) -> WallOrder:
        steps_to_start: Counts = windows.horizons - windows.lengths + 1
        last_times: Counts = windows.start_times - steps_to_start * windows.local_steps
        return cls.from_lengths(
            windows.points, windows.horizons, last_times, windows.local_steps, clock, max_horizon
        )

    @classmethod
    def from_lengths(
        cls,
        all_points: Counts,
        all_horizons: Counts,
        last_times: Counts,
        local_steps: Counts,
        clock: WallClock,
        max_horizon: int,
    ) -> WallOrder:
        """Each window's input ends at its last time. One with no local step stays as it is."""
        local = np.flatnonzero(local_steps)
        steps = local_steps[local]
        points = all_points[local]
        ahead = all_horizons[local]
        last_times = last_times[local]
        offsets = clock.wall(last_times) - last_times

        # All that follows counts steps from the last one that is read.
        def on_the_wall(counts: Counts, distances: Counts) -> Counts:
            step = steps.repeat(counts)
            times = last_times.repeat(counts) + distances * step
            shifts: Counts = clock.wall(times) - times - offsets.repeat(counts)
            return distances + shifts // step

        def in_utc(counts: Counts, distances: Counts) -> Counts:
            step = steps.repeat(counts)
            unmoved = last_times.repeat(counts) + distances * step
            wall = unmoved + offsets.repeat(counts)
            times = np.where(clock.wall(unmoved) == wall, unmoved, clock.times(wall))
            return distances + (times - unmoved) // step

        wanted = on_the_wall(ahead, spans(1, ahead)).clip(1, max_horizon)
        horizons = all_horizons.copy()
        horizons[local] = np.maximum.reduceat(wanted, starts_of(ahead))
        asked = horizons[local]
        read = in_utc(points, spans(1 - points, points)) + points.repeat(points) - 1
        return cls(
            past=_positions(all_points, all_points, local, read),
            future=_positions(all_horizons, horizons, local, in_utc(asked, spans(1, asked)) - 1),
            horizons=horizons,
            answer=_positions(horizons, all_horizons, local, wanted - 1),
        )

    def for_the_model(self, history: Ragged, future: Ragged) -> tuple[Ragged, Ragged]:
        return (
            Ragged(history.values.take(self.past, axis=1), history.offsets),
            Ragged.from_lengths(future.values.take(self.future, axis=1), self.horizons),
        )

    def from_the_model(self, forecasts: Series) -> Series:
        return forecasts.take(self.answer, axis=1)


def naive_by_the_wall_clock(
    past: Series, season: int, table: WindowTable, target: int, window: int
) -> Series:
    """The seasonal naive forecast of one window that follows the local clock."""
    past = past[-_SEASONS_FOR_NAIVE * season :]
    step = table.local_steps[target, [window]]
    last_time = table.times[table.first_rows[[window]]] - step
    points = np.array([len(past)])
    order = WallOrder.from_lengths(
        points, table.lengths[[window]], last_time, step, table.clock, sys.maxsize
    )
    forecasts = seasonal_naive(past[order.past], points, int(order.horizons[0]), season)
    return order.from_the_model(forecasts)[0]


def _positions(sources: Counts, counts: Counts, changed: Counts, places: Counts) -> Counts:
    """Picks `counts` values from runs that are `sources` long: in order, or else at `places`."""
    firsts = starts_of(sources)
    positions = spans(firsts, counts)
    lasts = (sources[changed] - 1).repeat(counts[changed])
    picked = firsts[changed].repeat(counts[changed]) + places.clip(0, lasts)
    positions[spans(starts_of(counts)[changed], counts[changed])] = picked
    return positions
