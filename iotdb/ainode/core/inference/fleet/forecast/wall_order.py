"""Shows a model its windows by the wall clock, on which every day has 24 hours.

A series that follows people's habits keeps its local hours when the clock changes, so on an even
grid its daily pattern shifts by an hour. The model is therefore given a reordered copy. An hour
that the clock skips is filled with a copy of the next one. An hour that occurs twice is read only
once, and its single forecast serves for both.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...api import Ragged, Series
from ...api.ragged import Counts, spans, starts_of
from ..timegrid.wall_clock import WallClock
from .windows import Windows


@dataclass(frozen=True)
class WallOrder:
    """The positions that reorder some windows' values, which lie end to end."""

    history_positions: Counts
    """For each step that the model reads, its position in the original history."""
    future_positions: Counts
    """For each step that the model forecasts, its position in the covariates' original future."""
    horizons: Counts
    """How many steps the model forecasts for each window."""
    answer_positions: Counts
    """For each of the windows' original steps, its position in the model's forecasts."""

    @classmethod
    def from_windows(cls, windows: Windows, clock: WallClock, max_horizon: int) -> WallOrder:
        """Build the order. A window without a local step stays as it is."""
        local = np.flatnonzero(windows.local_steps)
        steps = windows.local_steps[local]
        points = windows.points[local]
        real_horizons = windows.horizons[local]
        steps_to_start: Counts = real_horizons - windows.lengths[local] + 1
        last_times: Counts = windows.start_times[local] - steps_to_start * steps
        converter = _StepConverter(clock, last_times, steps)

        # The model must forecast as far as the last real step lies ahead on the wall clock.
        wall_steps_ahead = converter.to_wall(real_horizons, spans(1, real_horizons))
        wall_steps_ahead = wall_steps_ahead.clip(1, max_horizon)
        wall_horizons = np.maximum.reduceat(wall_steps_ahead, starts_of(real_horizons))
        horizons = windows.horizons.copy()
        horizons[local] = wall_horizons

        # Each of these counts from the start of its window's history or future.
        history_steps = converter.to_real(points, spans(1 - points, points))
        history_steps += points.repeat(points) - 1
        future_steps = converter.to_real(wall_horizons, spans(1, wall_horizons)) - 1
        return cls(
            history_positions=_positions(windows.points, windows.points, local, history_steps),
            future_positions=_positions(windows.horizons, horizons, local, future_steps),
            horizons=horizons,
            answer_positions=_positions(horizons, windows.horizons, local, wall_steps_ahead - 1),
        )

    def reorder_inputs(self, history: Ragged, future: Ragged) -> tuple[Ragged, Ragged]:
        """Return copies of the history and the future, with their steps by the wall clock."""
        return (
            Ragged(history.values.take(self.history_positions, axis=1), history.offsets),
            Ragged.from_lengths(future.values.take(self.future_positions, axis=1), self.horizons),
        )

    def restore_order(self, forecasts: Series) -> Series:
        """Return the model's forecasts at the windows' original steps."""
        return forecasts.take(self.answer_positions, axis=-1)


class _StepConverter:
    """Converts distances in steps between real time and the wall clock, for several windows.

    A distance counts from the last step that its window reads. The methods take the distances of
    all windows end to end, and `counts` says how many each window has.
    """

    def __init__(self, clock: WallClock, last_times: Counts, steps: Counts) -> None:
        self._clock = clock
        self._last_times = last_times
        self._steps = steps
        self._utc_offsets: Counts = clock.wall(last_times) - last_times

    def to_wall(self, counts: Counts, real_distances: Counts) -> Counts:
        steps = self._steps.repeat(counts)
        times = self._last_times.repeat(counts) + real_distances * steps
        clock_shifts: Counts = self._clock.wall(times) - times - self._utc_offsets.repeat(counts)
        return real_distances + clock_shifts // steps

    def to_real(self, counts: Counts, wall_distances: Counts) -> Counts:
        steps = self._steps.repeat(counts)
        unshifted_times = self._last_times.repeat(counts) + wall_distances * steps
        wall_times = unshifted_times + self._utc_offsets.repeat(counts)
        # Of an hour that occurs twice, this prefers the one on the same side of the change.
        has_same_offset = self._clock.wall(unshifted_times) == wall_times
        times = np.where(has_same_offset, unshifted_times, self._clock.times(wall_times))
        return wall_distances + (times - unshifted_times) // steps


def _positions(
    source_lengths: Counts, counts: Counts, reordered: Counts, reordered_steps: Counts
) -> Counts:
    """Return positions that take `counts` values from each window of an array.

    The array's windows lie end to end, with `source_lengths`. Most windows' values are taken in
    order. The windows at the indices `reordered` take theirs from `reordered_steps` instead, which
    count from each window's start and are clipped to it.
    """
    source_starts = starts_of(source_lengths)
    positions = spans(source_starts, counts)
    reordered_counts = counts[reordered]
    last_steps = (source_lengths[reordered] - 1).repeat(reordered_counts)
    taken = source_starts[reordered].repeat(reordered_counts) + reordered_steps.clip(0, last_steps)
    positions[spans(starts_of(counts)[reordered], reordered_counts)] = taken
    return positions
